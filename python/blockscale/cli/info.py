"""The command that shows the devices and the build."""

import argparse
import platform

import torch

from .._algorithms import read_tuning_file
from .._formats import FORMATS
from .._native import BUILD, CMAKE_PREFIX_PATH
from .common import Commands

AMPERE = (8, 0)


def usable_gpus() -> list[torch.device]:
    indices = range(torch.cuda.device_count()) if BUILD.cuda and torch.cuda.is_available() else ()
    return [torch.device("cuda", index) for index in indices if torch.cuda.get_device_capability(index) >= AMPERE]


def default_device() -> torch.device:
    return next(iter(usable_gpus()), torch.device("cpu"))


def add_device_option(*parsers: argparse.ArgumentParser) -> None:
    for parser in parsers:
        parser.add_argument("--device", metavar="cpu|cuda|cuda:N", help="default: the first GPU, if there is one")


def chosen_device(name: str | None) -> torch.device:
    """A GPU also becomes the current one, which is where graphs are captured and timed."""
    devices = {"cpu": torch.device("cpu")}
    for gpu in usable_gpus():
        devices |= {"cuda": devices.get("cuda", gpu), str(gpu): gpu}
    if name is not None and name not in devices:
        raise ValueError(f"--device must be one of {', '.join(devices)}, got {name!r}; see `blockscale info`")
    device = default_device() if name is None else devices[name]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def info(_: argparse.Namespace) -> int:
    print(f"blockscale {BUILD.version}")
    print(f"built with  {BUILD.compiler}, " + (f"CUDA {BUILD.cuda}" if BUILD.cuda else "no CUDA"))
    print(f"running on  Python {platform.python_version()}, torch {torch.__version__}")
    print(f"C++ prefix  {CMAKE_PREFIX_PATH}")
    print(f"formats     {' '.join(FORMATS)}")
    print(f"device      cpu: {describe(torch.device('cpu'))}")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        status = "" if torch.device("cuda", index) in usable_gpus() else " (this build has no kernels for it)"
        size = f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
        print(f"device      cuda:{index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {size}{status}")
    path, winners = read_tuning_file()
    print(f"tuning      {path}: {winners} winners")
    for kernel in BUILD.kernels:
        print(f"kernel      {kernel}")
    return 0


def register(commands: Commands) -> None:
    commands.add_parser("info", help="show the devices, the build and its kernels").set_defaults(run=info)
