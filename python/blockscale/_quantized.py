"""Tensors in the standard block-scaled layouts."""

from __future__ import annotations

from numbers import Real
from typing import Any

import torch

from ._checks import refuse_type, require_float_dtype, require_tensor, with_one_batch_scale, with_one_batch_stride
from ._formats import DTYPES
from ._native import QUANTIZED, native

TensorScale = float | torch.Tensor | None


def scale_bytes(scale: TensorScale) -> int:
    return scale.nbytes if isinstance(scale, torch.Tensor) else 0


def _as_stored(name: str, tensor: torch.Tensor, dtype: torch.dtype, format: str) -> torch.Tensor:
    """The view of `tensor` that the library takes: bytes, unless it holds fp32 scales."""
    require_tensor("QuantizedTensor", name, tensor)
    if tensor.dtype not in (dtype, torch.uint8):
        refuse_type("QuantizedTensor", name, f"{dtype} or torch.uint8 for {format}", tensor.dtype)
    try:
        return tensor.detach().resolve_neg().view(torch.float32 if dtype == torch.float32 else torch.uint8)
    except RuntimeError as error:
        raise ValueError(
            f"QuantizedTensor: uint8 {name} must be the bytes of float32 values for {format}, "
            f"got shape {list(tensor.shape)} with strides {list(tensor.stride())}"
        ) from error


def _as_scale(scale: TensorScale, device: torch.device) -> TensorScale:
    if scale is None or isinstance(scale, Real):
        return scale if scale is None else float(scale)
    if not isinstance(scale, torch.Tensor):
        refuse_type("QuantizedTensor", "tensor_scale", "a number or a tensor", scale)
    require_tensor("QuantizedTensor", "tensor_scale", scale)
    if scale.is_cpu and scale.dim() == 0 and device.type != "cpu":
        return float(scale)
    return scale.detach().resolve_neg()


class QuantizedTensor:
    """Codes and block scales. It wraps its arguments without copying them; docs/formats.md gives the layouts.

    The value of an element is its code, times its block's scale, times `tensor_scale`.
    """

    __slots__ = ("_data", "_format", "_parts", "_scale_layout", "_scales", "_shape", "_tensor_scale")

    def __init__(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        format: str,
        *,
        tensor_scale: TensorScale = None,
        scale_layout: str = "linear",
    ) -> None:
        format_id, layout_id = native.parse_format(format), native.parse_scale_layout(scale_layout)
        stored_data = _as_stored("data", data, DTYPES[format].data, format)
        stored_scales = _as_stored("scales", scales, DTYPES[format].scales, format)
        # Detached, so that these stay the bytes that are used when the caller points a parameter elsewhere.
        self._data, self._scales = data.detach(), scales.detach()
        self._format, self._scale_layout = format, scale_layout
        self._tensor_scale = _as_scale(tensor_scale, data.device)
        self._parts = (QUANTIZED, stored_data, stored_scales, format_id, self._tensor_scale, layout_id)
        self._shape = torch.Size(native.shape_of(*self._operand))

    @property
    def _operand(self) -> tuple[Any, ...]:
        """The arguments that stand for this tensor in a call to the library."""
        kind, data, scales, format_id, scale, layout_id = self._parts
        if data.dim() <= 3:
            return self._parts
        scale = with_one_batch_scale(scale, data.shape)
        return (kind, with_one_batch_stride(data), with_one_batch_stride(scales), format_id, scale, layout_id)

    @property
    def data(self) -> torch.Tensor:
        return self._data

    @property
    def scales(self) -> torch.Tensor:
        return self._scales

    @property
    def tensor_scale(self) -> TensorScale:
        return self._tensor_scale

    @property
    def format(self) -> str:
        return self._format

    @property
    def scale_layout(self) -> str:
        return self._scale_layout

    @property
    def shape(self) -> torch.Size:
        """The logical shape: its last axis counts elements, not bytes."""
        return self._shape

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        return self._data.nbytes + self._scales.nbytes + scale_bytes(self._tensor_scale)

    def to(self, device: torch.device | str | int, *, copy: bool = False) -> QuantizedTensor:
        """This tensor on `device`. It shares memory with this one if that is already there, unless `copy` is set."""
        device = torch.device(device)

        def move(tensor: torch.Tensor) -> torch.Tensor:
            as_bytes = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
            return as_bytes.to(device, copy=copy).view(tensor.dtype)

        scale = self._tensor_scale
        scale = move(scale) if isinstance(scale, torch.Tensor) else scale
        return _wrap(move(self._data), move(self._scales), self._format, scale, self._scale_layout)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        require_float_dtype("dequantize", "dtype", dtype)
        out = torch.empty(self._shape, dtype=dtype, device=self.device)
        native.dequantize(*self._operand, out)
        return out

    def with_scale_layout(self, scale_layout: str) -> QuantizedTensor:
        """This tensor with its scales in `scale_layout`. It shares `data`, and `scales` too if they are already so."""
        layout_id = native.parse_scale_layout(scale_layout)
        if scale_layout == self._scale_layout:
            return self
        sizes = native.storage_for(self._shape, native.parse_format(self._format), layout_id)
        scales = self._parts[2].new_empty(tuple(sizes[1]))
        native.with_scale_layout(*self._operand, layout_id, scales)
        return _wrap(self._data, scales.view(self._scales.dtype), self._format, self._tensor_scale, scale_layout)

    def __reduce__(self) -> tuple[Any, ...]:
        # Bytes pickle in every version of torch, and the narrow dtypes do not.
        parts = (self._parts[1], self._parts[2], self._format, self._tensor_scale, self._scale_layout)
        return _restore, (*parts, self._data.dtype != torch.uint8, self._scales.dtype != torch.uint8)

    def __repr__(self) -> str:
        return f"QuantizedTensor({self._format}, shape={list(self._shape)}, device={self.device})"


