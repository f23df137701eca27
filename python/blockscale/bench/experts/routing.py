"""The models, and which experts their tokens go to."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._formats import ceil_div
from ..timing import ROTATED_BYTES


class Model(NamedTuple):
    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """N x K of an expert's two weights."""
        return {"gate_up": (2 * self.intermediate, self.hidden), "down": (self.hidden, self.intermediate)}


TUNED_MODELS = [
    Model("gpt-oss-20b", 32, 4, 2880, 2880),
    Model("gpt-oss-120b", 128, 4, 2880, 2880),
    Model("qwen3-30b-a3b", 128, 8, 2048, 768),
    Model("deepseek-v3-shard", 32, 8, 7168, 2048),
]
UNTUNED_MODELS = [Model("mixtral-8x7b", 8, 2, 4096, 14336), Model("olmoe-1b-7b", 64, 8, 2048, 1024)]
TINY_MODEL = Model("tiny", 8, 2, 256, 128)
MODELS = {model.name: model for model in (*TUNED_MODELS, *UNTUNED_MODELS, TINY_MODEL)}

ZIPF_EXPONENTS = {"uniform": 0.0, "skewed": 1.0}
TOKENS = [1, 16, 64, 256, 1024, 4096]
MOST_ROUTINGS = 64
MASKED_ROW_MULTIPLE = 128
"""DeepGEMM's masked kernel writes whole tiles."""


class Padded(NamedTuple):
    """An arrangement of the sorted rows with gaps between the experts."""

    rows: Tensor
    """Where each row goes."""
    length: int

    def spread(self, values: Tensor, fill: int = 0) -> Tensor:
        source = values.view(torch.uint8) if values.element_size() == 1 else values
        target = source.new_full((self.length, *values.shape[1:]), fill)
        return target.index_copy_(0, self.rows, source).view(values.dtype)


class Routing:
    """One call's choice of experts. A row is a token and one of its experts, and the rows are sorted by expert."""

    def __init__(self, ids: Tensor, weights: Tensor, experts: int, copy: int) -> None:
        self.ids, self.weights = ids, weights
        self.copy = copy
        """Of the experts' weights, that this call reads."""
        self.row_experts = ids.flatten().sort().values
        self.counts = self.row_experts.bincount(minlength=experts).int()
        self.offsets = pad(self.counts.cumsum(0), (1, 0)).int()
        self.active = int(self.counts.count_nonzero())
        self.expected_rows = ceil_div(ids.numel(), experts)

    def _padded(self, lengths: Tensor) -> Padded:
        shifts = lengths.cumsum(0) - lengths - self.offsets[:-1]
        rows = torch.arange(self.ids.numel(), device=self.ids.device) + shifts[self.row_experts]
        return Padded(rows, int(lengths.sum()))

    def aligned(self, multiple: int) -> Padded:
        return self._padded(self.counts + -self.counts % multiple)

    @cached_property
    def masked(self) -> Padded:
        """Every expert has room for the busiest one's rows."""
        most = int(self.counts.max())
        return self._padded(torch.full_like(self.counts, most + -most % MASKED_ROW_MULTIPLE))

    def batched(self, values: Tensor) -> Tensor:
        """The sorted rows as `[E, M, ...]`."""
        return self.masked.spread(values).view(len(self.counts), -1, *values.shape[1:])


class Case(NamedTuple):
    distribution: str
    tokens: int
    routings: list[Routing]


def make_case(model: Model, distribution: str, tokens: int, device: torch.device, rotated_bytes: float = 0) -> Case:
    """Enough routings to read `rotated_bytes` of the smaller weight at four bits: by default, more than a GPU caches.

    No two share an expert of the same copy: each takes the next experts of a shuffled list, or starts another copy.
    """
    generator = torch.Generator().manual_seed(tokens)
    popularity = torch.arange(1, model.experts + 1) ** -ZIPF_EXPONENTS[distribution]
    rotated_bytes = rotated_bytes or (ROTATED_BYTES if device.type == "cuda" else 1)
    wanted = rotated_bytes / (model.hidden * model.intermediate / 2)
    routings: list[Routing] = []
    unused, copy = torch.empty(0), -1
    while sum(routing.active for routing in routings) < wanted and len(routings) < MOST_ROUTINGS:
        drawn = popularity.expand(tokens, -1).multinomial(model.top_k, generator=generator)
        active, ranks = drawn.unique(return_inverse=True)
        if len(active) > len(unused):
            unused, copy = torch.randperm(model.experts, generator=generator, dtype=torch.int32), copy + 1
        weights = torch.randn(tokens, model.top_k, generator=generator).softmax(1).bfloat16()
        routings.append(Routing(unused[ranks].to(device), weights.to(device), model.experts, copy))
        unused = unused[len(active) :]
    return Case(distribution, tokens, routings)
