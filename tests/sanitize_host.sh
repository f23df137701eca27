#!/usr/bin/env bash
# Builds the host code with AddressSanitizer and UndefinedBehaviorSanitizer, and runs tests on it. Any finding fails.
# Run it through `make sanitize`, whose environment supplies the packages. Arguments replace pytest's choice of tests.
set -euo pipefail
cd "$(dirname "$0")/.."

build=$PWD/build/sanitize
flags="-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
export UBSAN_OPTIONS=print_stacktrace=1 OMP_WAIT_POLICY=passive

cmake -S . -B "$build/native" -G Ninja -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="$flags" -DCMAKE_INSTALL_LIBDIR=lib \
  -DBLOCKSCALE_CUDA=OFF -DBLOCKSCALE_PYTHON=ON -DBLOCKSCALE_TESTS=ON >/dev/null
cmake --build "$build/native" --target blockscale_ffi blockscale_tests blockscale_example
ctest --test-dir "$build/native" --output-on-failure

# An environment of its own, so that the editable install cannot stand in for this build, even in a subprocess.
python -m venv --clear --without-pip "$build/venv"
packages() { "$1" -c "import sysconfig; print(sysconfig.get_path('purelib'))"; }
site=$(packages "$build/venv/bin/python")
packages python >"$site/others.pth"
(cd python && git ls-files -co --exclude-standard | xargs cp --parents -t "$site")
cmake --install "$build/native" --prefix "$site/blockscale" >/dev/null

if (($# == 0)); then set -- tests/python/test_{differential,errors,grouped_errors,hazards,tensors}.py; fi
# ASan must find the C++ runtime when it starts, and Python does not link it. Nor does Python free all that it holds.
runtimes="$("${CXX:-c++}" -print-file-name=libasan.so) $("${CXX:-c++}" -print-file-name=libstdc++.so)"
# A finding ends the process, so pytest must leave stderr to it.
LD_PRELOAD=$runtimes ASAN_OPTIONS=detect_leaks=0 "$build/venv/bin/python" -m pytest --capture=sys -m "not gpu" "$@"
