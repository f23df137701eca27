"""Turns one layer's stored tensors into a QuantizedTensor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from .._formats import BLOCKS, ceil_div
from .._quantized import QuantizedTensor

E8M0 = (torch.uint8, torch.float8_e8m0fnu)
E8M0_ONE = 127


def scale_grid(format: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the linear scales."""
    block = BLOCKS[format]
    return (*shape[:-2], ceil_div(shape[-2], block.rows), ceil_div(shape[-1], block.columns))


def _beside(weight: str, part: str) -> str:
    return weight.removesuffix("weight") + part if weight.endswith("weight") else f"{weight}_{part}"


def input_scale_name(weight: str) -> str:
    return _beside(weight, "input_scale")


def bias_name(weight: str) -> str:
    return _beside(weight, "bias")


def gate_first(tensor: Tensor) -> Tensor:
    """`[E, 2I, ...]` whose rows alternate between gate and up, with all the gate rows first, as `moe` takes them."""
    return torch.unflatten(tensor, 1, (-1, 2)).transpose(1, 2).flatten(1, 2)


def _refuse_value(call: str, name: str, needed: str, values: Tensor, is_bad: Tensor) -> NoReturn:
    index = is_bad.nonzero()[0].tolist()
    place = f" at {index}" if values.numel() > 1 else ""
    raise ValueError(f"{call}: {name} must be {needed}, got {values[tuple(index)].item():g}{place}")


def multiplier(call: str, name: str, stored: Tensor) -> Tensor:
    """A tensor scale as one fp32 value that multiplies. compressed-tensors calls the ones that divide global."""
    if stored.numel() != 1 or not stored.is_floating_point() or stored.dtype == torch.float4_e2m1fn_x2:
        raise ValueError(f"{call}: {name} must be one float, got {stored.dtype} {list(stored.shape)}")
    stored = stored.float().reshape(())
    scale = stored.reciprocal() if name.endswith("global_scale") else stored
    if not torch.finfo(torch.float32).tiny <= float(scale) < torch.inf:
        raise ValueError(f"{call}: {name} must be positive, finite and not subnormal, got {float(stored):g}")
    return scale


def check_scales(call: str, name: str, q: QuantizedTensor) -> None:
    """Refuses linear scales that are NaN, infinite or negative, or were never filled in."""
    codes = q.data.view(torch.uint8)
    magnitude = 0x77 if q.format.endswith("fp4") else 0x7F
    if q.scales.dtype == torch.float32:
        if (is_bad := ~(q.scales.isfinite() & (q.scales >= 0))).any():
            _refuse_value(call, name, "finite and not negative", q.scales, is_bad)
        if (is_zero := q.scales == 0).any():
            rows, columns, _ = BLOCKS[q.format]
            has_codes = torch.nn.functional.pad(codes & magnitude, (0, -q.shape[-1] % columns, 0, -q.shape[-2] % rows))
            has_codes = has_codes.reshape(*is_zero.shape[:-1], rows, -1, columns).amax((-3, -1)) > 0
            if (is_bad := is_zero & has_codes).any():
                _refuse_value(call, name, "positive where the weight is not zero", q.scales, is_bad)
    elif codes.numel():
        scales = q.scales.view(torch.uint8)
        dtype, nan = (torch.float8_e4m3fn, 0x7F) if q.format == "nvfp4" else (torch.float8_e8m0fnu, 0xFF)
        largest = scales.amax((-2, -1))
        if largest.max() >= nan:
            _refuse_value(call, name, "finite and not negative", scales.view(dtype).float(), scales >= nan)
        # A tiny block's scale may round to zero while its codes do not. That of a whole matrix may not.
        if (largest == 0).any() and (codes[largest == 0] & magnitude).any():
            raise ValueError(f"{call}: {name} must not be all zero bytes for a matrix that is not zero")


@dataclass(frozen=True)
class Layer:
    """A quantized weight that has not been read yet. Its methods look its tensors up, by their stored names."""

    name: str
    format: str
    shape: tuple[int, ...]
    activations: str | None
    """The format that the checkpoint asks for x to be quantized to."""
    parts: Mapping[str, str]
    """The stored name of its "data" and "scales", and of any "tensor_scale", "input_scale", "zero_point" or "mark"."""
    needs_input_scale: bool = False
    high_nibble_first: bool = False
    swizzled: bool = False
    transposed: bool = False
    interleaved: bool = False
    """Whether gate and up rows alternate in the file. `weight` undoes that, and `gate_first` does so for the bias."""

    def weight(self, tensors: Mapping[str, Tensor]) -> QuantizedTensor:
        """With linear scales, the even element in the low nibble, and a tensor scale that multiplies."""
        data, scales = tensors[self.parts["data"]], tensors[self.parts["scales"]]
        if name := self.parts.get("zero_point"):
            zero_point = tensors[name]
            if zero_point.dtype == torch.float4_e2m1fn_x2 or zero_point.is_complex():
                raise ValueError(f"load: {name} must be whole numbers or floats, got {zero_point.dtype}")
            zero_point = zero_point.float()
            if zero_point.any():
                _refuse_value("load", name, "zero", zero_point, zero_point != 0)
        name = self.parts.get("tensor_scale")
        tensor_scale = multiplier("load", name, tensors[name]) if name else None

        if self.transposed:
            data, scales = data.mT.contiguous(), scales.mT.contiguous() if scales.dim() > 1 else scales
        if self.format.endswith("fp4"):
            data = data.view(torch.uint8).flatten(len(self.shape) - 1)
            data = (data << 4) | (data >> 4) if self.high_nibble_first else data
        grid = scale_grid(self.format, self.shape)
        if self.format == "mxfp8_e5m2":  # The one format with these codes, so their single scale is its tensor scale.
            tensor_scale = multiplier("load", self.parts["scales"], scales)
            scales = data.new_full((), E8M0_ONE, dtype=torch.uint8).expand(grid)
        elif self.format.startswith("fp8"):
            scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
            stored = grid if scales.numel() == math.prod(grid) else (-1, *(1 for _ in grid[1:]))
            scales = scales.reshape(stored).expand(grid)
        elif self.format == "nvfp4" and scales.shape[-1] < grid[-1]:  # A block of 32 is two of 16.
            scales = scales.view(torch.uint8).repeat_interleave(2, -1)[..., : grid[-1]]
        if self.interleaved:
            data, scales = gate_first(data), gate_first(scales.view(torch.uint8))

        layout = "swizzled" if self.swizzled else "linear"
        q = QuantizedTensor(data, scales, self.format, tensor_scale=tensor_scale, scale_layout=layout)
        q = q.with_scale_layout("linear")
        check_scales("load", self.parts["scales"], q)
        return q

    def input_scale(self, tensors: Mapping[str, Tensor]) -> Tensor | None:
        """The calibrated tensor scale of x, which multiplies, as `activation_scale` takes it."""
        if name := self.parts.get("input_scale"):
            return multiplier("load", name, tensors[name])
        if self.needs_input_scale:
            name = input_scale_name(self.name)
            name = name.removesuffix("scale") + "global_scale" if self.parts["data"].endswith("_packed") else name
            raise ValueError(f"load: {name} is missing, and NVFP4 activations need it")
        return None
