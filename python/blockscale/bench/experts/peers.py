"""How other libraries run experts. Each function takes loaded weights, an x and a routing, and returns a `Job`.

A GEMM gets sorted rows, and its tables and scale layouts are made before the timing. A layer starts from the ids.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..._algorithms import Algorithm
from ..peers import Fp8, column_major
from .routing import Padded, Routing

DEEPGEMM_HALF_TILE_ROWS = 32
"""Up to this many rows an expert, pad to 64 rows and not to its default of 128, which moves more bytes."""

HUMMING_SILU = {"activation_type": "binary_split", "activation_impl": "a / (1.0f + __expf(-a)) * b"}


@dataclass
class Job:
    """One call, which keeps its latest output."""

    compute: Callable[[], Tensor]
    rows: Tensor | None = None
    """Those of a padded output that hold the result."""
    algorithms: Callable[[], Sequence[Algorithm]] | None = None
    out: Tensor = field(init=False)

    def __call__(self) -> None:
        self.out = self.compute()

    def result(self) -> Tensor:
        out = self.out.flatten(0, -2)
        return out if self.rows is None else out[self.rows]


def output(routing: Routing, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=routing.ids.device)


def _humming_kernel(w: Any, gemm_type: str, rows: int) -> tuple[dict[str, Any], int]:
    """The arguments that name its default kernel for `rows`, so that no other is compiled, and the rows of its tile."""
    from humming.tune import get_heuristics_config

    tuning = get_heuristics_config(w.humming_config, rows, gemm_type=gemm_type)
    keywords = {"compute_config": json.dumps({"gemm_type": gemm_type}), "tuning_config": json.dumps(tuning)}
    return keywords, tuning["block_shape"][0]


def _humming_indices(padded: Padded, tile_experts: Tensor) -> dict[str, Tensor]:
    rows = torch.arange(len(padded.rows), dtype=torch.int32, device=padded.rows.device)
    sorted_ids, length = padded.spread(rows, fill=len(rows)), rows.new_tensor(padded.length)
    return {"sorted_ids": sorted_ids, "expert_ids": tile_experts, "num_tokens_padded": length}


def _humming_job(w: Any, x: Tensor | Fp8, routing: Routing, **keywords: Any) -> Job:
    data, scales = x if isinstance(x, Fp8) else (x, None)
    out = output(routing, len(data), w.shape_n)
    return Job(lambda: w(data, outputs=out, input_scale=scales, **keywords))


def humming_grouped(w: Any, x: Tensor | Fp8, routing: Routing) -> Job:
    kernel, _ = _humming_kernel(w, "grouped_contiguous", routing.ids.numel())
    return _humming_job(w, x, routing, expert_layout=routing.offsets, **kernel)


def humming_indexed(w: Any, x: Tensor | Fp8, routing: Routing) -> Job:
    kernel, tile = _humming_kernel(w, "indexed", routing.ids.numel())
    padded = routing.aligned(tile)
    tile_experts = padded.spread(routing.row_experts)[::tile].contiguous()
    return _humming_job(w, x, routing, **_humming_indices(padded, tile_experts), **kernel)


def humming_layer(gate_up: Any, down: Any, x: Tensor, routing: Routing) -> Job:
    """For one token, which needs no routing kernel: each of its experts has a tile, so the ids are the table.

    That leaves the two GEMMs, one kernel that gates and quantizes, the weighted sum, and for FP8 the quantizer of x.
    """
    from humming.forward import may_process_input

    ids, weights = routing.ids.flatten(), routing.weights

    def keywords(w: Any) -> dict[str, Any]:
        kernel, tile = _humming_kernel(w, "indexed", len(ids))
        padded = Padded(tile * torch.arange(len(ids), device=ids.device), tile * len(ids))
        return {"outputs": output(routing, len(ids), w.shape_n), **_humming_indices(padded, ids), **kernel}

    first, second = keywords(gate_up), keywords(down)

    def compute() -> Tensor:
        projected = gate_up(x, top_k=len(ids), **first)
        h, group_scales, row_scales = may_process_input(down.humming_config, projected, **HUMMING_SILU)
        return torch.mm(weights, down(h, input_scale=row_scales if group_scales is None else group_scales, **second))

    return Job(compute)


def deepgemm_contiguous(w: tuple[Tensor, Tensor], x: Fp8, routing: Routing) -> Job:
    import deep_gemm

    tile = 64 if routing.expected_rows <= DEEPGEMM_HALF_TILE_ROWS else 128
    padded = routing.aligned(tile)
    operand = padded.spread(x.data), column_major(padded.spread(x.scales))
    row_experts, out = padded.spread(routing.row_experts, fill=-1), output(routing, padded.length, w[0].shape[1])

    def compute() -> Tensor:
        deep_gemm.set_mk_alignment_for_contiguous_layout(tile)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(operand, w, out, row_experts)
        return out

    return Job(compute, padded.rows)


def deepgemm_masked(w: tuple[Tensor, Tensor], x: Fp8, routing: Routing) -> Job:
    import deep_gemm

    operand = routing.batched(x.data), column_major(routing.batched(x.scales))
    out = output(routing, *operand[0].shape[:2], w[0].shape[1])

    def compute() -> Tensor:
        deep_gemm.fp8_m_grouped_gemm_nt_masked(operand, w, out, routing.counts, routing.expected_rows)
        return out

    return Job(compute, routing.masked.rows)


def torch_grouped(w: Tensor, x: Tensor, routing: Routing) -> Job:
    ends = routing.offsets[1:].clone()
    return Job(lambda: torch._grouped_mm(x, w.mT, ends))


def torch_layer(gate_up: Tensor, down: Tensor, x: Tensor, routing: Routing) -> Job:
    ids, weights = routing.ids, routing.weights.unsqueeze(1)
    experts = torch.arange(len(down), dtype=ids.dtype, device=ids.device)

    def compute() -> Tensor:
        row_experts, order = ids.flatten().sort()
        ends = torch.searchsorted(row_experts, experts, right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends).chunk(2, dim=1)
        y = torch._grouped_mm(silu(gate) * up, down.mT, ends)
        return torch.bmm(weights, torch.empty_like(y).index_copy_(0, order, y).unflatten(0, ids.shape))

    return Job(compute)
