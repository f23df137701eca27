"""The cases. Each check is a call that returns its error as a share of what is allowed."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._algorithms import Algorithm, algorithms, check_vendors
from .._formats import FLOAT_DTYPES, FORMATS, ceil_div
from .._linear import Weight, grouped_linear, linear
from .._moe import moe
from .._prepared import prepare
from .._quantize import quantize
from .._quantized import QuantizedTensor
from .._wgrad import grouped_wgrad
from ..bench.experts.run import LAYER_ERRORS
from ..bench.run import APPROXIMATE_ERROR, relative_error
from .reference import UNWRITTEN, Expected, Operand, values

EXPERTS = 3
ALPHA = 0.75
QUANTIZATION_ERRORS = {"nvfp4": 0.12, "mxfp4": 0.15, "mxfp8_e5m2": 0.07}
E4M3_ERROR = 0.04
"""These are relative Frobenius errors, about a quarter above what rounding Gaussian data to each format gives."""
QUANTIZED_RESULT_MARGIN = 1.05
"""Over the error of quantizing the exact answer. The sums' own errors move a few elements to the next code."""


class Check(NamedTuple):
    operation: str
    case: str
    algorithm: str
    run: Callable[[], float]


def _label(kind: str | torch.dtype) -> str:
    return str(kind).removeprefix("torch.")


def _is_same(a: QuantizedTensor, b: QuantizedTensor) -> bool:
    parts = (a.data, b.data), (a.scales, b.scales)
    return all(torch.equal(*(t.contiguous().view(torch.uint8).cpu() for t in pair)) for pair in parts)


def _each_kernel(found: list[Algorithm]) -> list[Algorithm]:
    """Our GPU algorithms that differ only in numbers after the first are the same compiled kernel, run the same way."""
    kernels: dict[object, Algorithm] = {}
    for name in found:
        family, tile, *parts = name.split("_") if name.backend == "cuda" else (name, "")
        kernels.setdefault((family, tile.split("x")[0], *(part.rstrip("0123456789") for part in parts)), name)
    return list(kernels.values())


