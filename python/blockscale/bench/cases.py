"""What is measured, and the least time that the hardware allows for it."""

from dataclasses import asdict, dataclass

import torch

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

ROW_BANDS = {
    "1-8": (1, 8),
    "9-16": (9, 16),
    "17-128": (17, 128),
    "129-1023": (129, 1023),
    "up to 256": (1, 256),
    "1024+": (1024, float("inf")),
    "4096": (4096, 4096),
}
"""The summary's groups, by their first and last row counts."""

# On an H100 80GB HBM3: a large read and cuBLAS in bf16 as measured on random data, and DeepGEMM's published best.
H100_BYTES_PER_US = 3.1e6
H100_FLOPS_PER_US = 800e6
H100_FP8_FLOPS_PER_US = 1550e6

FP8_RATE_FORMATS = {"mxfp8", "mxfp4", "fp8_1x128", "fp8_128x128"}


@dataclass(frozen=True)
class Pairing:
    format: str
    """Of the weight."""
    activations: str | None = None
    approximate: bool = False
    column_major_scales: bool = False
    """Of x, as our `linear` gets it."""

    @property
    def is_blockwise(self) -> bool:
        return (self.activations, self.format) == ("fp8_1x128", "fp8_128x128")

    def __str__(self) -> str:
        formats = f"{self.activations} x {self.format}" if self.activations else self.format
        return f"{formats}, approximate" if self.approximate else formats


@dataclass(frozen=True)
class Result:
    pairing: Pairing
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

    def as_json(self) -> dict[str, object]:
        fields = asdict(self)
        return {**fields.pop("pairing"), **fields, "error": self.error if self.error < float("inf") else None}


def h100_limit(pairing: Pairing, moved_bytes: float, flops: int) -> float:
    """In microseconds."""
    is_fp8 = pairing.approximate or {pairing.format, pairing.activations} <= FP8_RATE_FORMATS
    return max(moved_bytes / H100_BYTES_PER_US, flops / (H100_FP8_FLOPS_PER_US if is_fp8 else H100_FLOPS_PER_US))


def limit(pairing: Pairing, moved_bytes: float, flops: int, device: torch.device) -> float | None:
    """None on hardware whose rates are not known."""
    is_known = device.type == "cuda" and "H100 80GB HBM3" in torch.cuda.get_device_name(device)
    return h100_limit(pairing, moved_bytes, flops) if is_known else None
