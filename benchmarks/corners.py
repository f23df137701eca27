"""Looks for slow cases in the layers of ten models that the planner was not fitted to.

    python benchmarks/corners.py run corners.csv --seconds 60
    python benchmarks/corners.py report corners.csv

The series run in a seeded random order, so a run that is cut short is a fair sample.
"""

import argparse
import csv
import os
import random
import sys
import time
from pathlib import Path

import torch
from rich.console import Console
from sweep import SHAPES as FITTED_SHAPES

from blockscale.bench import contenders
from blockscale.bench.cases import UNTUNED_SHAPES
from blockscale.bench.corners import plan, report
from blockscale.bench.corners.operations import Setting
from blockscale.bench.corners.run import COLUMNS, PEERS, Sweep
from blockscale.bench.experts.routing import ZIPF_EXPONENTS
from blockscale.bench.timing import Queue
from blockscale.cli.common import count
from blockscale.cli.info import chosen_device, describe

NETWORKS = {network.name: network for network in (*plan.NETWORKS, plan.TINY_NETWORK)}
PAIRINGS = {str(pairing).replace(" x ", ":").replace(", ", ":"): pairing for pairing in plan.LINEAR_PAIRINGS}


def chosen_series(args: argparse.Namespace, on_gpu: bool) -> list[plan.Series]:
    networks = [NETWORKS[name] for name in args.models or ()] or (plan.NETWORKS if on_gpu else [plan.TINY_NETWORK])
    pairings = [PAIRINGS[name] for name in args.formats]
    series = [
        one
        for one in plan.all_series(networks, FITTED_SHAPES + UNTUNED_SHAPES)
        if one.operation in args.operations and one.pairing in pairings and one.layer in (args.layers or [one.layer])
    ]
    random.Random(args.seed).shuffle(series)
    return series[: args.series]


def is_lost(queue: Queue) -> bool:
    """After a fault on the GPU or a broken capture, nothing else can be timed in this process."""
    try:
        queue.add([torch.ones(1, device=queue.device).zero_])()
    except RuntimeError:
        return True
    return False


def run(args: argparse.Namespace) -> None:
    start, device = time.monotonic(), chosen_device(args.device)
    on_gpu, found = device.type == "cuda", contenders.available(device)
    if missing := set(args.peers) - set(found):
        print(f"Not timed, as they must be installed and need a GPU: {' '.join(sorted(missing))}", file=sys.stderr)
    rows = sorted(set(args.rows or (plan.ROWS if on_gpu else [1, 9, 17])))
    setting = Setting(device, rows, [name for name in args.peers if name in found], args.unprepared, args.routing)
    queue = Queue(device, 1e9 * args.gigabytes)
    sweep = Sweep(setting, dict.fromkeys(args.keywords, True), args.alternatives, args.longest, queue)
    series, done, cases, failed = chosen_series(args, on_gpu), args.skip, 0, 0

    with args.file.open("a" if args.skip else "w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        if not file.tell():
            writer.writeheader()
        while done < len(series) and time.monotonic() - start < args.seconds:
            results = sweep.run(series[done])
            writer.writerows(results)
            file.flush()
            failures = [row["failure"] for row in results if "failure" in row]
            if failures:
                print(*series[done][:6], f"failed {len(failures)} times: {failures[0]}", file=sys.stderr, flush=True)
            done, cases, failed = done + 1, cases + len(results), failed + len(failures)
            if any(row.keys() & {"failure", "peer_failure"} for row in results) and is_lost(queue):
                left = args.seconds - (time.monotonic() - start)
                os.execv(sys.executable, [*sys.orig_argv, f"--skip={done}", f"--seconds={left}"])
    took = time.monotonic() - start
    print(f"{describe(device)}: {cases} cases in {took:.1f} s, {failed} failed; {done} of {len(series)} series done")


def show(args: argparse.Namespace) -> None:
    rows = [row for path in args.files for row in csv.DictReader(path.read_text().splitlines())]
    console = Console(width=220)
    for table in report.tables(rows, args.most):
        console.print(table if table.row_count else f"{table.title}\n")


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    timed = commands.add_parser("run", help="check and time the cases, and write a row for each")
    timed.set_defaults(command=run)
    timed.add_argument("file", type=Path)
    timed.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    timed.add_argument("--operations", nargs="+", choices=plan.OPERATIONS, default=plan.OPERATIONS)
    timed.add_argument("--formats", nargs="+", choices=PAIRINGS, default=list(PAIRINGS), help="w, or x:w")
    timed.add_argument("--models", nargs="+", choices=NETWORKS, help="default: all ten on a GPU")
    timed.add_argument("--layers", nargs="+", choices=[*plan.TINY_NETWORK.shapes, "moe"])
    timed.add_argument("--rows", nargs="+", type=count, metavar="M", help="tokens, for experts; default: 1 to 16384")
    timed.add_argument("--routing", choices=ZIPF_EXPONENTS, default="uniform")
    timed.add_argument("--unprepared", action="store_true", help="give linear its weights in the standard layout")
    timed.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS[:2], help="default: torch cublas")
    timed.add_argument("--keywords", nargs="+", default=[], metavar="NAME", help="also time each case with NAME=True")
    timed.add_argument("--alternatives", type=count, default=0, metavar="N", help="also time the next N algorithms")
    timed.add_argument("--seed", type=int, default=0, help="of the order")
    timed.add_argument("--series", type=count, metavar="N", help="stop after the first N series")
    timed.add_argument(
        "--skip", type=count, default=0, metavar="N", help="start after the first N, and add to the file"
    )
    timed.add_argument("--seconds", type=float, default=float("inf"), help="start no series after this")
    timed.add_argument("--gigabytes", type=count, default=44, help="of the GPU's memory, to take at the start")
    timed.add_argument("--longest", type=float, default=4000, metavar="US", help="leave out cases with a longer limit")

    shown = commands.add_parser("report", help="rank the cases of earlier runs")
    shown.set_defaults(command=show)
    shown.add_argument("files", nargs="+", type=Path)
    shown.add_argument("--most", type=count, default=25, metavar="N", help="lines in each list")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    args = parse()
    args.command(args)
