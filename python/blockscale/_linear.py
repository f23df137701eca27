"""Multiplication. At one row a kernel takes 4 microseconds, so the path from `linear` to the library stays short."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ._checks import refuse_type, require_float_dtype, require_tensor, with_one_batch_scale, with_one_batch_stride
from ._native import FLOAT, native
from ._prepared import PreparedWeight
from ._quantized import QuantizedTensor

Activations = Tensor | QuantizedTensor
Weight = QuantizedTensor | PreparedWeight

_REFUSALS = (RuntimeError, BufferError, ValueError)

_linear = native.linear
_mark_written = torch.autograd.graph.increment_version


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def _is_unusual(tensor: Tensor) -> bool:
    """Whether the library must not be handed `tensor` as it is."""
    return tensor.requires_grad or tensor.is_neg() or tensor.ndim > 3 or _has_tangent(tensor)


def _readable(name: str, tensor: Tensor) -> Tensor:
    """`tensor` in a form that the library can take. Only multipliers and unusual tensors come here."""
    require_tensor("linear", name, tensor)
    if _has_tangent(tensor):
        raise ValueError(f"linear: {name} must not have a forward-mode tangent, because none is computed; detach it")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"linear: {name} must not require a gradient, because none is computed; "
            "call under torch.no_grad() or detach it"
        )
    return with_one_batch_stride(tensor.resolve_neg())


def _multiplier(name: str, value: float | Tensor) -> float | Tensor:
    if not isinstance(value, (Tensor, Real)):
        refuse_type("linear", name, "a number or a tensor", value)
    return _readable(name, value) if isinstance(value, Tensor) else float(value)


def _writable(out: Tensor) -> Tensor:
    """Like `_readable`. If the result is a copy, the caller copies it back."""
    result = _readable("out", out)
    extent = 1
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)) if out.numel() else ():
        if size > 1 and stride < extent:
            raise ValueError(f"linear: out must not overlap itself, got strides {list(out.stride())}")
        extent += (size - 1) * stride
    return result


def _new_output(x: Activations, w: Weight, dtype: torch.dtype | None) -> Tensor:
    if torch._C._get_tracing_state() or get_proxy_mode():
        raise RuntimeError("linear: torch.jit.trace and make_fx cannot record this call, and would leave it out")
    if dtype is not None:
        require_float_dtype("linear", "out_dtype", dtype)
    else:
        dtype = x.dtype if isinstance(x, Tensor) else torch.bfloat16
    w_shape = w.shape
    rows = (w_shape[0], *x.shape[-2:-1]) if len(w_shape) == 3 else x.shape[:-1]
    return torch.empty((*rows, *w_shape[-2:-1]), dtype=dtype, device=w.device)


def _arguments(
    x: Activations,
    w: Weight,
    bias: Tensor | None,
    alpha: float | Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    algorithm: str | None,
    activations: str | None,
    activation_scale: float | Tensor | None,
    approximate: bool | None,
) -> tuple[tuple[Any, ...], Tensor]:
    """Returns all that the library takes but the workspace, and the output among that."""
    if isinstance(x, Tensor):
        x_operand: tuple[Any, ...] = (FLOAT, _readable("x", x) if _is_unusual(x) else x)
    elif isinstance(x, QuantizedTensor):
        x_operand = x._operand
    else:
        refuse_type("linear", "x", "a tensor or a QuantizedTensor", x)
    if not isinstance(w, (PreparedWeight, QuantizedTensor)):
        refuse_type("linear", "w", "a QuantizedTensor or a prepared weight", w)
    if bias is not None and (not isinstance(bias, Tensor) or _is_unusual(bias)):
        bias = _readable("bias", bias)
    if alpha is not None and type(alpha) is not float:
        alpha = _multiplier("alpha", alpha)
    if activation_scale is not None:
        activation_scale = _multiplier("activation_scale", activation_scale)
        if isinstance(x, Tensor):
            activation_scale = with_one_batch_scale(activation_scale, x.shape)

    if out is None:
        out = _new_output(x, w, out_dtype)
    elif not isinstance(out, Tensor) or _is_unusual(out):
        out = _writable(out)
    if out_dtype is not None and out_dtype != out.dtype:
        refuse_type("linear", "out", f"{out_dtype}, as out_dtype says", out.dtype)
    return (*x_operand, *w._operand, out, algorithm, bias, alpha, activations, activation_scale, bool(approximate)), out


def _explain(**tensors: object) -> None:
    """Some tensors cannot even be handed over. Looking for those only after a failure keeps every other call short."""
    for name, value in tensors.items():
        if isinstance(value, Tensor):
            require_tensor("linear", name, value)


def linear(
    x: Activations,
    w: Weight,
    bias: Tensor | None = None,
    *,
    activations: str | None = None,
    activation_scale: float | Tensor | None = None,
    alpha: float | Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    algorithm: str | None = None,
    workspace: Tensor | None = None,
    approximate: bool = False,
) -> Tensor:
    """Returns `alpha * x @ w.mT + bias`.

    Args:
        x: `[..., K]`, in bf16, fp16 or fp32, or quantized.
        w: `[N, K]`, or `[L, N, K]` for a batch, with x then `[L, M, K]` or `[M, K]`.
        bias: `[N]`, or `[L, N]` for a batch.
        activations: a format to quantize a float x to first, as `quantize` would.
        activation_scale: the tensor scale for that. For NVFP4 the default is each row's own.
        alpha: a number, or one fp32 value on the device.
        out: where to write the result. Its dtype is then the result's.
        out_dtype: bf16, fp16 or fp32; by default that of x, or bf16 if x is quantized.
        algorithm: one of `algorithms(...)`, in place of the planner's choice.
        workspace: `workspace_bytes(...)` of scratch memory, in place of memory from torch's allocator.
        approximate: lets the GPU round NVFP4 weights, and x, to FP8 where that is quicker.
    """
    arguments, result = _arguments(
        x, w, bias, alpha, out, out_dtype, algorithm, activations, activation_scale, approximate
    )
    try:
        if missing_bytes := _linear(*arguments, workspace):
            _linear(*arguments, torch.empty(missing_bytes, dtype=torch.uint8, device=w.device))
    except _REFUSALS:
        _explain(x=x, bias=bias, alpha=alpha, out=result, workspace=workspace)
        raise
    if out is None:
        return result
    if result is not out and result.data_ptr() != out.data_ptr():
        with torch.inference_mode(out.is_inference()), torch.no_grad():
            out.copy_(result)
    _mark_written(out)
    return out


def _ask(function: Callable[..., Any], x: Activations, w: Weight, bias: Tensor | None, **keywords: Any) -> Any:
    names = ("alpha", "out", "out_dtype", "algorithm", "activations", "activation_scale", "approximate")
    options = [keywords.pop(name, None) for name in names]
    workspace = keywords.pop("workspace", None)
    if keywords:
        raise TypeError(f"linear() got an unexpected keyword argument '{next(iter(keywords))}'")
    with torch.no_grad():
        arguments, out = _arguments(x, w, bias, *options)
    try:
        return function(*arguments, workspace)
    except _REFUSALS:
        _explain(x=x, bias=bias, out=out, workspace=workspace)
        raise


def algorithms(x: Activations, w: Weight, bias: Tensor | None = None, **keywords: Any) -> list[str]:
    """The names of the kernels that can run the same call to `linear`, the default first."""
    return [str(name) for name in _ask(native.algorithms, x, w, bias, **keywords)]


def workspace_bytes(x: Activations, w: Weight, bias: Tensor | None = None, **keywords: Any) -> int:
    """The scratch memory that the same call to `linear` needs."""
    return int(_ask(native.workspace_bytes, x, w, bias, **keywords))
