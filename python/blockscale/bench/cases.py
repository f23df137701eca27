"""What is measured, and the least time that the hardware allows for it."""

from dataclasses import dataclass

import torch

from .._quantized import QuantizedTensor

Shape = tuple[int, int]

TUNED_SHAPES: list[Shape] = [
    (4096, 4096),
    (6144, 4096),
    (28672, 4096),
    (4096, 14336),
    (8192, 8192),
    (2112, 7168),
    (7168, 2048),
]
"""N x K of layers that the planner's cost model was fitted to, among others."""

UNTUNED_SHAPES: list[Shape] = [
    (5120, 2880),
    (2880, 4096),
    (3584, 18944),
    (10240, 8192),
    (24576, 1536),
    (13824, 5120),
    (4304, 3456),
]
"""Kept out of the fit."""

ROWS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096]

ROW_BANDS = {"1-8": 8, "9-16": 16, "17-128": 128, "129-1023": 1023, "1024+": float("inf")}
"""The summary's groups, by their last row count."""

# Measured on an H100 80GB HBM3: a large read, and cuBLAS in bf16 on random data.
H100_BYTES_PER_US = 3.1e6
H100_FLOPS_PER_US = 800e6


@dataclass(frozen=True)
class Result:
    format: str
    m: int
    n: int
    k: int
    contender: str
    microseconds: float
    error: float
    """Relative Frobenius error against float64."""
    is_right: bool
    limit: float | None
    algorithm: str | None


def limit(x: torch.Tensor, q: QuantizedTensor) -> float | None:
    """In microseconds; None on hardware whose rates are not known."""
    if not x.is_cuda or "H100 80GB HBM3" not in torch.cuda.get_device_name(x.device):
        return None
    (m, k), n = x.shape, q.shape[0]
    moved = x.nbytes + q.nbytes + m * n * x.element_size()
    return max(moved / H100_BYTES_PER_US, 2 * m * n * k / H100_FLOPS_PER_US)
