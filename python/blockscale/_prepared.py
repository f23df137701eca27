"""Weights in the layout that the kernels read fastest."""

from __future__ import annotations

from typing import Any

import torch
import tvm_ffi

from ._checks import refuse_type
from ._flatten import Composite
from ._formats import format_id
from ._native import PREPARED, native
from ._ops import Operator, is_traced
from ._quantized import QuantizedTensor, TensorScale, empty, from_results, scale_bytes


class PreparedWeight(Composite):
    """What `prepare` returns. It is a snapshot: later changes to the quantized tensor do not reach it.

    The layout is private and changes between releases, so pickling and copying go through the standard one.
    """

    __slots__ = ("_activations", "_format", "_operand", "_shape", "_storage", "_tensor_scale")
    _kind = "prepared"
    _operand: tuple[Any, ...]

    def __init__(self, q: QuantizedTensor, activations: str | None = None) -> None:
        if not isinstance(q, QuantizedTensor):
            refuse_type("prepare", "q", "a QuantizedTensor", q)
        scale = _copy(q.tensor_scale)
        if is_traced():
            self._set(_PREPARE(q=q, activations=activations)[0], q.shape, q.format, scale, activations)
            return
        storage = _pack(q, activations)
        self._set(_as_static(storage), q.shape, q.format, _as_static(scale), activations)
        # Nothing else can reach these tensors, so they are handed over once and not on every call.
        handed_scale = tvm_ffi.from_dlpack(scale) if isinstance(scale, torch.Tensor) else scale
        shape = tvm_ffi.Shape(tuple(q.shape))
        self._operand = (PREPARED, tvm_ffi.from_dlpack(storage), shape, format_id(q.format), handed_scale, activations)

    def _set(
        self, storage: torch.Tensor, shape: tuple[int, ...], format: str, scale: TensorScale, activations: str | None
    ) -> None:
        self._storage, self._shape, self._format = storage, torch.Size(shape), format
        self._tensor_scale, self._activations = scale, activations
        self._operand = (PREPARED, storage, self._shape, format_id(format), scale, activations)

    def _pieces(self) -> tuple[Any, ...]:
        return self._storage, self._shape, self._format, self._tensor_scale, self._activations

    @staticmethod
    def _assemble(*pieces: Any) -> PreparedWeight:
        w = object.__new__(PreparedWeight)
        w._set(*pieces)
        return w

    @property
    def format(self) -> str:
        return self._format

    @property
    def activations(self) -> str | None:
        """The hint that this was prepared with."""
        return self._activations

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def device(self) -> torch.device:
        return self._storage.device

    @property
    def nbytes(self) -> int:
        return self._storage.nbytes + scale_bytes(self._tensor_scale)

    def unpack(self) -> QuantizedTensor:
        """The bytes that this was prepared from, with linear scales."""
        if is_traced():
            return from_results(_UNPACK(self=self), self._format, self._tensor_scale)
        q = self._new_unpacked()
        native.unpack(*self._operand, *q._operand)
        return q

    def _new_unpacked(self) -> QuantizedTensor:
        return empty(self._shape, self._format, self.device, _copy(self._tensor_scale), "linear")

    def to(self, device: torch.device | str | int) -> PreparedWeight:
        return PreparedWeight(self.unpack().to(device), self._activations)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.unpack(), self._activations)

    def __repr__(self) -> str:
        return f"PreparedWeight({self._format}, shape={list(self._shape)}, device={self.device})"


def _copy(scale: TensorScale) -> TensorScale:
    return scale.clone() if isinstance(scale, torch.Tensor) else scale


def _as_static(value: Any) -> Any:
    """The CUDA graphs of torch.compile read a parameter where it is, and copy any other tensor on every replay."""
    return torch.nn.Parameter(value, requires_grad=False) if isinstance(value, torch.Tensor) else value


def _new_storage(q: QuantizedTensor, activations: str | None = None) -> torch.Tensor:
    size = native.prepared_bytes([int(size) for size in q.shape], format_id(q.format), activations)
    return torch.empty(size, dtype=torch.uint8, device=q.device)


def _pack(q: QuantizedTensor, activations: str | None = None) -> torch.Tensor:
    storage = _new_storage(q, activations)
    native.prepare(*q._operand, storage, activations)
    return storage


_PREPARE = Operator("prepare", _pack, _new_storage)
_UNPACK = Operator("unpack", PreparedWeight.unpack, PreparedWeight._new_unpacked)


def prepare(q: QuantizedTensor, *, activations: str | None = None) -> PreparedWeight:
    """Repacks a weight `[N, K]` or `[L, N, K]`, losslessly, for the fastest `linear`.

    `activations` names the format that x will have. It is only a hint: any call takes any prepared weight, but
    repacks one whose layout does not suit its kernel.
    """
    return PreparedWeight(q, activations)


def hint_for(activations: str | None, batch_invariant: bool) -> str | None:
    """What to prepare a weight with. A batch-invariant call multiplies an MX x on the 16-bit tensor cores."""
    return None if batch_invariant and activations in ("mxfp8", "mxfp4") else activations


def _restore(q: QuantizedTensor, activations: str | None) -> PreparedWeight:
    """Pickles name this function or `prepare`, so their places and arguments are a stored format."""
    return PreparedWeight(q, activations)


torch.serialization.add_safe_globals([prepare, _restore])
