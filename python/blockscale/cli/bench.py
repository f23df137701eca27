"""The commands that check and time the kernels."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path

import torch
from rich.console import Console

from .._formats import FORMATS
from .._native import BUILD
from ..bench import cases, contenders, cpu, quantizers, report
from ..bench.contenders import CONTENDERS, OURS, UNPREPARED
from ..bench.experts import report as expert_report
from ..bench.experts import routing
from ..bench.experts.contenders import LOADERS
from ..bench.experts.run import LAYER_ERRORS, Bench, ExpertResult, run_library
from ..bench.run import run_shape
from .common import CPU_ROWS, DTYPES, Commands, count, matrix_shape, print_tables, with_progress
from .info import add_device_option, chosen_device, describe
from .results import add_json_option, new_file, write_json

USUAL_FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8_128x128"]
EXPERT_FORMATS = {None: ["nvfp4", "mxfp4"], "fp8_1x128": ["mxfp4", "fp8_128x128"]}
"""The default weights for these activations."""
PEERS_HELP = (
    "default: all that are found and take the formats. fused: ours, quantizing x in the call; exact: ours with a float"
    " x; torch: a 16-bit weight; dequantize: both operands dequantized in the call, then torch; cublas: blockwise FP8"
)


def _write_timings(
    args: argparse.Namespace, device: torch.device, names: Sequence[str], results: Sequence[cases.Result]
) -> None:
    if args.json:
        packages = [package for name in names if (package := CONTENDERS[name].distribution)]
        mode = args.mode if device.type == "cuda" else "eager"
        write_json(args.json, device, packages, dtype=args.dtype, mode=mode, results=[r.as_json() for r in results])


def _asked(peers: Sequence[str] | None, device: torch.device) -> list[str]:
    """Ours, and then these peers, or all that can run."""
    found = contenders.available(device)
    if missing := set(peers or ()) - set(found):
        raise ValueError(f"{', '.join(missing)} must be installed, and needs a GPU")
    return list(dict.fromkeys([OURS, *(found if peers is None else peers)]))


def _pairings(args: argparse.Namespace) -> list[cases.Pairing]:
    default = ["nvfp4"] if args.approximate else USUAL_FORMATS
    formats = args.formats or ([args.activations] if args.activations else default)
    if args.approximate and set(formats) != {"nvfp4"}:
        raise ValueError(f"--approximate needs nvfp4 weights, got {' '.join(formats)}")
    if args.column_major_scales and not args.activations:
        raise ValueError("--column-major-scales needs --activations")
    return [cases.Pairing(format, args.activations, args.approximate, args.column_major_scales) for format in formats]


def bench(args: argparse.Namespace) -> int:
    device, pairings = chosen_device(args.device), _pairings(args)
    on_gpu = device.type == "cuda"
    names = [name for name in _asked(args.peers, device) if any(map(CONTENDERS[name].takes, pairings))]
    shapes = args.shapes or (cases.TUNED_SHAPES + cases.UNTUNED_SHAPES if on_gpu else [(1024, 1024)])
    rows = args.rows or (cases.ROWS if on_gpu else CPU_ROWS)

    log = Console(stderr=True, markup=False)
    results: list[cases.Result] = []
    work = [(pairing, shape) for pairing in pairings for shape in shapes]
    for pairing, shape in with_progress(work, f"Timing {', '.join(names)}", log):
        results += run_shape(pairing, shape, rows, names, DTYPES[args.dtype], device, args.mode, log.print)

    summaries = [report.summary_table(results, name) for name in (UNPREPARED, OURS) if name in names]
    print_tables(report.detail_table(results), *summaries)
    _write_timings(args, device, names, results)
    if args.plot:
        report.plot(results, describe(device), args.plot)
    return int(any(not r.is_right for r in results if CONTENDERS[r.contender].is_ours))


def bench_experts(args: argparse.Namespace) -> int:
    device = chosen_device(args.device)
    on_gpu = device.type == "cuda"
    libraries = [name for name in _asked(args.peers, device) if name in LOADERS]
    formats = dict.fromkeys(args.formats or EXPERT_FORMATS.get(args.activations, [args.activations]))
    default_models = routing.TUNED_MODELS if on_gpu else [routing.TINY_MODEL]
    models = [routing.MODELS[name] for name in args.models or ()] or default_models
    loads = list(product(args.routings, args.tokens or (routing.TOKENS if on_gpu else CPU_ROWS)))

    log = Console(stderr=True, markup=False)
    results: list[ExpertResult] = []
    work = list(product(formats, models))
    try:
        for format, model in with_progress(work, f"Timing {', '.join(libraries)}", log):
            layer = Bench(model, cases.Pairing(format, args.activations), device, args.mode)
            routed = [routing.make_case(model, distribution, tokens, device) for distribution, tokens in loads]
            for library in libraries:
                results += run_library(layer, library, routed, log.print)
    finally:  # A fault on the GPU ends the run, and what was measured before it still holds.
        print_tables(*expert_report.tables(results))
        _write_timings(args, device, libraries, results)
    return int(any(not r.is_right for r in results if r.is_ours))


def bench_quantizers(args: argparse.Namespace) -> int:
    device = chosen_device(args.device)
    shapes = args.shapes or (quantizers.SHAPES if device.type == "cuda" else [(256, 1024)])
    results = [result for shape in shapes for result in quantizers.run_quantizers(args.formats, shape, device)]
    print_tables(report.quantizer_table(results))
    if args.json:
        write_json(args.json, device, [], results=[asdict(result) for result in results])
    return int(not all(result.is_right for result in results))


def bench_cpu(args: argparse.Namespace) -> int:
    threads = args.threads or [torch.get_num_threads()]
    work: list[Iterator[cpu.CpuResult]] = []
    if "linear" in args.operations:
        work += [cpu.run_linear(args.formats, shape, args.rows, threads) for shape in args.shapes]
    if "quantize" in args.operations:
        work += [cpu.run_conversions(args.formats, shape, threads) for shape in args.shapes]
    if "moe" in args.operations:
        work.append(cpu.run_moe(args.formats, args.rows, threads))
    results = [r for run in with_progress(work, "Timing") for r in run]
    print_tables(*cpu.tables(results))
    if args.json:
        write_json(args.json, torch.device("cpu"), [], kernel=BUILD.kernels[0], results=list(map(asdict, results)))
    return int(not all(result.is_right for result in results))


def _image(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"expected a .png, .svg or .pdf file, got '{text}'")
    return new_file(text)


def register(commands: Commands) -> None:
    timed = commands.add_parser("bench", help="check and time linear beside its peers and the hardware limit")
    timed.set_defaults(run=bench)
    timed.add_argument("--formats", nargs="+", choices=FORMATS, help="of the weight; default: that of x, or four")
    x_kind = timed.add_mutually_exclusive_group()
    x_kind.add_argument("--activations", choices=FORMATS, help="quantize x to this format before the timing")
    x_kind.add_argument("--approximate", action="store_true", help="NVFP4 weights on the FP8 tensor cores")
    timed.add_argument("--column-major-scales", action="store_true", help="store the scales of our x M-major")
    timed.add_argument(
        "--shapes", nargs="+", type=matrix_shape, metavar="NxK", help="default: 14 layer shapes on a GPU"
    )
    timed.add_argument("--rows", nargs="+", type=count, metavar="M", help="default: 1 to 4096 on a GPU")
    timed.add_argument("--dtype", choices=DTYPES, default="bf16", help="of x and the output")
    timed.add_argument("--peers", nargs="*", choices=list(CONTENDERS)[1:], help=PEERS_HELP)
    timed.add_argument("--plot", type=_image, metavar="FILE", help="draw the results here")

    routed = commands.add_parser("bench-experts", help="check and time grouped_linear and moe beside their peers")
    routed.set_defaults(run=bench_experts, dtype="bf16")
    routed.add_argument("--models", nargs="+", choices=routing.MODELS, help="default: the first four on a GPU")
    routed.add_argument("--tokens", nargs="+", type=count, metavar="T", help="default: 1 to 4096 on a GPU")
    routed.add_argument("--routings", nargs="+", choices=routing.ZIPF_EXPONENTS, default=list(routing.ZIPF_EXPONENTS))
    routed.add_argument("--formats", nargs="+", choices=FORMATS, help="of the weights; default: the usual for that x")
    routed.add_argument("--activations", choices=list(filter(None, LAYER_ERRORS)), help="of x; default: bf16")
    routed.add_argument("--peers", nargs="*", choices=list(LOADERS)[1:], help="default: all that are found")

    converted = commands.add_parser("bench-quantizers", help="check and time quantize and dequantize")
    converted.set_defaults(run=bench_quantizers)
    converted.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    converted.add_argument(
        "--shapes", nargs="+", type=matrix_shape, metavar="MxK", help="default: two large and one small"
    )

    hosted = commands.add_parser("bench-cpu", help="check and time the CPU's kernels beside torch and torchao")
    hosted.set_defaults(run=bench_cpu)
    hosted.add_argument("--operations", nargs="+", choices=cpu.OPERATIONS, default=cpu.OPERATIONS)
    hosted.add_argument("--formats", nargs="+", choices=FORMATS, default=USUAL_FORMATS)
    hosted.add_argument(
        "--shapes", nargs="+", type=matrix_shape, metavar="NxK", default=cpu.SHAPES, help="default: eight"
    )
    hosted.add_argument("--rows", nargs="+", type=count, metavar="M", default=cpu.ROWS, help="default: 1 16 512")
    hosted.add_argument("--threads", nargs="+", type=count, metavar="T", help="default: as many as torch uses")

    for command in (timed, routed):
        command.add_argument(
            "--mode",
            choices=["graph", "interleaved", "eager"],
            default="graph",
            help="back to back in a CUDA graph, with a small kernel between the calls, or from Python",
        )
    add_device_option(timed, routed, converted)
    add_json_option(timed, routed, converted, hosted)
