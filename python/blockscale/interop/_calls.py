"""The adapters' way into the library. It wraps no operand, which would take longer than a small kernel.

Each call takes codes and fills buffers that its caller made. Its first argument, such as `"gemm x=A w=B.mT"`, is the
entry point and its words for the library's arguments, so that errors speak of what the user passed.
"""

import re
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._checks import refuse_type, require_tensor
from .._formats import FORMATS, format_id, layout_id
from .._native import PLACED, QUANTIZED, native
from .._operands import handed, new_workspace, writable, written
from .._ops import is_traced

FORMAT = {name: format_id(name) for name in FORMATS}
LINEAR, SWIZZLED, PACKED, SPACED, SPACED_K = map(
    layout_id, ("linear", "swizzled", "swizzled_packed", "swizzled_spaced", "swizzled_spaced_k")
)
TILE_ROWS, TILE_COLUMNS = 128, 4
E2M1, E4M3, E8M0, BYTE = torch.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8

_LIBRARY = torch.library.Library("blockscale", "FRAGMENT")
_linear, _grouped_linear, _quantize = native.linear, native.grouped_linear, native.quantize


def refuse(names: str, name: str, needed: str, got: object) -> NoReturn:
    raise ValueError(f"{names.split()[0]}: {name} must {needed}, got {got}")


def shape_of(names: str, name: str, tensor: Tensor, least: int = 0, most: int = 8) -> torch.Size:
    """That of a tensor which must have from `least` to `most` axes."""
    if not isinstance(tensor, Tensor):
        refuse_type(names.split()[0], name, "a tensor", tensor)
    shape = tensor.shape
    if not least <= len(shape) <= most:
        refuse(names, name, f"have {least if least == most else f'{least} to {most}'} axes", f"shape {list(shape)}")
    return shape


def require_codes(names: str, name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    """The library takes any one-byte dtype for codes and scales, so this check is the only one."""
    found = getattr(tensor, "dtype", tensor)
    if found is not dtype and found is not BYTE:
        refuse_type(names.split()[0], name, f"a tensor of {dtype} or {BYTE}", found)


def is_recorded() -> bool:
    """Whether torch is making a graph, which a direct call to the library would be left out of."""
    return is_traced() or torch._C._is_tracing()


def _renamed(error: Exception, names: str) -> Exception:
    call, *pairs = names.split()
    words = dict(pair.split("=") for pair in pairs)
    message = re.sub(r"\w+(\.\w+)?", lambda word: words.get(word[0], word[0]), str(error).split(": ", 1)[-1])
    return type(error)(f"{call}: {message}")


def _as_bytes(value: Any) -> Any:
    return value.view(BYTE) if isinstance(value, Tensor) and value.element_size() == 1 else value


def _operator(*writes: str, codes: Container[int] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Makes a function a torch operator, but goes through the dispatcher only when a graph needs it.

    A graph gets the arguments at the positions `codes` as bytes, which autograd ignores and every compiler knows.
    """

    def register(function: Callable[..., None]) -> Callable[..., None]:
        name = f"interop_{function.__name__}"

        def call(*arguments: Any, is_dispatched: bool = False) -> None:
            if not is_dispatched and is_recorded():
                operator(*[_as_bytes(value) if index in codes else value for index, value in enumerate(arguments)])
                return
            try:
                function(*arguments)
            except (TypeError, ValueError) as error:
                raise _renamed(error, arguments[0]) from None
            except (RuntimeError, BufferError):
                for tensor in filter(torch.is_tensor, arguments):
                    require_tensor(arguments[0].split()[0], "each tensor", tensor)
                raise

        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=writes))
        _LIBRARY.impl(name, partial(call, is_dispatched=True), "CompositeExplicitAutograd")
        torch.library.register_fake(f"blockscale::{name}", lambda *arguments: None, lib=_LIBRARY)
        operator = getattr(torch.ops.blockscale, name).default
        return call

    return register


@_operator("out", codes=(2, 3, 4, 5))
def multiply(
    names: str,
    kinds: Sequence[int],
    x: Tensor,
    x_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    out: Tensor,
    alpha: Tensor | None,
    offsets: Tensor | None,
    epilogue: Sequence[int],
    aux: Sequence[Tensor],
    placement: Sequence[Tensor],
) -> None:
    """`linear`, `grouped_linear` or `grouped_wgrad`. `kinds` are the kind, format and scale layout of x, then of w.

    A placed x has a `placement`: the row where each group's scales start, and its rows. `offsets` then has no end.
    """
    x_kind, x_format, x_layout, w_kind, w_format, w_layout = kinds
    result = writable("linear", out, None)
    if w_layout == SPACED_K:
        operands = (
            x_kind, x, x_scales, x_format, None, x_layout, offsets,
            w_kind, w, w_scales, w_format, None, w_layout, offsets, offsets, result,
        )  # fmt: skip
        native.grouped_wgrad(*operands, new_workspace(native.grouped_wgrad_workspace_bytes(*operands), x.device))
    else:
        arguments = (
            x_kind, x, x_scales, x_format, None, x_layout, offsets, *placement,
            w_kind, w, w_scales, w_format, None, w_layout, None,
            result, None, None, None if alpha is None else handed("linear", "alpha", alpha), None, None, False, False,
        )  # fmt: skip
        rest: tuple[object, ...] = () if offsets is None else (offsets, None, 0)
        if epilogue:
            rest = (offsets, None, 0, None, None, None, epilogue, *aux)
        function = _linear if offsets is None else _grouped_linear
        if missing_bytes := function(*arguments, None, *rest):
            function(*arguments, new_workspace(missing_bytes, x.device), *rest)
    written(out, result)


@_operator("data", "scales")
def quantize(
    names: str,
    x: Tensor,
    up: Tensor | None,
    data: Tensor,
    scales: Tensor,
    format: int,
    layout: int,
    rounding: str,
    tensor_scale: Tensor | None,
    offsets: Tensor | None,
    counts: Tensor | None,
    rows: Tensor | None,
    scale_offsets: Tensor | None,
) -> None:
    """With `up` it quantizes `silu(x) * up`."""
    floats = (x.resolve_neg(), None if up is None else up.resolve_neg(), "silu", None, rows, counts)
    kind, placement = (QUANTIZED, ()) if scale_offsets is None else (PLACED, (scale_offsets, None))
    _quantize(*floats, kind, data, scales, format, tensor_scale, layout, offsets, *placement, rounding, False)


@_operator("out")
def swizzle(names: str, scales: Tensor, out: Tensor) -> None:
    """For `[L, rows, columns]` of any one-byte scales."""
    batch, rows, columns = scales.shape
    codes = scales.as_strided((batch, rows, 32 * columns), (0, 0, 0))  # Only their shape is used.
    native.with_scale_layout(QUANTIZED, codes, scales, FORMAT["mxfp8"], None, LINEAR, None, SWIZZLED, out, None)
