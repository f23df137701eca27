"""How the calls that multiply hand their tensors to the library, and take their results back."""

from numbers import Real

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._checks import refuse_type, require_float_dtype, require_tensor, with_one_batch_stride

REFUSALS = (RuntimeError, BufferError, ValueError)

_mark_written = torch._C._increment_version


class GradientWanted(ValueError):
    """A call that has an operator catches this and goes there, which keeps a call that needs no gradient short."""

    @staticmethod
    def by(call: str, name: str, circumstance: str = "") -> "GradientWanted":
        return GradientWanted(
            f"{call}: {name} must not require a gradient, because none is computed{circumstance}; "
            "call under torch.no_grad() or detach it"
        )


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def is_unusual(tensor: Tensor) -> bool:
    """Whether the library must not be handed `tensor` as it is."""
    if forward_ad._current_level >= 0 and _has_tangent(tensor):
        return True
    return tensor.requires_grad or tensor.is_neg() or tensor.ndim > 3


def readable(call: str, name: str, tensor: Tensor) -> Tensor:
    """`tensor` in a form that the library can take."""
    require_tensor(call, name, tensor)
    if _has_tangent(tensor):
        raise ValueError(f"{call}: {name} must not have a forward-mode tangent, because none is computed; detach it")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise GradientWanted.by(call, name)
    return with_one_batch_stride(tensor.resolve_neg())


def handed(call: str, name: str, tensor: Tensor) -> Tensor:
    """The same, and quick for an ordinary tensor."""
    return tensor if isinstance(tensor, Tensor) and not is_unusual(tensor) else readable(call, name, tensor)


def multiplier(call: str, name: str, value: float | Tensor) -> float | Tensor:
    if not isinstance(value, (Tensor, Real)):
        refuse_type(call, name, "a number or a tensor", value)
    return readable(call, name, value) if isinstance(value, Tensor) else float(value)


def writable(call: str, out: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    """Like `handed`. If the result is a copy, `written` copies it back."""
    result = out
    if not isinstance(out, Tensor) or is_unusual(out):
        result = readable(call, "out", out)
        extent = 1
        for stride, size in sorted(zip(out.stride(), out.shape, strict=True)) if out.numel() else ():
            if size > 1 and stride < extent:
                raise ValueError(f"{call}: out must not overlap itself, got strides {list(out.stride())}")
            extent += (size - 1) * stride
    if out_dtype is not None and out_dtype != out.dtype:
        refuse_type(call, "out", f"{out_dtype}, as out_dtype says", out.dtype)
    return result


def overwrite(target: Tensor, source: Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(source)


def written(out: Tensor, result: Tensor) -> Tensor:
    if result is not out and result.data_ptr() != out.data_ptr():
        overwrite(out, result)
    _mark_written((out,))
    return out


def new_output(
    call: str, shape: tuple[int, ...], like: object, dtype: torch.dtype | None, device: torch.device
) -> Tensor:
    """By default it has the dtype of `like`, or bf16 if that is quantized."""
    if torch._C._get_tracing_state():
        raise RuntimeError(f"{call}: torch.jit.trace cannot record this call, and would leave it out")
    if dtype is not None:
        require_float_dtype(call, "out_dtype", dtype)
    else:
        dtype = like.dtype if isinstance(like, Tensor) else torch.bfloat16
    return torch.empty(size=shape, dtype=dtype, device=device)  # torch parses the keyword faster


def new_workspace(size: int, device: torch.device) -> Tensor:
    return torch.empty(size=(size,), dtype=torch.uint8, device=device)


def explain(call: str, **tensors: object) -> None:
    """Some tensors cannot even be handed over. Looking for those only after a failure keeps every other call short."""
    for name, value in tensors.items():
        if isinstance(value, Tensor):
            require_tensor(call, name, value)
