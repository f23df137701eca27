"""Checks and times every contender on every case."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from .._quantize import quantize
from . import timing
from .cases import Pairing, Result, Shape, limit
from .contenders import CONTENDERS, Layer, Linear, paired
from .peers import Multiply

MOST_COPIES = 128
COPIES_FROM_1024_ROWS = 6
CHECKED_ROWS = 256

FP8_SUM_ERROR = 1e-3
APPROXIMATE_ERROR = 0.06


def relative_error(y: torch.Tensor, expected: torch.Tensor) -> float:
    return float((y.double() - expected).norm() / expected.norm())


def copies_of(weight_bytes: int) -> int:
    return min(int(timing.ROTATED_BYTES // weight_bytes) + 1, MOST_COPIES)


def _copies(name: str, layer: Layer, m: int) -> int:
    q = layer.q
    if q.device.type != "cuda":
        return 1
    count = copies_of(q.shape.numel() * layer.dtype.itemsize if name == "torch" else q.nbytes)
    return min(count, COPIES_FROM_1024_ROWS) if m >= 1024 else count


def tolerance(pairing: Pairing, dtype: torch.dtype, has_fp8_bounds: bool | None) -> float:
    """Of one of our algorithms, or with None of a peer.

    Rounding the output leaves about 0.2 eps. Peers also round the weights, and keep FP8 sums for longer.
    """
    eps = torch.finfo(dtype).eps
    if has_fp8_bounds is None:
        return 2 * eps + (10 * FP8_SUM_ERROR if pairing.activations else 0)
    return math.hypot(0.3 * eps, FP8_SUM_ERROR if has_fp8_bounds else 0)


def run_shape(
    pairing: Pairing,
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
    q = quantize(0.02 * torch.randn(n, k, generator=generator, device=device), pairing.format)
    layer, exact = Layer(q, pairing, dtype, rows), q.dequantize().double()
    loaded: dict[str, list[Multiply]] = {name: [] for name in names if CONTENDERS[name].takes(pairing)}

    for m in rows:
        x = torch.randn(m, k, generator=generator, device=device, dtype=dtype)
        checked = torch.linspace(0, m - 1, min(m, CHECKED_ROWS), device=device).long()
        least = limit(pairing, paired(x, pairing).nbytes + q.nbytes + m * n * dtype.itemsize, 2 * m * n * k, device)
        for name, copies in list(loaded.items()):
            contender, count = CONTENDERS[name], _copies(name, layer, m)
            out = torch.empty(m + -m % contender.row_multiple, n, device=device, dtype=dtype)
            try:
                copies += [contender.load(layer) for _ in range(count - len(copies))]
                staged = contender.stage(x, pairing)
                calls = [partial(copy, staged.operand, out) for copy in copies[:count]]
                calls[0]()
            except Exception as failure:
                if contender.is_ours:
                    raise
                warn(f"{name} did not run {pairing} {n} x {k} at M = {m}: {type(failure).__name__}: {failure}")
                if not copies or contender.distribution:  # These would compile again for every M.
                    del loaded[name]
                continue
            out.fill_(torch.nan)
            microseconds = timing.measure(calls, device, mode)
            error = relative_error(out[checked], staged.floats()[checked].double() @ exact.T)
            algorithm = copies[0].algorithm(staged.operand, out) if isinstance(copies[0], Linear) else None
            approximates = isinstance(copies[0], Linear) and copies[0].keywords.get("approximate")
            allowed = tolerance(pairing, dtype, algorithm.has_fp8_bounds if algorithm else None)
            is_right = error < (APPROXIMATE_ERROR if approximates else allowed)
            yield Result(pairing, m, n, k, name, microseconds, error, is_right, least, algorithm)