def _wrap(
    data: torch.Tensor, scales: torch.Tensor, format: str, tensor_scale: TensorScale, scale_layout: str
) -> QuantizedTensor:
    return QuantizedTensor(data, scales, format, tensor_scale=tensor_scale, scale_layout=scale_layout)


def _restore(
    data: torch.Tensor,
    scales: torch.Tensor,
    format: str,
    tensor_scale: TensorScale,
    scale_layout: str,
    data_is_typed: bool,
    scales_are_typed: bool,
) -> QuantizedTensor:
    """Pickles name this function, so its place and its arguments are a stored format."""
    data = data.view(DTYPES[format].data) if data_is_typed else data
    scales = scales.view(DTYPES[format].scales) if scales_are_typed else scales
    return _wrap(data, scales, format, tensor_scale, scale_layout)


torch.serialization.add_safe_globals([_restore])


def empty(
    shape: torch.Size, format: str, device: torch.device, tensor_scale: TensorScale, scale_layout: str
) -> QuantizedTensor:
    """FP4 codes are uint8, because torch can do little with its FP4 dtype."""
    sizes = native.storage_for(shape, native.parse_format(format), native.parse_scale_layout(scale_layout))
    dtypes = DTYPES[format]
    data_dtype = torch.uint8 if dtypes.data == torch.float4_e2m1fn_x2 else dtypes.data
    data = torch.empty(tuple(sizes[0]), dtype=data_dtype, device=device)
    scales = torch.empty(tuple(sizes[1]), dtype=dtypes.scales, device=device)
    return _wrap(data, scales, format, tensor_scale, scale_layout)


def _as_floats(x: torch.Tensor, gate: str | None) -> tuple[Any, ...]:
    """The arguments that stand for a quantizer's input in a call to the library. The first has the result's shape."""
    if gate is None:
        return x, None
    if x.dim() == 0 or x.shape[-1] % 2 != 0:
        raise ValueError(f"quantize: x must have an even last axis, the gate and then up, got shape {list(x.shape)}")
    half = x.shape[-1] // 2
    return x[..., :half], x[..., half:], gate


def quantize(
    x: torch.Tensor,
    format: str,
    *,
    rounding: str | None = None,
    tensor_scale: TensorScale = None,
    scale_layout: str = "linear",
    gate: str | None = None,
) -> QuantizedTensor:
    """Quantizes `x` in blocks along its last axis. The bytes are the same on the CPU and the GPU.

    `tensor_scale` multiplies when the result is read. For NVFP4 it is derived from `x` if none is given.
    With `gate="silu"`, `x` is `[..., 2K]` and what is quantized is `silu(x[..., :K]) * x[..., K:]` in the dtype of `x`.
    """
    require_tensor("quantize", "x", x)
    require_float_dtype("quantize", "x", x.dtype)
    floats = _as_floats(with_one_batch_stride(x.detach().resolve_neg()), gate)
    derives = format == "nvfp4" and tensor_scale is None
    if derives:
        tensor_scale = torch.empty((), dtype=torch.float32, device=x.device)
    q = empty(floats[0].shape, format, x.device, tensor_scale, scale_layout)
    if derives:
        native.derive_tensor_scale(*floats, tensor_scale)
    native.quantize(*floats, *q._operand, "default" if rounding is None else rounding)
    return q
