"""Multiplication. At one row a kernel takes 4 microseconds, so the path from `linear` to the library stays short."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, overload

import torch
from torch import Tensor

from ._checks import for_each_expert, refuse_type, with_one_batch_scale
from ._ending import Ending
from ._epilogue import Epilogue
from ._linear_gradients import LINEAR_DERIVATIVE
from ._native import FLOAT, native
from ._operands import (
    REFUSALS,
    GradientWanted,
    explain,
    handed,
    is_unusual,
    multiplier,
    new_output,
    new_workspace,
    readable,
    writable,
    written,
)
from ._ops import Operator, is_traced
from ._prepared import PreparedWeight
from ._quantized import QuantizedTensor, as_scale, from_results

Activations = Tensor | QuantizedTensor
Weight = QuantizedTensor | PreparedWeight

_linear = native.linear
_grouped_linear = native.grouped_linear
_NOTHING = (None,) * 4
_NO_AUX = ()


def _refuse_cut_gradient(call: str, x: Activations) -> None:
    if isinstance(x, QuantizedTensor) and x._cuts_gradient and torch.is_grad_enabled():
        raise ValueError(
            f"{call}: x must not be quantized from a tensor that requires a gradient, because none would reach it; "
            "pass that tensor with activations=, or detach it"
        )


def _new_result(
    call: str,
    x: Activations,
    w: Weight,
    out_dtype: torch.dtype | None,
    ending: Ending | None,
    offsets: Tensor | None,
) -> Any:
    w_shape = w._shape
    rows = (w_shape[0], *x.shape[-2:-1]) if len(w_shape) == 3 and call == "linear" else x.shape[:-1]
    if ending is None:
        return new_output(call, (*rows, *w_shape[-2:-1]), x, out_dtype, w.device)
    return ending.new_result(call, (*rows, *w_shape[-2:-1]), x, out_dtype, w.device, offsets)


def _arguments(
    call: str,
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
    batch_invariant: bool | None,
    groups: tuple[Any, ...],
    ending: Ending | None,
) -> tuple[tuple[Any, ...], tuple[Any, ...], Any]:
    """Returns all that the library takes before the workspace, all that it takes after that, and the result."""
    if isinstance(x, Tensor):
        x_operand: tuple[Any, ...] = (FLOAT, readable(call, "x", x) if is_unusual(x) else x)
    elif isinstance(x, QuantizedTensor):
        if x._cuts_gradient:
            _refuse_cut_gradient(call, x)
        x_operand = x._operand
    else:
        refuse_type(call, "x", "a tensor or a QuantizedTensor", x)
    if not isinstance(w, (PreparedWeight, QuantizedTensor)):
        refuse_type(call, "w", "a QuantizedTensor or a prepared weight", w)
    if bias is not None:
        bias = handed(call, "bias", bias)
    if alpha is not None and type(alpha) is not float:
        alpha = multiplier(call, "alpha", alpha)
    if activation_scale is not None:
        activation_scale = multiplier(call, "activation_scale", activation_scale)
        if isinstance(x, Tensor):
            activation_scale = with_one_batch_scale(activation_scale, x.shape)
    if call != "linear":
        alpha, activation_scale = for_each_expert(alpha), for_each_expert(activation_scale)

    if ending is not None:
        ending.check(call, out, out_dtype)
    if out is None:
        target = result = _new_result(call, x, w, out_dtype, ending, groups[0] if groups else None)
    else:
        target = result = writable(call, out, out_dtype)
    if ending is not None:
        groups = (*(groups or (None, None, 0)), *ending.arguments(call, result))
        target = result._parts[1] if ending.out_format else result
    before = (
        *x_operand, *w._operand, target, algorithm, bias, alpha, activations, activation_scale, bool(approximate),
        bool(batch_invariant),
    )  # fmt: skip
    return before, groups, result


def _grouping(
    x: Activations, offsets: Tensor | None, counts: Tensor | None, expected_rows: int | None
) -> tuple[Any, ...]:
    """What `grouped_linear` takes after the workspace. It is empty if there are no groups."""
    if offsets is None and isinstance(x, QuantizedTensor):
        offsets = x.offsets
    for name, bounds in (("offsets", offsets), ("counts", counts)):
        if bounds is not None and not isinstance(bounds, Tensor):
            refuse_type("grouped_linear", name, "a tensor", bounds)
    if expected_rows is not None and not isinstance(expected_rows, Integral):
        refuse_type("grouped_linear", "expected_rows", "an integer", expected_rows)
    return () if offsets is None and counts is None else (offsets, counts, int(expected_rows or 0))


@overload
def linear(x: Activations, w: Weight, bias: Tensor | None = None, *, out_format: None = None, **_: Any) -> Tensor: ...
@overload
def linear(x: Activations, w: Weight, bias: Tensor | None = None, *, out_format: str, **_: Any) -> QuantizedTensor: ...
def linear(  # type: ignore[misc]
    x: Activations,
    w: Weight,
    bias: Tensor | None = None,
    *,
    activations: str | None = None,
    activation_scale: float | Tensor | None = None,
    alpha: float | Tensor | None = None,
    epilogue: Epilogue | None = None,
    aux: Sequence[Tensor] = _NO_AUX,
    gate: str | None = None,
    gate_limit: float | None = None,
    out_format: str | None = None,
    out_scale: float | Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    algorithm: str | None = None,
    workspace: Tensor | None = None,
    approximate: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """Returns `epilogue(gate(alpha * x @ w.mT + bias), *aux)`: a tensor, or with `out_format` a `QuantizedTensor`.

    Args:
        x: `[..., K]`, in bf16, fp16 or fp32, or quantized.
        w: `[N, K]`, or `[L, N, K]` for a batch, with x then `[L, M, K]` or `[M, K]`.
        bias: `[N]`, or `[L, N]` for a batch.
        activations: a format to quantize a float x to first, as `quantize` would.
        activation_scale: the tensor scale for that. For NVFP4 the default is each row's own.
        alpha: a number, or one fp32 value on the device.
        epilogue: an element-wise function, which runs in fp32 inside the kernel.
        aux: its other arguments: float tensors that broadcast against the result.
        gate: as in `quantize`. The first half of the rows of w gates the second, so the result is half as wide.
        out_format: quantizes the result, with the tensor scale `out_scale`, which NVFP4 needs.
        out: where to write the result. Its dtype is then the result's.
        out_dtype: bf16, fp16 or fp32; by default that of x, or bf16 if x is quantized.
        algorithm: one of `algorithms(...)`, in place of the planner's choice.
        workspace: `workspace_bytes(...)` of scratch memory, in place of memory from torch's allocator.
        approximate: lets the GPU round NVFP4 weights, and x, to FP8 where that is quicker.
        batch_invariant: gives a row the same bits whatever other rows x has.
    """
    ending = None
    if (epilogue, gate, gate_limit, out_format) != _NOTHING or aux is not _NO_AUX or out_scale is not None:
        ending = Ending(epilogue, aux, gate, gate_limit, out_format, out_scale)
    if not is_traced():
        try:
            arguments, rest, result = _arguments(
                "linear", x, w, bias, alpha, out, out_dtype, algorithm, activations, activation_scale, approximate,
                batch_invariant, (), ending,
            )  # fmt: skip
            try:
                if missing_bytes := _linear(*arguments, workspace, *rest):
                    _linear(*arguments, new_workspace(missing_bytes, w.device), *rest)
            except REFUSALS:
                explain("linear", x=x, bias=bias, alpha=alpha, out=result, workspace=workspace)
                raise
            return result if out is None else written(out, result)
        except GradientWanted:
            pass
    return _record(
        _LINEAR,
        ending,
        x=x,
        w=w,
        bias=bias,
        activations=activations,
        activation_scale=activation_scale,
        alpha=alpha,
        out=out,
        out_dtype=out_dtype,
        algorithm=algorithm,
        approximate=approximate,
        batch_invariant=batch_invariant,
    )


@overload
def grouped_linear(
    x: Activations, w: Weight, bias: Tensor | None = None, *, out_format: None = None, **_: Any
) -> Tensor: ...
@overload
def grouped_linear(
    x: Activations, w: Weight, bias: Tensor | None = None, *, out_format: str, **_: Any
) -> QuantizedTensor: ...
def grouped_linear(  # type: ignore[misc]
    x: Activations,
    w: Weight,
    bias: Tensor | None = None,
    *,
    offsets: Tensor | None = None,
    counts: Tensor | None = None,
    expected_rows: int | None = None,
    activations: str | None = None,
    activation_scale: float | Tensor | None = None,
    alpha: float | Tensor | None = None,
    epilogue: Epilogue | None = None,
    aux: Sequence[Tensor] = _NO_AUX,
    gate: str | None = None,
    gate_limit: float | None = None,
    out_format: str | None = None,
    out_scale: float | Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    algorithm: str | None = None,
    workspace: Tensor | None = None,
    approximate: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """`linear` for each group of the rows of x, with its own matrix of w, which is `[E, N, K]`.

    Rows that are in no group are neither read nor written. `alpha` and `activation_scale` may be `[E]`.

    Args:
        offsets: `[E + 1]`, where each expert's rows start in an x of `[T, K]`. By default those of a quantized x.
        counts: `[E]`, how many rows each expert has in an x of `[E, M, K]`.
        expected_rows: about how many rows an expert has. It is only a hint; with counts the default is M / 2.
    """
    ending = None
    if (epilogue, gate, gate_limit, out_format) != _NOTHING or aux is not _NO_AUX or out_scale is not None:
        ending = Ending(epilogue, aux, gate, gate_limit, out_format, out_scale)
    if not is_traced():
        call, groups = "grouped_linear", _grouping(x, offsets, counts, expected_rows)
        if not groups:
            raise ValueError(f"{call}: offsets or counts must be given, got neither")
        try:
            arguments, rest, result = _arguments(
                call, x, w, bias, alpha, out, out_dtype, algorithm, activations, activation_scale, approximate,
                batch_invariant, groups, ending,
            )  # fmt: skip
            try:
                if missing_bytes := _grouped_linear(*arguments, workspace, *rest):
                    _grouped_linear(*arguments, new_workspace(missing_bytes, w.device), *rest)
            except REFUSALS:
                explain(call, x=x, bias=bias, offsets=offsets, counts=counts, out=result, workspace=workspace)
                raise
            return result if out is None else written(out, result)
        except GradientWanted:
            pass
    return _record(
        _GROUPED_LINEAR,
        ending,
        x=x,
        w=w,
        bias=bias,
        offsets=offsets,
        counts=counts,
        expected_rows=expected_rows,
        activations=activations,
        activation_scale=activation_scale,
        alpha=alpha,
        out=out,
        out_dtype=out_dtype,
        algorithm=algorithm,
        approximate=approximate,
        batch_invariant=batch_invariant,
    )


def _take_ending(keywords: dict[str, Any]) -> Ending | None:
    given = {name: keywords.pop(name) for name in Ending._fields if name in keywords}
    return Ending(**given) if given else None


def _allocate(call: str, x: Activations, w: Weight, **keywords: Any) -> Any:
    return _new_result(call, x, w, keywords.get("out_dtype"), _take_ending(keywords), None)


_LINEAR = Operator("linear", linear, partial(_allocate, "linear"), LINEAR_DERIVATIVE, has_out=True)
_GROUPED_LINEAR = Operator(
    "grouped_linear", grouped_linear, partial(_allocate, "grouped_linear"), LINEAR_DERIVATIVE, has_out=True
)


def _record(operator: Operator, ending: Ending | None, **keywords: Any) -> Any:
    """Makes the call through its operator, which takes its workspace from torch's allocator."""
    call, x = operator.name, keywords["x"]
    _refuse_cut_gradient(call, x)
    if ending is None:
        return operator(**keywords)[0]
    ending.check(call, keywords["out"], keywords["out_dtype"])
    if isinstance(ending.out_scale, Tensor):
        ending = ending._replace(out_scale=as_scale(call, ending.scale(call), keywords["w"].device, None))
    results = operator(**keywords, **ending.keywords())
    if ending.out_format is None:
        return results[0]
    offsets = keywords.get("offsets")
    if offsets is None and isinstance(x, QuantizedTensor):
        offsets = x.offsets
    return from_results(results, ending.out_format, ending.scale(call), "linear", offsets)


def _ask(function: Callable[..., Any], x: Activations, w: Weight, bias: Tensor | None, **keywords: Any) -> Any:
    names = ("alpha", "out", "out_dtype", "algorithm", "activations", "activation_scale")
    options = {name: keywords.pop(name, None) for name in (*names, "approximate", "batch_invariant")}
    groups = _grouping(x, *(keywords.pop(name, None) for name in ("offsets", "counts", "expected_rows")))
    call, workspace = "grouped_linear" if groups else "linear", keywords.pop("workspace", None)
    ending = _take_ending(keywords)
    if keywords:
        raise TypeError(f"{call}() got an unexpected keyword argument '{next(iter(keywords))}'")
    with torch.no_grad():
        arguments, rest, out = _arguments(call, x, w, bias, groups=groups, ending=ending, **options)
    try:
        return function(*arguments, workspace, *rest)
    except REFUSALS:
        explain(call, x=x, bias=bias, out=out, workspace=workspace)
        raise


def workspace_bytes(x: Activations, w: Weight, bias: Tensor | None = None, **keywords: Any) -> int:
    """The scratch memory that the same call to `linear` or `grouped_linear` needs."""
    return int(_ask(native.workspace_bytes, x, w, bias, **keywords))
