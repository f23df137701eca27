"""Tensors in the standard block-scaled layouts."""

from __future__ import annotations

from functools import lru_cache
from numbers import Real
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ._checks import (
    for_each_expert,
    refuse_type,
    require_float_dtype,
    require_tensor,
    with_one_batch_scale,
    with_one_batch_stride,
)
from ._flatten import Composite
from ._formats import BLOCKS, DTYPES, format_id, layout_id, symbolic_storage
from ._native import QUANTIZED, native
from ._ops import Operator, is_traced

TensorScale = float | torch.Tensor | None

# FP4 codes are uint8, because torch can do little with its FP4 dtype.
_SHOWN_DTYPES = {
    format: (torch.uint8 if data == torch.float4_e2m1fn_x2 else data, scales)
    for format, (data, scales) in DTYPES.items()
}


def scale_bytes(scale: TensorScale) -> int:
    return scale.nbytes if isinstance(scale, torch.Tensor) else 0


def count_groups(offsets: torch.Tensor | None) -> int:
    """For sizing buffers. The library refuses offsets that describe no group."""
    return max(offsets.numel() - 1, 1) if isinstance(offsets, torch.Tensor) else 0


def _stored_dtype(dtype: torch.dtype) -> torch.dtype:
    """The library takes bytes, except for fp32 scales."""
    return dtype if dtype == torch.float32 else torch.uint8


def _as_stored(name: str, tensor: torch.Tensor, dtype: torch.dtype, format: str) -> torch.Tensor:
    require_tensor("QuantizedTensor", name, tensor)
    if tensor.dtype not in (dtype, torch.uint8):
        refuse_type("QuantizedTensor", name, f"{dtype} or torch.uint8 for {format}", tensor.dtype)
    try:
        return tensor.detach().resolve_neg().view(_stored_dtype(dtype))
    except RuntimeError as error:
        raise ValueError(
            f"QuantizedTensor: uint8 {name} must be the bytes of float32 values for {format}, "
            f"got shape {list(tensor.shape)} with strides {list(tensor.stride())}"
        ) from error


def as_scale(call: str, scale: TensorScale, device: torch.device, offsets: torch.Tensor | None) -> TensorScale:
    """Checks a tensor scale, and the offsets that come with it."""
    if offsets is not None:
        require_tensor(call, "offsets", offsets)
    if scale is None:
        return None
    if not isinstance(scale, torch.Tensor):
        if not isinstance(scale, (float, Real, torch.SymFloat)):
            refuse_type(call, "tensor_scale", "a number or a tensor", scale)
        return scale if isinstance(scale, (float, torch.SymFloat)) else float(scale)
    require_tensor(call, "tensor_scale", scale)
    if scale.is_cpu and scale.dim() == 0 and device.type != "cpu":
        return scale.detach().to(device, torch.float32) if is_traced() else float(scale)
    scale = scale.detach().resolve_neg()
    return scale if offsets is None else for_each_expert(scale)


def _logical_shape(data: torch.Tensor, format: str) -> torch.Size:
    shape = data.shape
    if BLOCKS[format].codes_per_byte == 1 or len(shape) == 0:
        return shape
    return torch.Size([*shape[:-1], 2 * shape[-1]])


