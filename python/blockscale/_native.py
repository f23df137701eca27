"""The compiled library."""

from pathlib import Path
from typing import NamedTuple

import torch  # Loaded first, so that the library shares its OpenMP runtime and so its thread count.
import tvm_ffi

from . import __path__ as package_directories

# An editable install has two directories: the sources, and what was built.
CMAKE_PREFIX_PATH = next(path for path in package_directories if Path(path, "lib").is_dir())
"""Where `find_package(blockscale)` finds the C++ library that this package holds."""

# OpenMP keeps a thread count for each thread, and torch sets a new thread's only when it is asked for it.
tvm_ffi.register_global_func("blockscale.greet_thread", torch.get_num_threads, override=True)

native = tvm_ffi.load_module(Path(CMAKE_PREFIX_PATH, "lib", "libblockscale_ffi.so"))

# An operand is passed as a run of arguments that starts with one of these, as src/bindings/reader.h reads it.
FLOAT, QUANTIZED, PREPARED, PLACED, BATCH_LAST = range(5)


class Build(NamedTuple):
    version: str
    compiler: str
    cuda: str
    kernels: list[str]


_version, _compiler, _cuda, _kernels = native.build_info()
BUILD = Build(str(_version), str(_compiler), str(_cuda), [str(kernel) for kernel in _kernels])
