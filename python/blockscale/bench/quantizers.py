"""Checks and times `quantize`, `dequantize` and the conversion between scale layouts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._quantize import quantize
from .._quantized import QuantizedTensor
from . import timing
from .cases import Shape

SHAPES: list[Shape] = [(16384, 7168), (13001, 5152), (16, 7168)]
"""Rows x K: a large input, a ragged one, and one whose time is all latency."""

NVFP4_SCALE = 1 / 128
"""Leaves room for values up to 21: the product of two Gaussians, in a gated input."""
CHECKED_ROWS = 8


@dataclass(frozen=True)
class QuantizerResult:
    format: str
    operation: str
    m: int
    k: int
    microseconds: float
    bytes: int
    """The input and the output, once each."""
    is_right: bool
    squared_error_ratio: float | None
    """Of `search` to the default rounding, on Gaussian data."""


class Job(NamedTuple):
    call: Callable[[], object]
    bytes: int
    is_right: bool
    squared_error_ratio: float | None = None


def matches_cpu(q: QuantizedTensor, x: Tensor, keywords: dict[str, Any]) -> bool:
    """Compares the last rows, which are whole blocks, with the CPU's."""
    start = (len(x) - 1) // 128 * 128 if q.format == "fp8_128x128" else max(len(x) - CHECKED_ROWS, 0)
    keywords = keywords | {"tensor_scale": None if q.tensor_scale is None else float(q.tensor_scale)}
    expected = quantize(x[start:].cpu(), q.format, **keywords).dequantize()
    return torch.equal(q.dequantize()[start:].cpu(), expected)


def _squared_error(q: QuantizedTensor, x: Tensor) -> float:
    return float(q.dequantize().sub_(x).square_().sum())


def _jobs(x: Tensor, format: str, every_input: bool) -> Iterator[tuple[str, Job]]:
    given = partial(quantize, format=format, tensor_scale=NVFP4_SCALE if format == "nvfp4" else None)

    def job(source: Tensor, **keywords: Any) -> Job:
        call = partial(given, source, **keywords)
        q = call()
        ratio = _squared_error(q, x) / _squared_error(linear, x) if "rounding" in keywords else None
        return Job(call, source.nbytes + q.nbytes, matches_cpu(q, source, keywords), ratio)

    linear, swizzled = given(x), given(x, scale_layout="swizzled")
    yield "linear", job(x)
    yield "swizzled", job(x, scale_layout="swizzled")
    if every_input:
        yield "from fp16", job(x.half())
        yield "from fp32", job(x.float())
        yield "transposed", job(x.t().contiguous().t())
        yield "gate=silu", job(torch.cat([x, x.flip(1)], dim=1), gate="silu")
    if format == "nvfp4":
        yield "automatic scale", job(x, tensor_scale=None)
    if format in ("nvfp4", "mxfp4"):
        yield "search", job(x, rounding="search")

    values = linear.dequantize()
    is_right = torch.equal(linear.dequantize(x.dtype), values.to(x.dtype))
    yield "dequantize", Job(partial(linear.dequantize, x.dtype), linear.nbytes + x.nbytes, is_right)
    if every_input:
        for source, layout in ((linear, "swizzled"), (swizzled, "linear")):
            convert = partial(source.with_scale_layout, layout)
            is_right = torch.equal(convert().dequantize(), values)
            yield f"scales to {layout}", Job(convert, linear.scales.nbytes + swizzled.scales.nbytes, is_right)


def run_quantizers(formats: Sequence[str], shape: Shape, device: torch.device) -> Iterator[QuantizerResult]:
    """The input is bf16 unless the operation says otherwise. One format of each kind of scale is given every input."""
    x = torch.randn(shape, generator=torch.Generator(device).manual_seed(0), device=device, dtype=torch.bfloat16)
    for format in formats:
        for operation, job in _jobs(x, format, every_input=format in ("nvfp4", "mxfp8", "fp8_1x128")):
            microseconds = timing.measure([job.call], device)
            yield QuantizerResult(
                format, operation, *shape, microseconds, job.bytes, job.is_right, job.squared_error_ratio
            )
