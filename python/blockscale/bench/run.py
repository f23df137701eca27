"""Checks and times every contender on every case."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from .._linear import algorithms
from .._prepared import prepare
from .._quantized import QuantizedTensor, quantize
from . import timing
from .cases import Result, Shape, limit
from .contenders import CONTENDERS, OURS, Multiply

ROTATED_BYTES = 220e6
"""The calls take turns over copies of the weight, so that it comes from memory and not from a cache, as in serving."""
MOST_COPIES = 128
COPIES_FROM_1024_ROWS = 6
CHECKED_ROWS = 256


def relative_error(y: torch.Tensor, expected: torch.Tensor) -> float:
    return float((y.double() - expected).norm() / expected.norm())


def copies_of(weight_bytes: int) -> int:
    return min(int(ROTATED_BYTES // weight_bytes) + 1, MOST_COPIES)


def _load_copies(name: str, q: QuantizedTensor, dtype: torch.dtype, rows: Sequence[int]) -> list[Multiply]:
    weight_bytes = q.shape.numel() * dtype.itemsize if name == "torch" else q.nbytes
    count = copies_of(weight_bytes) if q.device.type == "cuda" else 1
    return [copy for _ in range(count) if (copy := CONTENDERS[name](q, dtype, rows)) is not None]


def run_shape(
    format: str,
    shape: Shape,
    rows: Sequence[int],
    names: Sequence[str],
    dtype: torch.dtype,
    device: torch.device,
    mode: str,
    warn: Callable[[str], None],
) -> Iterator[Result]:
    n, k = shape
    generator = torch.Generator(device).manual_seed(0)
    q = quantize(0.02 * torch.randn(n, k, generator=generator, device=device), format)
    exact, prepared = q.dequantize().double(), prepare(q)
    loaded: dict[str, list[Multiply]] = {}

    for m in rows:
        x = torch.randn(m, k, generator=generator, device=device, dtype=dtype)
        checked = torch.linspace(0, m - 1, min(m, CHECKED_ROWS), device=device).long()
        expected = x[checked].double() @ exact.T
        for name in names:
            out = torch.full((m, n), torch.nan, device=device, dtype=dtype)
            try:
                if name not in loaded:
                    loaded[name] = _load_copies(name, q, dtype, rows)
                calls = [partial(copy, x, out) for copy in loaded[name][: COPIES_FROM_1024_ROWS if m >= 1024 else None]]
                if not calls:
                    continue
                calls[0]()
            except Exception as failure:
                if name in (OURS, "unprepared"):
                    raise
                warn(f"{name} did not run {format} {n} x {k}: {type(failure).__name__}: {failure}")
                loaded[name] = []
                continue
            out.fill_(torch.nan)
            microseconds = timing.measure(calls, device, mode)
            error = relative_error(out[checked], expected)
            # Rounding the output leaves about 0.2 eps. Peers also round the weights or partial sums.
            is_right = error < torch.finfo(dtype).eps * (0.3 if name in (OURS, "unprepared") else 2)
            algorithm = algorithms(x, prepared, out=out)[0] if name == OURS else None
            yield Result(format, m, n, k, name, microseconds, error, is_right, limit(x, q), algorithm)
