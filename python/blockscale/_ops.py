"""The calls as torch operators, for tracing and for autograd. A plain eager call does not come this way.

Every operator takes `(Tensor[] tensors, Scalar[] numbers, str keywords)`, which is the keywords of a public call taken
apart. Its kernel puts them together again and makes that call. It returns the tensors that the call allocated.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _is_torch_function_mode_enabled, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ._checks import require_tensor
from ._flatten import Composite, flatten, owners, unflatten
from ._operands import GradientWanted

_library = torch.library.Library("blockscale", "DEF")
_ARGUMENTS = "Tensor[] tensors, Scalar[] numbers, str keywords"


def is_traced() -> bool:
    """Whether something is watching torch's operators, and would miss a direct call to the library."""
    if is_dynamo_compiling():
        return True
    if _len_torch_dispatch_stack():
        return not torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python)
    return _is_torch_function_mode_enabled() and get_proxy_mode() is not None


class Derivative(NamedTuple):
    """A call is refused if it needs a gradient that is not in `gives`, or has a keyword that is not in either list."""

    compute: Callable[..., dict[str, Tensor]]
    """Takes the result's gradient, the names that need one, and the call's keywords."""
    gives: Collection[str]
    allows: Collection[str]
    forgets: Collection[str] = ()
    """The float tensors of which `compute` needs only the shape and dtype."""


class Operator:
    """Registers `run` as `torch.ops.blockscale.<name>`.

    Args:
        allocate: takes the same keywords, and returns the result unwritten. Its sizes may be symbolic.
        has_out: also registers `<name>_out`, which writes to `out`.
    """

    def __init__(
        self,
        name: str,
        run: Callable[..., Any],
        allocate: Callable[..., Any],
        derivative: Derivative | None = None,
        *,
        has_out: bool = False,
    ) -> None:
        self.name, self.run, self.allocate, self.derivative = name, run, allocate, derivative
        self.functional = _define(name, ") -> Tensor[]", self._kernel, self._fake, self._autograd)
        if has_out:
            self.writing = _define(
                f"{name}_out", ", Tensor(a!) out) -> ()", self._write, self._fake_write, self._autograd_write
            )

    def __call__(self, /, out: Tensor | None = None, **keywords: Any) -> list[Tensor]:
        """Returns `[out]`, or the new tensors of the result. A keyword that is None or `()` is left to its default."""
        tensors, numbers, text = flatten(self.name, keywords)
        if out is None:
            results: list[Tensor] = self.functional(tensors, numbers, text)
            return results
        require_tensor(self.name, "out", out)
        self.writing(tensors, numbers, text, out)
        return [out]

    def _kernel(self, tensors: list[Tensor], numbers: list[float], text: str) -> list[Tensor]:
        return _new_tensors(self.run(**unflatten(tensors, numbers, text)), tensors)

    def _write(self, tensors: list[Tensor], numbers: list[float], text: str, out: Tensor) -> None:
        self.run(**unflatten(tensors, numbers, text), out=out)

    def _fake(self, tensors: list[Tensor], numbers: list[float], text: str) -> list[Tensor]:
        self._fake_write(tensors, numbers, text)
        return _new_tensors(self.allocate(**unflatten(tensors, numbers, text)), tensors)

    def _fake_write(self, tensors: list[Tensor], numbers: list[float], text: str, out: Tensor | None = None) -> None:
        # One tensor on the meta device sends a real call here too.
        for name, tensor in zip(owners(text), tensors, strict=True):
            require_tensor(self.name, name, tensor)

    def _autograd(self, keys: DispatchKeySet, tensors: list[Tensor], numbers: list[float], text: str) -> Any:
        if wanted := _wanting_gradients(owners(text), tensors):
            self._require_derivative(wanted, unflatten(tensors, numbers, text))
            return [_Differentiated.apply(self, numbers, text, *tensors)]
        if _kernel_is_next(keys):
            return self._kernel(tensors, numbers, text)
        with torch._C._AutoDispatchBelowAutograd():
            return self.functional(tensors, numbers, text)

    def _autograd_write(
        self, keys: DispatchKeySet, tensors: list[Tensor], numbers: list[float], text: str, out: Tensor
    ) -> None:
        if wanted := _wanting_gradients((*owners(text), "out"), (*tensors, out)):
            raise GradientWanted.by(self.name, wanted[0], " with out")
        if _kernel_is_next(keys):
            return self._write(tensors, numbers, text, out)
        with torch._C._AutoDispatchBelowAutograd():
            self.writing(tensors, numbers, text, out)

    def _require_derivative(self, wanted: list[str], keywords: dict[str, Any]) -> None:
        gives, allows = (self.derivative.gives, self.derivative.allows) if self.derivative else ((), ())
        for name in wanted:
            if name not in gives:
                raise GradientWanted.by(self.name, name)
        for name in keywords:
            if name not in gives and name not in allows:
                raise GradientWanted.by(self.name, wanted[0], f" with {name}")


def _define(name: str, ending: str, *kernels: Callable[..., Any]) -> Any:
    real, fake, autograd = kernels
    _library.define(f"{name}({_ARGUMENTS}{ending}", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    _library.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(f"blockscale::{name}", fake, lib=_library)
    return getattr(torch.ops.blockscale, name).default


def _kernel_is_next(keys: DispatchKeySet) -> bool:
    """Whether nothing lies between autograd and the real kernel, so that a second trip through torch can be saved."""
    return _leads_to_kernel(keys.raw_repr())


@cache
def _leads_to_kernel(bits: int) -> bool:
    below = DispatchKeySet.from_raw_repr(bits) & torch._C._after_autograd_keyset
    return below.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA)


def _wanting_gradients(names: Sequence[str], tensors: Sequence[Tensor]) -> list[str]:
    if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)):
        return []
    return [name for name, tensor in zip(names, tensors, strict=True) if tensor.requires_grad]


def _new_tensors(result: Tensor | Composite, inputs: list[Tensor]) -> list[Tensor]:
    """An operator may not return its inputs, so the caller puts those back. Codes and scales are always new."""
    if isinstance(result, Tensor):
        return [result]
    data, scales, *rest = [piece for piece in result._pieces() if isinstance(piece, Tensor)]
    rest = [new for new in rest if all(new.untyped_storage() is not old.untyped_storage() for old in inputs)]
    return [data, scales, *rest]


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator, numbers: list[float], text: str, *tensors: Tensor) -> Any:
        assert operator.derivative is not None
        ctx.call, forgets = (operator, numbers, text), operator.derivative.forgets
        ctx.save_for_backward(
            *(
                tensor.new_empty(()).expand(tensor.shape) if name in forgets and tensor.is_floating_point() else tensor
                for name, tensor in zip(owners(text), tensors, strict=True)
            )
        )
        with torch._C._AutoDispatchBelowAutograd():
            return operator.functional(tensors, numbers, text)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operator, numbers, text = ctx.call
        if torch.is_grad_enabled():
            raise RuntimeError(f"{operator.name}: create_graph must be False, because no second derivative is computed")
        names = owners(text)
        wanted = [name for name, is_needed in zip(names, ctx.needs_input_grad[3:], strict=True) if is_needed]
        gradients = operator.derivative.compute(grad, wanted, **unflatten(ctx.saved_tensors, numbers, text))
        return (None, None, None, *(gradients[name] if name in wanted else None for name in names))
