"""What is timed: the ways of calling `linear`, and the peers. Each says which pairings it takes, and in what form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._algorithms import Algorithm, algorithms
from .._linear import Activations, Weight, linear
from .._prepared import hint_for, prepare
from .._quantize import quantize
from .._quantized import QuantizedTensor
from . import peers
from .cases import Pairing
from .peers import Multiply

OURS = "blockscale"
UNPREPARED = "unprepared"


class Layer(NamedTuple):
    """A weight, and the activations that it will meet."""

    q: QuantizedTensor
    pairing: Pairing
    dtype: torch.dtype
    rows: Sequence[int]


class Input(NamedTuple):
    """An x, made outside the timing."""

    operand: Any
    """What the contender is called with."""
    values: Activations
    """What its answer is checked against."""

    def floats(self) -> Tensor:
        return self.values.dequantize() if isinstance(self.values, QuantizedTensor) else self.values


@dataclass(frozen=True)
class Linear:
    """A call to our `linear`."""

    w: Weight
    keywords: dict[str, Any]

    def __call__(self, x: Activations, out: Tensor) -> Tensor:
        return linear(x, self.w, out=out, out_format=None, **self.keywords)

    def algorithm(self, x: Activations, out: Tensor) -> Algorithm:
        return algorithms(x, self.w, out=out, **self.keywords)[0]


def paired(x: Tensor, pairing: Pairing) -> Activations:
    """`x` in the pairing's format. An NVFP4 x has one tensor scale a row, as in a fused call."""
    if pairing.activations is None:
        return x
    scale = None
    if pairing.activations == "nvfp4":
        largest = x.abs().amax(dim=1, keepdim=True).float()
        scale = largest / torch.full_like(largest, 6 * 448)  # By a number, torch multiplies by the reciprocal.
    q = quantize(x, pairing.activations, tensor_scale=scale)
    if not pairing.column_major_scales:
        return q
    return QuantizedTensor(q.data, peers.column_major(q.scales), q.format, tensor_scale=q.tensor_scale)


def float_x(x: Tensor, pairing: Pairing) -> Input:
    return Input(x, x)


def _fused_x(x: Tensor, pairing: Pairing) -> Input:
    return Input(x, paired(x, pairing))


def paired_x(convert: Callable[[Any], object] = lambda x: x) -> Callable[[Tensor, Pairing], Input]:
    return lambda x, pairing: Input(convert(values := paired(x, pairing)), values)


def humming_x(x: Tensor, pairing: Pairing) -> Input:
    if pairing.activations is None:
        return float_x(x, pairing)
    operand = peers.per_token(x)
    return Input(operand, operand.data.float() * operand.scales)


def prepared_for(pairing: Pairing, keywords: dict[str, Any]) -> Pairing:
    """The pairing to prepare our weights for, if the calls have `keywords`."""
    return replace(pairing, activations=hint_for(pairing.activations, keywords.get("batch_invariant", False)))


def _keywords(pairing: Pairing) -> dict[str, Any]:
    return {"approximate": True} if pairing.approximate else {}


def _prepared(layer: Layer) -> Linear:
    return Linear(prepare(layer.q, activations=layer.pairing.activations), _keywords(layer.pairing))


def _unprepared(layer: Layer) -> Linear:
    return Linear(layer.q.to(layer.q.device, copy=True), _keywords(layer.pairing))


def _fused(layer: Layer) -> Linear:
    return Linear(_prepared(layer).w, {"activations": layer.pairing.activations})


def _torch(layer: Layer) -> Multiply:
    w = layer.q.dequantize(layer.dtype).t()
    return lambda x, out: torch.mm(x, w, out=out)


def _dequantize(layer: Layer) -> Multiply:
    w = layer.q.to(layer.q.device, copy=True)
    return lambda x, out: torch.mm(x.dequantize(out.dtype), w.dequantize(out.dtype).t(), out=out)


def _has_quantized_x(pairing: Pairing) -> bool:
    return pairing.activations is not None


def humming_takes(pairing: Pairing) -> bool:
    if pairing.activations is None:
        return pairing.format in peers.HUMMING_CONFIGS
    return pairing.format == "mxfp4" and pairing.activations in ("mxfp8", "fp8_1x128")


@dataclass(frozen=True)
class Contender:
    load: Callable[[Layer], Multiply]
    """Makes one copy of the weight."""
    stage: Callable[[Tensor, Pairing], Input] = float_x
    takes: Callable[[Pairing], bool] = lambda pairing: True
    is_ours: bool = False
    module: str | None = None
    """What must be installed, for a peer that needs a GPU."""
    distribution: str | None = None
    row_multiple: int = 1
    """Of the output that it writes."""


CONTENDERS = {
    OURS: Contender(_prepared, paired_x(), is_ours=True),
    UNPREPARED: Contender(_unprepared, paired_x(), is_ours=True),
    "fused": Contender(_fused, _fused_x, _has_quantized_x, is_ours=True),
    "exact": Contender(
        lambda layer: Linear(prepare(layer.q), {}),
        takes=lambda pairing: _has_quantized_x(pairing) or pairing.approximate,
        is_ours=True,
    ),
    "torch": Contender(_torch),
    "dequantize": Contender(_dequantize, paired_x(), _has_quantized_x),
    "humming": Contender(
        lambda layer: peers.humming(layer.q, layer.dtype, layer.rows, _has_quantized_x(layer.pairing)),
        humming_x,
        humming_takes,
        module="humming",
        distribution="humming-kernels",
    ),
    "deepgemm": Contender(
        lambda layer: peers.deepgemm(layer.q),
        paired_x(peers.deepgemm_x),
        lambda pairing: pairing.is_blockwise,
        module="deep_gemm",
        distribution="sgl-deep-gemm",
    ),
    "cublas": Contender(
        lambda layer: peers.cublas(layer.q),
        paired_x(peers.cublas_x),
        lambda pairing: pairing.activations == "fp8_1x128" and pairing.format in ("fp8_1x128", "fp8_128x128"),
        module="torch",
        row_multiple=peers.ALIGNED_SCALES,
    ),
}


def available(device: torch.device) -> list[str]:
    on_gpu = device.type == "cuda"
    return [name for name, c in CONTENDERS.items() if c.module is None or (on_gpu and find_spec(c.module))]
