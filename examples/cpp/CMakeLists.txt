cmake_minimum_required(VERSION 3.24)
project(blockscale_example LANGUAGES CXX)

find_package(blockscale 0.1 REQUIRED)

add_executable(multiply multiply.cpp)
target_link_libraries(multiply PRIVATE blockscale::blockscale)
