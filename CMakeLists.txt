cmake_minimum_required(VERSION 3.24)
project(blockscale VERSION 0.1.0 LANGUAGES CXX)

include(CheckLanguage)
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  set(found_nvcc ON)
endif()
option(BLOCKSCALE_CUDA "Build the GPU kernels" ${found_nvcc})
option(BLOCKSCALE_PYTHON "Build the Python binding" OFF)
option(BLOCKSCALE_TESTS "Build the C++ tests and tools" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)

# The CPU's quantizers match the GPU's bit for bit only if neither compiler fuses operations on its own.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-semantic-interposition>")
# GCC 12 wrongly finds overlapping copies in std::string concatenation.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict>)

add_library(blockscale SHARED
  src/core/algorithm.cpp
  src/core/convert.cpp
  src/core/cost_model.cpp
  src/core/enumerate.cpp
  src/core/expression.cpp
  src/core/invariance.cpp
  src/core/linear.cpp
  src/core/moe.cpp
  src/core/operands.cpp
  src/core/planner.cpp
  src/core/types.cpp
  src/core/validate.cpp
  src/core/validate_ending.cpp
  src/core/validate_groups.cpp
  src/core/wgrad.cpp
  src/core/workload.cpp
  src/cpu/backend.cpp
  src/cpu/experts.cpp
  src/cpu/reference.cpp)
include(cmake/cpu.cmake)
add_library(blockscale::blockscale ALIAS blockscale)
target_compile_features(blockscale PUBLIC cxx_std_20)
target_include_directories(blockscale
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src)
target_link_libraries(blockscale PRIVATE OpenMP::OpenMP_CXX)
target_link_options(blockscale PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic-functions)
set_property(SOURCE src/core/types.cpp PROPERTY COMPILE_DEFINITIONS
  BLOCKSCALE_VERSION="${PROJECT_VERSION}" BLOCKSCALE_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")

set(binding_sources src/bindings/module.cpp)

if(BLOCKSCALE_CUDA)
  include(cmake/cuda.cmake)
endif()

if(BLOCKSCALE_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --cmakedir
    OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  find_package(tvm_ffi CONFIG REQUIRED)
  add_library(blockscale_ffi MODULE ${binding_sources})
  target_link_libraries(blockscale_ffi PRIVATE blockscale tvm_ffi::header tvm_ffi::shared)
  set_target_properties(blockscale_ffi PROPERTIES INSTALL_RPATH $ORIGIN CXX_VISIBILITY_PRESET hidden)
  install(TARGETS blockscale_ffi)
endif()

if(BLOCKSCALE_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_executable(fit_planner benchmarks/fit_planner.cpp)
  target_include_directories(fit_planner PRIVATE src)
  target_link_libraries(fit_planner PRIVATE blockscale)
  if(BLOCKSCALE_CUDA)
    add_executable(interfaces benchmarks/interfaces.cpp)
    target_link_libraries(interfaces PRIVATE blockscale CUDA::cudart_static)
  endif()
endif()

include(cmake/choice.cmake)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/blockscale)
install(TARGETS blockscale EXPORT blockscale)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT blockscale NAMESPACE blockscale:: FILE blockscaleConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(blockscaleConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/blockscaleConfigVersion.cmake DESTINATION ${package_dir})
