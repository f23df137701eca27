"""What is timed: our calls and the peers', by the library whose form of the weights they share."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._algorithms import algorithms
from ..._linear import Activations, Weight, grouped_linear
from ..._moe import moe
from ..._prepared import PreparedWeight, prepare
from ..._quantized import QuantizedTensor
from ..cases import Pairing
from ..contenders import OURS, Input, float_x, humming_takes, humming_x, paired_x
from ..peers import Fp8, deepgemm_weight, humming_weight
from . import peers
from .peers import Job, output
from .routing import Routing

COUNTS = "counts"
HUMMING_GEMMS = ["humming indexed", "humming grouped"]
CONTIGUOUS, MASKED = "deepgemm contiguous", "deepgemm masked"
LAYER = "moe"


class Contender(NamedTuple):
    library: str
    job: Callable[..., Job]
    """Of the loaded weights, x and a routing."""
    stage: Callable[[Tensor, Pairing], Input] = float_x
    takes: Callable[[Pairing], bool] = lambda pairing: True
    most_tokens: float = float("inf")


def _grouped(x: Activations, w: Weight, routing: Routing, rows: Tensor | None, **keywords: Any) -> Job:
    keywords["out"] = output(routing, *x.shape[:-1], w.shape[1])
    return Job(partial(grouped_linear, x, w, **keywords), rows, partial(algorithms, x, w, **keywords))


def _with_offsets(w: Weight, x: Activations, routing: Routing, **keywords: Any) -> Job:
    return _grouped(x, w, routing, None, offsets=routing.offsets, **keywords)


def _with_counts(w: Weight, x: QuantizedTensor, routing: Routing, **keywords: Any) -> Job:
    batched = QuantizedTensor(routing.batched(x.data), routing.batched(x.scales), x.format)
    keywords = {"counts": routing.counts, "expected_rows": routing.expected_rows, **keywords}
    return _grouped(batched, w, routing, routing.masked.rows, **keywords)


def _moe(gate_up: PreparedWeight, down: PreparedWeight, x: Tensor, routing: Routing, **keywords: Any) -> Job:
    keywords["out"] = torch.empty_like(x)
    return Job(partial(moe, x, gate_up, down, routing.ids, routing.weights, **keywords))


def _is_blockwise(pairing: Pairing) -> bool:
    return pairing.is_blockwise


_deepgemm_x = paired_x(lambda x: Fp8(x.data, x.scales))

LOADERS: dict[str, Callable[[QuantizedTensor, Pairing], object]] = {
    OURS: lambda q, pairing: prepare(q, activations=pairing.activations),
    "humming": lambda q, pairing: humming_weight(q, torch.bfloat16, pairing.activations is not None),
    "deepgemm": lambda q, pairing: deepgemm_weight(q),
    "torch": lambda q, pairing: q.dequantize(torch.bfloat16),
}
"""Each makes one copy of a weight."""

GEMMS = {
    OURS: Contender(OURS, _with_offsets, paired_x()),
    COUNTS: Contender(OURS, _with_counts, paired_x(), _is_blockwise),
    HUMMING_GEMMS[0]: Contender("humming", peers.humming_indexed, humming_x, humming_takes),
    HUMMING_GEMMS[1]: Contender("humming", peers.humming_grouped, humming_x, humming_takes),
    CONTIGUOUS: Contender("deepgemm", peers.deepgemm_contiguous, _deepgemm_x, _is_blockwise),
    MASKED: Contender("deepgemm", peers.deepgemm_masked, _deepgemm_x, _is_blockwise),
    "torch": Contender("torch", peers.torch_grouped),
}

LAYERS = {
    OURS: Contender(OURS, _moe),
    "humming": Contender(
        "humming", peers.humming_layer, takes=lambda p: humming_takes(p) or p.is_blockwise, most_tokens=1
    ),
    "torch": Contender("torch", peers.torch_layer),
}

OPERATIONS = {"gate_up": GEMMS, "down": GEMMS, LAYER: LAYERS}
