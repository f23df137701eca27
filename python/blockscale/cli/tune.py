"""The command that times the algorithms of some layers, and keeps the winners."""

import argparse
from itertools import product
from typing import Any

import torch
from rich.table import Table

from .._algorithms import read_tuning_file
from .._formats import FORMATS
from .._prepared import prepare
from .._quantize import quantize
from .._tune import keep_winner, time_algorithms
from ..bench.cases import ROWS
from .common import CPU_ROWS, DTYPES, Commands, count, matrix_shape, print_tables, with_progress
from .info import add_device_option, chosen_device


def _even_routing(rows: int, experts: int, device: torch.device) -> torch.Tensor:
    return (torch.arange(experts + 1, device=device) * rows // experts).int()


def tune(args: argparse.Namespace) -> int:
    device = chosen_device(args.device)
    if args.quantized and not args.activations:
        raise ValueError("--quantized needs --activations")
    rows = args.rows or (ROWS if device.type == "cuda" else CPU_ROWS)
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=DTYPES[args.dtype])

    table = Table("format", "N x K", "M", "default", "µs", "winner", "µs", "gain")
    work = list(product(args.formats, args.shapes))
    for format, (n, k) in with_progress(work, "Tuning"):
        q = quantize((random(args.experts, n, k) if args.experts else random(n, k)).mul_(0.02), format)
        w = q if args.unprepared else prepare(q, activations=args.activations)
        for m in rows:
            x = quantize(random(m, k), args.activations) if args.quantized else random(m, k)
            keywords: dict[str, Any] = {
                "activations": None if args.quantized else args.activations,
                "approximate": args.approximate,
                "out_dtype": DTYPES[args.dtype],
                "offsets": _even_routing(m, args.experts, device) if args.experts else None,
            }
            times = time_algorithms(x, w, **keywords)
            default = next(iter(times))
            try:
                winner = keep_winner(times, x, w, **keywords)
            except RuntimeError as error:
                raise OSError(str(error).removeprefix("tune: ")) from error
            timed = default, f"{times[default]:.1f}", winner, f"{times[winner]:.1f}"
            table.add_row(format, f"{n} x {k}", str(m), *timed, f"{times[default] / times[winner] - 1:.0%}")
    print_tables(table)
    path, winners = read_tuning_file()
    print(f"{path} has {winners} winners")
    return 0


def register(commands: Commands) -> None:
    parser = commands.add_parser("tune", help="time the algorithms of some layers, and make the winners the defaults")
    parser.set_defaults(run=tune)
    parser.add_argument("--shapes", nargs="+", type=matrix_shape, metavar="NxK", required=True, help="of the weights")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["nvfp4"], help="default: nvfp4")
    parser.add_argument("--rows", nargs="+", type=count, metavar="M", help="default: 1 to 4096 on a GPU")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="of x and the output")
    parser.add_argument("--activations", choices=FORMATS, help="the calls quantize x to this format")
    parser.add_argument("--quantized", action="store_true", help="x is in that format before the calls")
    parser.add_argument("--approximate", action="store_true", help="the calls have approximate=True")
    parser.add_argument("--unprepared", action="store_true", help="the weights are in their standard layout")
    parser.add_argument("--experts", type=count, metavar="E", help="for grouped_linear and moe; M is tokens x top_k")
    add_device_option(parser)
