"""Weights in the layout that the kernels read fastest."""

from __future__ import annotations

from typing import Any

import torch
import tvm_ffi

from ._checks import refuse_type
from ._native import PREPARED, native
from ._quantized import QuantizedTensor, TensorScale, empty, scale_bytes


class PreparedWeight:
    """What `prepare` returns. It is a snapshot: later changes to the quantized tensor do not reach it.

    The layout is private and changes between releases, so pickling and copying go through the standard one.
    """

    __slots__ = ("_activations", "_format", "_operand", "_shape", "_storage", "_tensor_scale")

    def __init__(self, q: QuantizedTensor, activations: str | None = None) -> None:
        if not isinstance(q, QuantizedTensor):
            refuse_type("prepare", "q", "a QuantizedTensor", q)
        self._format, self._shape, self._activations = q.format, q.shape, activations
        self._tensor_scale = _copy(q.tensor_scale)
        shape, format_id = tvm_ffi.Shape(tuple(q.shape)), native.parse_format(q.format)
        size = native.prepared_bytes(shape, format_id, activations)
        self._storage = torch.empty(size, dtype=torch.uint8, device=q.device)
        native.prepare(*q._operand, self._storage, activations)
        # Nothing else can reach these tensors, so they are handed over once and not on every call.
        scale = self._tensor_scale
        handed_scale = tvm_ffi.from_dlpack(scale) if isinstance(scale, torch.Tensor) else scale
        self._operand = (PREPARED, tvm_ffi.from_dlpack(self._storage), shape, format_id, handed_scale, activations)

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
        q = empty(self._shape, self._format, self.device, _copy(self._tensor_scale), "linear")
        native.unpack(*self._operand, *q._operand)
        return q

    def to(self, device: torch.device | str | int) -> PreparedWeight:
        return PreparedWeight(self.unpack().to(device), self._activations)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.unpack(), self._activations)

    def __repr__(self) -> str:
        return f"PreparedWeight({self._format}, shape={list(self._shape)}, device={self.device})"


def _copy(scale: TensorScale) -> TensorScale:
    return scale.clone() if isinstance(scale, torch.Tensor) else scale


def prepare(q: QuantizedTensor, *, activations: str | None = None) -> PreparedWeight:
    """Repacks a weight `[N, K]` or `[L, N, K]`, losslessly, for the fastest `linear`.

    `activations` names the format that x will have. It is only a hint: any call takes any prepared weight, but
    repacks one whose layout does not suit its kernel.
    """
    return PreparedWeight(q, activations)


def _restore(q: QuantizedTensor, activations: str | None) -> PreparedWeight:
    """Pickles name this function or `prepare`, so their places and arguments are a stored format."""
    return PreparedWeight(q, activations)


torch.serialization.add_safe_globals([prepare, _restore])
