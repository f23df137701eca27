"""The `blockscale` command."""

import argparse
import json
import platform
import re
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track

from ._formats import FORMATS
from ._native import BUILD, CMAKE_PREFIX_PATH
from .bench import cases, contenders, report
from .bench.run import run_shape

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
HOPPER = (9, 0)


def usable_gpus() -> list[torch.device]:
    indices = range(torch.cuda.device_count()) if BUILD.cuda and torch.cuda.is_available() else ()
    return [torch.device("cuda", index) for index in indices if torch.cuda.get_device_capability(index) == HOPPER]


def default_device() -> torch.device:
    return next(iter(usable_gpus()), torch.device("cpu"))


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
    for kernel in BUILD.kernels:
        print(f"kernel      {kernel}")
    return 0


def bench(args: argparse.Namespace) -> int:
    device = torch.device(args.device) if args.device else default_device()
    on_gpu = device.type == "cuda"
    if on_gpu and not usable_gpus():
        raise ValueError("--device cuda needs a Hopper GPU and a build with CUDA; see `blockscale info`")
    found = contenders.available(device)
    if missing := set(args.peers or ()) - set(found):
        raise ValueError(f"{', '.join(missing)} must be installed, and needs a GPU")
    names = list(dict.fromkeys([contenders.OURS, *(found if args.peers is None else args.peers)]))
    shapes = args.shapes or (cases.TUNED_SHAPES + cases.UNTUNED_SHAPES if on_gpu else [(1024, 1024)])
    rows = args.rows or (cases.ROWS if on_gpu else [1, 16, 64])

    log = Console(stderr=True, markup=False)
    results: list[cases.Result] = []
    work = [(format, shape) for format in args.formats for shape in shapes]
    for format, shape in track(work, f"Timing {', '.join(names)}", console=log, auto_refresh=False):
        results += run_shape(format, shape, rows, names, DTYPES[args.dtype], device, args.mode, log.print)

    console = Console(width=max(Console().width, 100))
    console.print(report.detail_table(results), report.summary_table(results))
    if args.json:
        packages = ["torch", *(["humming-kernels"] if "humming" in names else [])]
        run = {
            "device": describe(device),
            "versions": {"blockscale": BUILD.version, **{name: version(name) for name in packages}},
            "dtype": args.dtype,
            "mode": args.mode if on_gpu else "eager",
            "results": [asdict(r) | {"error": r.error if r.error < float("inf") else None} for r in results],
        }
        args.json.write_text(json.dumps(run, indent=1) + "\n")
    if args.plot:
        report.plot(results, describe(device), args.plot)
    return int(any(not r.is_right for r in results if r.contender in (contenders.OURS, "unprepared")))


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got '{text}'")
    return int(text)


def _shape(text: str) -> cases.Shape:
    n, separator, k = text.lower().partition("x")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected NxK, such as 4096x4096, got '{text}'")
    return _count(n), _count(k)


def _new_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"expected a file in a folder that exists, got '{text}'")
    return path


def _image(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"expected a .png, .svg or .pdf file, got '{text}'")
    return _new_file(text)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="blockscale", description="Block-scaled matrix multiplication.")
    commands = parser.add_subparsers(required=True, dest="command")
    commands.add_parser("info", help="show the devices, the build and its kernels").set_defaults(run=info)

    timed = commands.add_parser("bench", help="check and time linear beside its peers and the hardware limit")
    timed.set_defaults(run=bench)
    timed.add_argument("--formats", nargs="+", choices=FORMATS, default=["nvfp4", "mxfp4", "mxfp8", "fp8_128x128"])
    timed.add_argument("--shapes", nargs="+", type=_shape, metavar="NxK", help="default: 14 layer shapes on a GPU")
    timed.add_argument("--rows", nargs="+", type=_count, metavar="M", help="default: 1 to 4096 on a GPU")
    timed.add_argument("--dtype", choices=DTYPES, default="bf16", help="of x and the output")
    timed.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    timed.add_argument("--peers", nargs="*", choices=list(contenders.CONTENDERS)[1:], help="default: all found")
    timed.add_argument(
        "--mode",
        choices=["graph", "interleaved", "eager"],
        default="graph",
        help="back to back in a CUDA graph, with a small kernel between the calls, or from Python",
    )
    timed.add_argument("--json", type=_new_file, metavar="FILE", help="write every result here")
    timed.add_argument("--plot", type=_image, metavar="FILE", help="draw the results here")

    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except ValueError as error:
        parser.exit(2, f"blockscale {args.command}: {error}\n")
