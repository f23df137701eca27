"""Times the candidate kernels of many problems, for `fit_planner`. Usage: python benchmarks/sweep.py > sweep.txt

Each line is: format, whether the weight was prepared, M, N, K, the algorithm, microseconds.
"""

from functools import partial
from itertools import cycle

import torch

import blockscale as bs
from blockscale.bench import timing
from blockscale.bench.cases import TUNED_SHAPES
from blockscale.bench.run import copies_of

SHAPES = [
    *TUNED_SHAPES,
    *[(512, 7168), (1024, 4096), (1280, 8192), (2048, 768), (3072, 3072), (2560, 9728), (4608, 3584), (5376, 5376)],
    *[(7168, 18432), (9216, 2304), (12288, 4096), (16384, 1024), (18432, 7168), (22016, 4096), (50272, 2048)],
]
ROWS = [
    1,
    2,
    3,
    4,
    5,
    6,
    7,
    8,
    10,
    12,
    14,
    16,
    24,
    32,
    48,
    64,
    96,
    128,
    192,
    256,
    384,
    512,
    768,
    1024,
    1536,
    2048,
    3072,
]
FORMATS = ["nvfp4", "fp8_128x128", "mxfp4", "mxfp8"]
BEST_ESTIMATED = 24
MOST_FLOPS = 250e9
"""Longer runs lower the clock, which makes their order matter more than their algorithm."""


def sweep(format: str, n: int, k: int, rows: list[int]) -> None:
    q = bs.quantize(0.02 * torch.randn(n, k, device="cuda"), format)
    standard = [q.to("cuda", copy=True) for _ in range(copies_of(q.nbytes))]
    prepared = [bs.prepare(copy) for copy in standard]
    for m in rows:
        x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        out = bs.linear(x, q)
        for weights in (prepared, standard):
            names = bs.algorithms(x, weights[0])
            streams = [name for name in names if name.startswith("stream")]
            # After a repack the wgmma kernel runs as it does for a prepared weight.
            others = names[: BEST_ESTIMATED // (1 if m < 512 else 3)] if weights is prepared else []
            for name in dict.fromkeys(streams + others):
                calls = [partial(bs.linear, x, w, out=out, algorithm=name) for w in weights[: 4 if m >= 512 else None]]
                time = timing.in_graph(calls, microseconds=300 if m <= 64 else 0, replays=3)
                print(format, int(weights is prepared), m, n, k, name, f"{time:.2f}")


if __name__ == "__main__":
    for shift, (n, k) in enumerate(SHAPES):
        # Each row count gets one of the formats, in turn. Every shape sees them all.
        turns = list(zip(ROWS, cycle(FORMATS[shift % 4 :] + FORMATS[: shift % 4]), strict=False))
        for format in FORMATS:
            sweep(format, n, k, [m for m, turn in turns if turn == format and 2 * m * n * k <= MOST_FLOPS])
