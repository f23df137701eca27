"""A whole layer of experts."""

from typing import Any

import torch
from torch import Tensor

from ._checks import for_each_expert, refuse_type
from ._linear import Weight
from ._moe_gradients import MOE_DERIVATIVE
from ._native import native
from ._operands import (
    REFUSALS,
    GradientWanted,
    explain,
    handed,
    multiplier,
    new_output,
    new_workspace,
    writable,
    written,
)
from ._ops import Operator, is_traced
from ._prepared import PreparedWeight
from ._quantized import QuantizedTensor

_CALL = "moe"


def _projection(name: str, w: Weight, bias: Tensor | None, scale: float | Tensor | None) -> tuple[Any, ...]:
    if not isinstance(w, (PreparedWeight, QuantizedTensor)):
        refuse_type(_CALL, name, "a QuantizedTensor or a prepared weight", w)
    if bias is not None:
        bias = handed(_CALL, f"{name}_bias", bias)
    if scale is not None:
        scale = for_each_expert(multiplier(_CALL, f"{name}_activation_scale", scale))
    return (*w._operand, bias, scale)


def _new_result(x: Tensor, out_dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return new_output(_CALL, x.shape, x, out_dtype, x.device)


def _arguments(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate: str = "silu",
    gate_limit: float | None = None,
    activations: str | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_activation_scale: float | Tensor | None = None,
    down_activation_scale: float | Tensor | None = None,
    approximate: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Any, ...]:
    """All that the library takes before the workspace. The output is the last."""
    return (
        handed(_CALL, "x", x),
        *_projection("gate_up", gate_up, gate_up_bias, gate_up_activation_scale),
        *_projection("down", down, down_bias, down_activation_scale),
        *(gate, gate_limit, activations, bool(approximate), bool(batch_invariant)),
        handed(_CALL, "expert_ids", expert_ids),
        handed(_CALL, "expert_weights", expert_weights),
        _new_result(x, out_dtype) if out is None else writable(_CALL, out, out_dtype),
    )


def moe(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    gate: str = "silu",
    gate_limit: float | None = None,
    activations: str | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_activation_scale: float | Tensor | None = None,
    down_activation_scale: float | Tensor | None = None,
    approximate: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """Sends each token through its experts, and returns the weighted sum of their outputs.

    Args:
        x: `[T, H]`, in bf16, fp16 or fp32. Each projection's result and the gate's are rounded to this dtype.
        gate_up: `[E, 2I, H]`, with the gate rows first.
        down: `[E, H, I]`.
        expert_ids: `[T, top_k]`. An id outside `0..E-1` contributes nothing.
        expert_weights: `[T, top_k]`.
        gate: "silu", "gelu", "gelu_tanh", "gpt_oss" or "deepseek".
        gate_limit: where the last two clamp, in place of 7 and 10.
        activations: a format to quantize the input of each projection to.
        gate_up_activation_scale, down_activation_scale: the tensor scales for that: one value, or `[E]`.
        batch_invariant: gives a token the same bits whatever other tokens there are.
        workspace: `moe_workspace_bytes(...)` of scratch memory, in place of memory from torch's allocator.
    """
    if not is_traced():
        try:
            arguments = _arguments(
                *(x, gate_up, down, expert_ids, expert_weights, gate, gate_limit, activations, gate_up_bias, down_bias),
                *(gate_up_activation_scale, down_activation_scale, approximate, batch_invariant, out, out_dtype),
            )
            result: Tensor = arguments[-1]
            try:
                if workspace is None:
                    workspace = new_workspace(native.moe_workspace_bytes(*arguments), x.device)
                native.moe(*arguments, workspace)
            except REFUSALS:
                explain(
                    _CALL, x=x, expert_ids=expert_ids, expert_weights=expert_weights, out=result, workspace=workspace
                )
                raise
            return result if out is None else written(out, result)
        except GradientWanted:
            pass
    return _MOE(
        x=x,
        gate_up=gate_up,
        down=down,
        expert_ids=expert_ids,
        expert_weights=expert_weights,
        gate=gate,
        gate_limit=gate_limit,
        activations=activations,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        gate_up_activation_scale=gate_up_activation_scale,
        down_activation_scale=down_activation_scale,
        approximate=approximate,
        batch_invariant=batch_invariant,
        out=out,
        out_dtype=out_dtype,
    )[0]


_MOE = Operator(_CALL, moe, _new_result, MOE_DERIVATIVE, has_out=True)


def moe_workspace_bytes(
    x: Tensor, gate_up: Weight, down: Weight, expert_ids: Tensor, expert_weights: Tensor, **keywords: Any
) -> int:
    """The scratch memory that the same call to `moe` needs."""
    keywords.pop("workspace", None)
    with torch.no_grad():
        return int(native.moe_workspace_bytes(*_arguments(x, gate_up, down, expert_ids, expert_weights, **keywords)))