class Suite:
    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(0)
        self.rows, self.n, self.k = (300, 400, 1152) if device.type == "cuda" else (40, 136, 288)
        self.declined: dict[tuple[str, str], str] = {}
        """For each vendor and reason, the first case that it was given for."""

    def checks(self) -> Iterator[Check]:
        for part in (
            self.conversions,
            self.dense,
            self.stacked,
            self.options,
            self.endings,
            self.gradients,
            self.layers,
        ):
            yield from part()

    def random(self, *shape: int) -> Tensor:
        """Gaussian, with sizes that vary enough to show a scale that is read from the wrong place."""
        spread = torch.randint(-2, 1, (*shape[:-1], ceil_div(shape[-1], 32)), generator=self.generator).exp2()
        floats = torch.randn(shape, generator=self.generator) * spread.repeat_interleave(32, -1)[..., : shape[-1]]
        return floats.to(self.device)

    def operands(self, *shape: int, floats: bool = True) -> dict[str, Operand]:
        x = self.random(*shape)
        plain = {_label(dtype): Operand(x.to(dtype)) for dtype in FLOAT_DTYPES if floats}
        return plain | {format: Operand(quantize(x, format)) for format in FORMATS}

    def conversions(self) -> Iterator[Check]:
        def exactly(is_equal: Callable[[], bool]) -> Callable[[], float]:
            return lambda: 0 if is_equal() else math.inf

        def each(x: Tensor, format: str) -> Iterator[tuple[str, Callable[[], float]]]:
            q, most = quantize(x, format), QUANTIZATION_ERRORS.get(format, E4M3_ERROR)
            yield "quantize", lambda: relative_error(values(q), x.double()) / most
            yield (
                "dequantize",
                lambda: float(((q.dequantize() - values(q)) / values(q)).nan_to_num().abs().max() * 2**22),
            )
            yield "prepare", exactly(lambda: _is_same(prepare(q).unpack(), q))
            yield "prepare", exactly(lambda: _is_same(prepare(q, activations="mxfp8").unpack(), q))
            swizzled = quantize(x, format, scale_layout="swizzled")
            yield "with_scale_layout", exactly(lambda: _is_same(swizzled.with_scale_layout("linear"), q))
            if x.is_cuda:
                yield "quantize", exactly(lambda: _is_same(q, quantize(x.cpu(), format)))

        for dtype, format in product(FLOAT_DTYPES, FORMATS):
            for operation, run in each(self.random(self.n, self.k).to(dtype), format):
                yield Check(operation, f"{_label(dtype)}, {format}", "", run)

    def multiply(
        self, operation: str, case: str, x: Any, w: Operand, expected: Expected, dtype: torch.dtype, **keywords: Any
    ) -> Iterator[Check]:
        """Each kernel, with the weight as it is and prepared."""
        assert isinstance(w.given, QuantizedTensor)
        call: Callable[..., Any] = grouped_linear if {"offsets", "counts"} & set(keywords) else linear
        out, out_format = torch.empty_like(expected.answer, dtype=dtype), keywords.get("out_format")
        keywords["out"] = None if out_format else out

        def run(weight: Weight, name: Algorithm) -> float:
            out.fill_(UNWRITTEN)
            y = call(x, weight, algorithm=name, **keywords)
            if out_format:
                best = quantize(expected.answer.float(), out_format, tensor_scale=keywords["out_scale"])
                least = relative_error(values(best), expected.answer)
                return relative_error(values(y), expected.answer) / (QUANTIZED_RESULT_MARGIN * least)
            if name.has_fp8_bounds and keywords.get("approximate"):
                return relative_error(out, expected.answer) / APPROXIMATE_ERROR
            return expected.share(out, name.has_fp8_bounds)

        def compare_vendor(failure: str) -> float:
            if failure:
                raise RuntimeError(failure)
            return 0

        hint = keywords.get("activations", getattr(x, "format", None))
        case = f"{case}, x {list(x.shape)}, to {out_format or _label(dtype)}"
        for layout, weight in ("standard", w.given), ("prepared", prepare(w.given, activations=hint)):
            found = algorithms(x, weight, **keywords)
            for refusal in found.declined.items():
                self.declined.setdefault(refusal, case)
            for name in _each_kernel(found):
                yield Check(operation, f"{case}, {layout} w", name, partial(run, weight, name))
        for vendor, failure in check_vendors(x, w.given, **keywords).items():
            yield Check("first-use check", case, vendor, partial(compare_vendor, failure))

    def dense(self) -> Iterator[Check]:
        weights, bias = self.operands(self.n, self.k, floats=False), self.random(self.n)
        for rows in 3, self.rows:
            for (kind, x), (format, w) in product(self.operands(rows, self.k).items(), weights.items()):
                multiply = partial(self.multiply, "linear", f"{kind} x {format}", x.given, w)
                yield from multiply(Expected(x, w), torch.bfloat16)
                yield from multiply(Expected(x, w, ALPHA, bias), torch.float32, alpha=ALPHA, bias=bias)

    def stacked(self) -> Iterator[Check]:
        weights, bias = self.operands(EXPERTS, self.n, self.k, floats=False), self.random(EXPERTS, self.n)
        row, split = torch.arange(self.rows, device=self.device)[:, None], self.rows // 2 - 3
        offsets = torch.tensor([0, split, split, self.rows - 2], device=self.device)
        counts = torch.tensor([split, 0, self.rows], device=self.device)
        by_offsets = (row >= offsets[:-1, None, None]) & (row < offsets[1:, None, None])
        one, several = self.operands(self.rows, self.k), self.operands(EXPERTS, self.rows, self.k)
        arrangements: list[tuple[str, dict[str, Operand], dict[str, Tensor], Tensor | None]] = [
            ("linear, batched", several, {}, None),
            ("grouped_linear, offsets", one, {"offsets": offsets}, by_offsets),
            ("grouped_linear, counts", several, {"counts": counts}, row < counts[:, None, None]),
        ]
        dtypes = cycle([torch.bfloat16, torch.float32, torch.bfloat16, torch.float16, torch.bfloat16])
        for operation, inputs, groups, held in arrangements:
            for (kind, x), (format, w) in product(inputs.items(), weights.items()):
                expected = Expected(x, w, bias=bias[:, None])
                if held is not None:
                    expected.keep(held, shares_rows=inputs is one)
                case = f"{kind} x {format}"
                yield from self.multiply(operation, case, x.given, w, expected, next(dtypes), bias=bias, **groups)

    def options(self) -> Iterator[Check]:
        x, weights = self.random(self.rows, self.k).bfloat16(), self.operands(self.n, self.k, floats=False)
        for format, w in weights.items():
            activations = format.replace("128x128", "1x128")
            scale = 2**-9 if format == "nvfp4" else None
            expected = Expected(Operand(quantize(x, activations, tensor_scale=scale)), w)
            keywords = {"activations": activations, "activation_scale": scale}
            yield from self.multiply("linear, activations", format, x, w, expected, torch.float16, **keywords)
        w = weights["nvfp4"]
        expected = Expected(Operand(x), w)
        yield from self.multiply("linear, approximate", "nvfp4", x, w, expected, torch.bfloat16, approximate=True)

    def endings(self) -> Iterator[Check]:
        def epilogue(y: Tensor, residual: Tensor) -> Tensor:
            return y.relu() + residual

        n, formats = 256, cycle(format for format in FORMATS if format != "fp8_128x128")
        for rows, (format, w) in product((3, self.rows), self.operands(n, self.k, floats=False).items()):
            floats, residual = self.random(rows, self.k).bfloat16(), self.random(rows, n).bfloat16()
            for x in Operand(floats), Operand(quantize(floats, format.replace("128x128", "1x128"))):
                case = f"{getattr(x.given, 'format', 'bfloat16')} x {format}"
                fused, gated, out_format = Expected(x, w), Expected(x, w), next(formats)
                fused.answer = epilogue(fused.answer, residual)
                gated.gate()
                quantized = {"out_format": out_format, "out_scale": 1.0 if out_format == "nvfp4" else None}
                cases: list[tuple[str, Expected, dict[str, Any]]] = [
                    ("linear, epilogue", fused, {"epilogue": epilogue, "aux": (residual,)}),
                    ("linear, gate", gated, {"gate": "silu"}),
                    ("linear, out_format", Expected(x, w), quantized),
                ]
                for operation, expected, keywords in cases:
                    yield from self.multiply(operation, case, x.given, w, expected, torch.bfloat16, **keywords)

    def gradients(self) -> Iterator[Check]:
        offsets = torch.tensor([0, 128, 128, self.k], device=self.device)
        column = torch.arange(self.k, device=self.device)
        mask = (column >= offsets[:-1, None, None]) & (column < offsets[1:, None, None])

        def run(format: str, dtype: torch.dtype) -> float:
            a, b = (quantize(self.random(rows, self.k), format) for rows in (self.rows, self.n))
            y = grouped_wgrad(a, b, offsets=offsets, out_dtype=dtype)
            return Expected(Operand(a), Operand(b), mask=mask).share(y, y.is_cuda)

        for format, dtype in product(("mxfp8", "fp8_1x128"), FLOAT_DTYPES):
            yield Check("grouped_wgrad", f"{format}, to {_label(dtype)}", "", partial(run, format, dtype))

    def layers(self) -> Iterator[Check]:
        width = 128
        x = self.random(self.rows, self.k).bfloat16()
        shares, ids = self.random(self.rows, EXPERTS).softmax(-1).topk(2)
        routing = torch.zeros(self.rows, EXPERTS, device=self.device).scatter(1, ids, shares).T[..., None]

        def run(gate_up: QuantizedTensor, down: QuantizedTensor, answer: Tensor, activations: str | None) -> float:
            first, second = prepare(gate_up, activations=activations), prepare(down, activations=activations)
            y = moe(x, first, second, ids, shares, activations=activations)
            return relative_error(y, answer) / LAYER_ERRORS[activations]

        for format in FORMATS:
            gate_up = quantize(self.random(EXPERTS, 2 * width, self.k) * (2 / self.k**0.5), format)
            down = quantize(self.random(EXPERTS, self.k, width), format)
            gate, up = (x.double() @ values(gate_up).mT).chunk(2, -1)
            answer = (routing * ((torch.nn.functional.silu(gate) * up) @ values(down).mT)).sum(0)
            for activations in LAYER_ERRORS:
                case = f"{activations or 'bfloat16'} x {format}"
                yield Check("moe", case, "", partial(run, gate_up, down, answer, activations))
