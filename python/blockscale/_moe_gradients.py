"""The gradients of `moe`. The forward call keeps only its inputs, so the layer runs again in differentiable parts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._linear import Weight, grouped_linear
from ._ops import Derivative


def apply_gate(both: Tensor, gate: str, limit: float | None) -> Tensor:
    """The gates of src/core/gate.h, in operations that torch can differentiate."""
    g, u = both.float().tensor_split(2, -1)
    if gate in ("gpt_oss", "deepseek"):
        limit = limit or (7.0 if gate == "gpt_oss" else 10.0)
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    if gate == "gpt_oss":
        result = g * torch.sigmoid(1.702 * g) * (u + 1)
    elif gate in ("gelu", "gelu_tanh"):
        result = functional.gelu(g, approximate="none" if gate == "gelu" else "tanh") * u
    else:
        result = functional.silu(g) * u
    return result.to(both.dtype)


def _weighted_rows(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate: str = "silu",
    gate_limit: float | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_activation_scale: float | Tensor | None = None,
    down_activation_scale: float | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """What each pair of a token and an expert adds to the result, sorted by expert, and the token of each."""
    experts, top_k, ids = gate_up.shape[0], expert_ids.shape[1], expert_ids.flatten().long()
    ids, order = ids.where((ids >= 0) & (ids < experts), experts).sort(stable=True)
    options["offsets"] = torch.searchsorted(ids, torch.arange(experts + 1, device=ids.device))
    # Selecting each row once keeps atomic additions, whose order varies, out of the gradient.
    rows = x[:, None].expand(-1, top_k, -1).flatten(0, 1).index_select(0, order)
    both = grouped_linear(rows, gate_up, gate_up_bias, activation_scale=gate_up_activation_scale, **options)
    hidden = apply_gate(both, gate, gate_limit)
    y = grouped_linear(hidden, down, down_bias, activation_scale=down_activation_scale, **options)
    weights = expert_weights.flatten().index_select(0, order).float()
    return y.where((ids < experts)[:, None], 0) * weights.where(ids < experts, 0)[:, None], order // max(top_k, 1)


def _gradients(grad: Tensor, wanted: list[str], **keywords: Any) -> dict[str, Tensor]:
    keywords = {name: value.detach() if isinstance(value, Tensor) else value for name, value in keywords.items()}
    inputs = [keywords[name].requires_grad_() for name in wanted]
    with torch.enable_grad():
        rows, tokens = _weighted_rows(**keywords)
    return dict(zip(wanted, torch.autograd.grad(rows, inputs, grad.index_select(0, tokens).float()), strict=True))


MOE_DERIVATIVE = Derivative(
    _gradients,
    gives=("x", "expert_weights", "gate_up_bias", "down_bias"),
    allows=(
        *("gate_up", "down", "expert_ids", "gate", "gate_limit", "activations", "approximate", "out_dtype"),
        *("gate_up_activation_scale", "down_activation_scale", "batch_invariant"),
    ),
)
