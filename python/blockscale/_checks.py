"""Checks of what only Python can see. The library checks shapes, strides and devices."""

from typing import NoReturn, TypeVar

import torch

from ._formats import FLOAT_DTYPES

Scale = TypeVar("Scale")


def refuse_type(call: str, name: str, needed: str, got: object) -> NoReturn:
    described = got if isinstance(got, torch.dtype) else type(got).__name__
    raise TypeError(f"{call}: {name} must be {needed}, got {described}")


def require_tensor(call: str, name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        refuse_type(call, name, "a tensor", value)
    if not (value.is_cuda or value.is_cpu) or value.layout != torch.strided or value.is_nested:
        raise ValueError(
            f"{call}: {name} must be a dense tensor on the CPU or a CUDA device, got {value.layout} on {value.device}"
        )
    if value.is_complex():
        refuse_type(call, name, "real", value.dtype)


def require_float_dtype(call: str, name: str, dtype: object) -> None:
    if dtype not in FLOAT_DTYPES:
        refuse_type(call, name, "bfloat16, float16 or float32", dtype)


def with_one_batch_stride(tensor: torch.Tensor) -> torch.Tensor:
    """The library takes any strides for three axes. More must flatten into them, so this may copy."""
    return tensor if tensor.dim() <= 3 else tensor.flatten(0, -3).view(tensor.shape)


def with_one_batch_scale(scale: Scale, shape: torch.Size) -> Scale | torch.Tensor:
    """The same for what broadcasts against `shape`, such as a tensor scale. The library refuses what does not."""
    if isinstance(scale, torch.Tensor) and len(shape) > 3 and 2 < scale.dim() <= len(shape):
        leading = (1,) * (len(shape) - scale.dim()) + tuple(scale.shape[:-2])
        if all(size in (1, wanted) for size, wanted in zip(leading, shape, strict=False)):
            return with_one_batch_stride(scale.expand(*shape[:-2], -1, -1))
    return scale


def for_each_expert(scale: Scale) -> Scale | torch.Tensor:
    """Where there are groups, `[E]` stands for `[E, 1, 1]`."""
    return scale[:, None, None] if isinstance(scale, torch.Tensor) and scale.dim() == 1 else scale
