"""Times the candidate kernels of many problems, for `fit_planner`. Usage: python benchmarks/sweep.py KIND > sweep.txt

KIND is 16 or 8 for the dense 16-bit or FP8 kernels, or groups. Each line is: format, activations, whether the weight
was prepared, the number of groups, M, N, K, the algorithm, microseconds.
"""

import sys
from functools import partial
from itertools import cycle, product
from statistics import geometric_mean

import torch

import blockscale as bs
from blockscale.bench import timing
from blockscale.bench.cases import TUNED_SHAPES, Pairing
from blockscale.bench.experts.routing import TUNED_MODELS, ZIPF_EXPONENTS, Model, make_case
from blockscale.bench.experts.run import Bench
from blockscale.bench.run import copies_of

SHAPES = [
    *TUNED_SHAPES,
    *[(512, 7168), (1024, 4096), (1280, 8192), (2048, 768), (3072, 3072), (2560, 9728), (4608, 3584), (5376, 5376)],
    *[(1792, 1792), (2304, 2304), (1664, 6656), (6656, 1664)],
    *[(7168, 18432), (9216, 2304), (12288, 4096), (16384, 1024), (18432, 7168), (22016, 4096), (50272, 2048)],
]
MANY_ROWS = [
    24,
    32,
    40,
    64,
    72,
    96,
    128,
    136,
    192,
    210,
    256,
    270,
    384,
    512,
    530,
    768,
    800,
    1024,
    1100,
    1536,
    2048,
    3072,
]
ROWS = {"16": [1, 2, 4, 6, 8, 10, 12, 16, *MANY_ROWS], "8": [1, 8, 16, 64, 128, 256, 1024, 4096, *MANY_ROWS]}
BLOCKWISE = ("fp8_128x128", "fp8_1x128")
PAIRS = {
    "16": [(format, "bf16") for format in ("nvfp4", "fp8_128x128", "mxfp4", "mxfp8")],
    "8": [
        BLOCKWISE,
        ("mxfp4", "mxfp4"),
        ("mxfp4", "fp8_1x128"),
        BLOCKWISE,
        ("mxfp8", "mxfp8"),
        ("nvfp4", "approximate"),
    ],
}
GROUPED_PAIRINGS = [Pairing("mxfp4"), Pairing("mxfp4", "fp8_1x128"), Pairing(*BLOCKWISE)]
GROUPED_TOKENS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]
FITTED = ("stream", "wgmma")
BEST_ESTIMATED = 24
MOST_FLOPS = {"16": 250e9, "8": 560e9}
"""Longer runs lower the clock, which makes their order matter more than their algorithm."""


def sweep(format: str, activations: str, n: int, k: int, rows: list[int]) -> None:
    x_format = activations if activations in bs.FORMATS else None
    q = bs.quantize(0.02 * torch.randn(n, k, device="cuda"), format)
    standard = [q.to("cuda", copy=True) for _ in range(copies_of(q.nbytes))]
    prepared = [bs.prepare(copy, activations=x_format) for copy in standard]
    for m in rows:
        floats = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        x = bs.quantize(floats, x_format) if x_format else floats
        options = {"out": floats.new_empty(m, n), "approximate": activations == "approximate"}
        for weights in (prepared, standard) if activations == "bf16" else (prepared,):
            names = [name for name in bs.algorithms(x, weights[0], **options) if name.startswith(FITTED)]
            streams = [name for name in names if name.startswith("stream")]
            # After a repack the wgmma kernel runs as it does for a prepared weight.
            others = names[: BEST_ESTIMATED // (1 if m < 512 else 2)] if weights is prepared else []
            for name in dict.fromkeys(streams + others):
                workspace = q.data.new_empty(
                    bs.workspace_bytes(x, weights[0], algorithm=name, **options), dtype=torch.uint8
                )
                call = partial(bs.linear, x, algorithm=name, workspace=workspace, **options)
                calls = [partial(call, w) for w in weights[: 4 if m >= 512 else None]]
                time = timing.in_graph(calls, microseconds=300 if m <= 64 else 0, replays=3)
                print(format, activations, int(weights is prepared), 0, m, n, k, name, f"{time:.2f}")


def sweep_groups(pairing: Pairing, model: Model) -> None:
    """The planner cannot tell even routing from skewed, so each time is the mean of both."""
    bench = Bench(model, pairing, torch.device("cuda"))
    for tokens, (weight, (n, k)) in product(GROUPED_TOKENS, model.shapes.items()):
        cases = [make_case(model, routing, tokens, bench.device, rotated_bytes=60e6) for routing in ZIPF_EXPONENTS]
        jobs = [bench.jobs(case, weight)[0] for case in cases]
        names = [name for name in jobs[0][0].algorithms() if name.startswith(FITTED)]
        for name in names[: BEST_ESTIMATED // (1 if tokens < 16 else 2)]:
            calls = ([partial(job.compute, algorithm=name) for job in routed] for routed in jobs)
            time = geometric_mean(timing.in_graph(routed, microseconds=200, replays=3) for routed in calls)
            sizes = model.experts, tokens * model.top_k, n, k
            print(pairing.format, pairing.activations or "bf16", 1, *sizes, name, f"{time:.2f}")


def sweep_dense(bits: str) -> None:
    pairs = PAIRS[bits]
    for index, (n, k) in enumerate(SHAPES):
        # Each row count gets one of the pairings, in turn. Every shape sees them all.
        shift = index % len(pairs)
        turns = list(zip(ROWS[bits], cycle(pairs[shift:] + pairs[:shift]), strict=False))
        for pair in dict.fromkeys(pairs):
            sweep(*pair, n, k, [m for m, turn in turns if turn == pair and 2 * m * n * k <= MOST_FLOPS[bits]])


if __name__ == "__main__":
    if sys.argv[1] == "groups":
        for pairing, model in product(GROUPED_PAIRINGS, TUNED_MODELS):
            sweep_groups(pairing, model)
    else:
        sweep_dense(sys.argv[1])