def _viewed(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


class QuantizedTensor(Composite):
    """Codes and block scales. It wraps its arguments without copying them; docs/formats.md gives the layouts.

    The value of an element is its code, times its block's scale, times `tensor_scale`. With `offsets` the tensor is
    divided into groups, as docs/experts.md describes.
    """

    # Only bytes are kept, because Inductor cannot handle every narrow dtype. `_dtypes` are the ones to show.
    __slots__ = ("_cuts_gradient", "_dtypes", "_format", "_parts", "_scale_layout", "_shape")
    _kind = "quantized"

    def __init__(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        format: str,
        *,
        tensor_scale: TensorScale = None,
        scale_layout: str = "linear",
        offsets: torch.Tensor | None = None,
    ) -> None:
        format_id(format)
        # Detached, so that these stay the bytes that are used when the caller points a parameter elsewhere.
        self._set(
            _as_stored("data", data, DTYPES[format].data, format),
            _as_stored("scales", scales, DTYPES[format].scales, format),
            format,
            as_scale("QuantizedTensor", tensor_scale, data.device, offsets),
            scale_layout,
            offsets,
        )
        self._dtypes = (data.dtype, scales.dtype)
        if not is_traced():  # Otherwise the call that uses it checks it.
            native.shape_of(*self._operand)

    def _set(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        format: str,
        tensor_scale: TensorScale,
        scale_layout: str,
        offsets: torch.Tensor | None,
    ) -> None:
        offsets = None if offsets is None else offsets.detach()
        self._parts = (QUANTIZED, data, scales, format_id(format), tensor_scale, layout_id(scale_layout), offsets)
        self._format, self._scale_layout, self._shape = format, scale_layout, _logical_shape(data, format)
        self._dtypes, self._cuts_gradient = _SHOWN_DTYPES[format], False

    def _pieces(self) -> tuple[Any, ...]:
        parts = self._parts
        return parts[1], parts[2], self._format, parts[4], self._scale_layout, parts[6]

    @staticmethod
    def _assemble(*pieces: Any) -> QuantizedTensor:
        q = object.__new__(QuantizedTensor)
        q._set(*pieces)
        return q

    def _like(self, *pieces: Any) -> QuantizedTensor:
        q = QuantizedTensor._assemble(*pieces)
        q._dtypes, q._cuts_gradient = self._dtypes, self._cuts_gradient
        return q

    @property
    def _operand(self) -> tuple[Any, ...]:
        """The arguments that stand for this tensor in a call to the library."""
        if self._parts[1].ndim <= 3:
            return self._parts
        kind, data, scales, format, scale, *rest = self._parts
        scale = with_one_batch_scale(scale, data.shape)
        return (kind, with_one_batch_stride(data), with_one_batch_stride(scales), format, scale, *rest)

    @property
    def data(self) -> torch.Tensor:
        return _viewed(self._parts[1], self._dtypes[0])

    @property
    def scales(self) -> torch.Tensor:
        return _viewed(self._parts[2], self._dtypes[1])

    @property
    def tensor_scale(self) -> TensorScale:
        return self._parts[4]

    @property
    def format(self) -> str:
        return self._format

    @property
    def scale_layout(self) -> str:
        return self._scale_layout

    @property
    def offsets(self) -> torch.Tensor | None:
        return self._parts[6]

    @property
    def shape(self) -> torch.Size:
        """The logical shape: its last axis counts elements, not bytes."""
        return _logical_shape(self._parts[1], self._format) if is_dynamo_compiling() else self._shape

    @property
    def device(self) -> torch.device:
        return self._parts[1].device

    @property
    def nbytes(self) -> int:
        return self._parts[1].nbytes + self._parts[2].nbytes + scale_bytes(self._parts[4])

    def to(self, device: torch.device | str | int, *, copy: bool = False) -> QuantizedTensor:
        """This tensor on `device`. It shares memory with this one if that is already there, unless `copy` is set."""
        device = torch.device(device)
        return self._like(
            *[piece.to(device, copy=copy) if isinstance(piece, torch.Tensor) else piece for piece in self._pieces()]
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        require_float_dtype("dequantize", "dtype", dtype)
        if is_traced():
            return _DEQUANTIZE(self=self, dtype=dtype)[0]
        out = self._new_floats(dtype)
        native.dequantize(*self._operand, out)
        return out

    def _new_floats(self, dtype: torch.dtype) -> torch.Tensor:
        return (torch.empty if self.offsets is None else torch.zeros)(size=self._shape, dtype=dtype, device=self.device)

    def with_scale_layout(self, scale_layout: str, *, offsets: torch.Tensor | None = None) -> QuantizedTensor:
        """This tensor with its scales in `scale_layout`. It shares `data`, and `scales` too if they are already so.

        `offsets` divide a tensor that has none into groups.
        """
        layout = layout_id(scale_layout)
        if scale_layout == self._scale_layout and offsets is None:
            return self
        offsets = self.offsets if offsets is None else offsets
        scale = as_scale("with_scale_layout", self.tensor_scale, self.device, offsets)
        if is_traced():
            scales = _WITH_SCALE_LAYOUT(q=self, scale_layout=scale_layout, offsets=offsets)[0]
        else:
            scales = _new_scales(self, scale_layout, offsets)
            native.with_scale_layout(*self._operand, layout, scales, offsets)
        # Only their layout says that groups run along K.
        if self._scale_layout == "swizzled_spaced_k" and scale_layout == "linear":
            offsets = None
        return self._like(self._parts[1], scales, self._format, scale, scale_layout, offsets)

    def __reduce__(self) -> tuple[Any, ...]:
        # Bytes pickle in every version of torch, and the narrow dtypes do not.
        *pieces, offsets = self._pieces()
        groups = () if offsets is None else (offsets,)
        return _restore, (*pieces, self._dtypes[0] != torch.uint8, self._dtypes[1] != torch.uint8, *groups)

    def __repr__(self) -> str:
        return f"QuantizedTensor({self._format}, shape={list(self._shape)}, device={self.device})"


def _restore(
    data: torch.Tensor,
    scales: torch.Tensor,
    format: str,
    tensor_scale: TensorScale,
    scale_layout: str,
    data_is_typed: bool,
    scales_are_typed: bool,
    offsets: torch.Tensor | None = None,
) -> QuantizedTensor:
    """Pickles name this function, so its place and its arguments are a stored format."""
    data = data.view(DTYPES[format].data) if data_is_typed else data
    scales = scales.view(DTYPES[format].scales) if scales_are_typed else scales
    return QuantizedTensor(data, scales, format, tensor_scale=tensor_scale, scale_layout=scale_layout, offsets=offsets)


torch.serialization.add_safe_globals([_restore])


@lru_cache(maxsize=4096)
def _checked_storage(shape: tuple[int, ...], format: int, layout: int, groups: int) -> tuple[tuple[int, ...], ...]:
    """Reading the library's answer takes as long as a small kernel."""
    return tuple(tuple(sizes) for sizes in native.storage_for(shape, format, layout, groups))


def _storage_for(shape: tuple[int, ...], format: str, scale_layout: str, offsets: torch.Tensor | None) -> Any:
    """The shapes of the codes and the scales."""
    ids, groups = (format_id(format), layout_id(scale_layout)), 0 if offsets is None else count_groups(offsets)
    if is_traced():
        return symbolic_storage(shape, format, scale_layout, groups)
    return _checked_storage(tuple(shape), *ids, groups)


def _new_scales(q: QuantizedTensor, scale_layout: str, offsets: torch.Tensor | None = None) -> torch.Tensor:
    return q._parts[2].new_empty(_storage_for(q.shape, q.format, scale_layout, offsets)[1])


def _convert_scales(q: QuantizedTensor, scale_layout: str, offsets: torch.Tensor | None = None) -> torch.Tensor:
    return q.with_scale_layout(scale_layout, offsets=offsets)._parts[2]


def empty(
    shape: tuple[int, ...],
    format: str,
    device: torch.device,
    tensor_scale: TensorScale,
    scale_layout: str,
    offsets: torch.Tensor | None = None,
) -> QuantizedTensor:
    """The call that fills it checks it."""
    sizes = _storage_for(shape, format, scale_layout, offsets)
    data = torch.empty(size=sizes[0], dtype=torch.uint8, device=device)
    scales = torch.empty(size=sizes[1], dtype=_stored_dtype(DTYPES[format].scales), device=device)
    tensor_scale = as_scale("quantize", tensor_scale, device, offsets)
    return QuantizedTensor._assemble(data, scales, format, tensor_scale, scale_layout, offsets)


def from_results(
    results: list[torch.Tensor],
    format: str,
    tensor_scale: TensorScale = None,
    scale_layout: str = "linear",
    offsets: torch.Tensor | None = None,
) -> QuantizedTensor:
    """The tensor whose codes and scales an operator returned, with its tensor scale if the operator made one."""
    scale = results[2] if len(results) > 2 else tensor_scale
    return QuantizedTensor._assemble(results[0], results[1], format, scale, scale_layout, offsets)


_DEQUANTIZE = Operator("dequantize", QuantizedTensor.dequantize, QuantizedTensor._new_floats)
_WITH_SCALE_LAYOUT = Operator("with_scale_layout", _convert_scales, _new_scales)
