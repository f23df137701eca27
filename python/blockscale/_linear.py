"""Multiplication. At one row a kernel takes 4 microseconds, so the path from `linear` to the library stays short."""

from collections.abc import Callable
from typing import Any

import torch

from ._checks import refuse_type, require_float_dtype, require_tensor, with_one_batch_stride
from ._native import FLOAT, native
from ._prepared import PreparedWeight
from ._quantized import QuantizedTensor

Activations = torch.Tensor | QuantizedTensor
Weight = QuantizedTensor | PreparedWeight

_linear = native.linear
_mark_written = torch.autograd.graph.increment_version


def _new_output(x: Activations, w: Weight, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is not None:
        require_float_dtype("linear", "out_dtype", dtype)
    else:
        dtype = x.dtype if isinstance(x, torch.Tensor) else torch.bfloat16
    w_shape = w.shape
    rows = (w_shape[0], *x.shape[-2:-1]) if len(w_shape) == 3 else x.shape[:-1]
    return torch.empty((*rows, *w_shape[-2:-1]), dtype=dtype, device=w.device)


def _refuse_gradients(*tensors: object) -> None:
    for name, tensor in zip(("x", "bias", "alpha", "out"), tensors, strict=True):
        if getattr(tensor, "requires_grad", False):
            raise ValueError(
                f"linear: {name} must not require a gradient, because none is computed; "
                "call under torch.no_grad() or detach it"
            )


def _call(
    function: Callable[..., Any],
    x: Activations,
    w: Weight,
    bias: torch.Tensor | None,
    alpha: float | torch.Tensor | None,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    algorithm: str | None,
    workspace: torch.Tensor | None,
) -> tuple[Any, torch.Tensor]:
    """Returns what the library's `function` does, and the output that it was given."""
    if isinstance(x, torch.Tensor):
        x_operand: tuple[Any, ...] = (FLOAT, with_one_batch_stride(x))
    elif isinstance(x, QuantizedTensor):
        x_operand = x._operand
    else:
        refuse_type("linear", "x", "a tensor or a QuantizedTensor", x)
    if not isinstance(w, (PreparedWeight, QuantizedTensor)):
        refuse_type("linear", "w", "a QuantizedTensor or a prepared weight", w)
    if out is None:
        out = _new_output(x, w, out_dtype)
    elif not isinstance(out, torch.Tensor):
        refuse_type("linear", "out", "a tensor", out)
    elif out_dtype is not None and out_dtype != out.dtype:
        refuse_type("linear", "out", f"{out_dtype}, as out_dtype says", out.dtype)
    elif out.dim() > 3:
        if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
            raise ValueError(f"linear: out must not overlap itself, got strides {list(out.stride())}")
        out = with_one_batch_stride(out)
    try:
        return function(*x_operand, *w._operand, out, algorithm, bias, alpha, workspace), out
    except (RuntimeError, BufferError):
        # torch cannot hand over a meta or sparse tensor. Looking for those only now keeps every other call short.
        for name, value in (("x", x), ("bias", bias), ("alpha", alpha), ("out", out), ("workspace", workspace)):
            if isinstance(value, torch.Tensor):
                require_tensor("linear", name, value)
        raise


def linear(
    x: Activations,
    w: Weight,
    bias: torch.Tensor | None = None,
    *,
    alpha: float | torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    algorithm: str | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns `alpha * x @ w.mT + bias`.

    Args:
        x: `[..., K]`, in bf16, fp16 or fp32, or quantized.
        w: `[N, K]`, or `[L, N, K]` for a batch, with x then `[L, M, K]` or `[M, K]`.
        bias: `[N]`, or `[L, N]` for a batch.
        alpha: a number, or one fp32 value on the device.
        out: where to write the result. Its dtype is then the result's.
        out_dtype: bf16, fp16 or fp32; by default that of x, or bf16 if x is quantized.
        algorithm: one of `algorithms(...)`, in place of the planner's choice.
        workspace: `workspace_bytes(...)` of scratch memory, in place of memory from torch's allocator.
    """
    if torch.is_grad_enabled() and (
        getattr(x, "requires_grad", False)
        or getattr(bias, "requires_grad", False)
        or getattr(alpha, "requires_grad", False)
        or getattr(out, "requires_grad", False)
    ):
        _refuse_gradients(x, bias, alpha, out)
    missing_bytes, result = _call(_linear, x, w, bias, alpha, out, out_dtype, algorithm, workspace)
    if missing_bytes:
        workspace = torch.empty(missing_bytes, dtype=torch.uint8, device=w.device)
        _call(_linear, x, w, bias, alpha, result, out_dtype, algorithm, workspace)
    if out is None:
        return result
    if result is not out and result.data_ptr() != out.data_ptr():
        out.copy_(result)
    _mark_written(out)
    return out


def _ask(function: Callable[..., Any], x: Activations, w: Weight, bias: torch.Tensor | None, **keywords: Any) -> Any:
    options = [keywords.pop(name, None) for name in ("alpha", "out", "out_dtype", "algorithm", "workspace")]
    if keywords:
        raise TypeError(f"linear() got an unexpected keyword argument '{next(iter(keywords))}'")
    return _call(function, x, w, bias, *options)[0]


def algorithms(x: Activations, w: Weight, bias: torch.Tensor | None = None, **keywords: Any) -> list[str]:
    """The names of the kernels that can run the same call to `linear`, the default first."""
    return [str(name) for name in _ask(native.algorithms, x, w, bias, **keywords)]


def workspace_bytes(x: Activations, w: Weight, bias: torch.Tensor | None = None, **keywords: Any) -> int:
    """The scratch memory that the same call to `linear` needs."""
    return int(_ask(native.workspace_bytes, x, w, bias, **keywords))
