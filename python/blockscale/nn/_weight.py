"""The one copy of a layer's weight."""

from __future__ import annotations

import torch
from torch import Tensor

from .._checks import refuse_type
from .._formats import format_id, layout_id
from .._native import native
from .._operands import overwrite
from .._ops import is_traced
from .._prepared import PreparedWeight, hint_for
from .._quantize import quantize
from .._quantized import QuantizedTensor, empty
from ._read_only import ReadOnlyTensor

Device = torch.device | str | int | None


def storage_shapes(shape: tuple[int, ...], format: str) -> list[tuple[int, ...]]:
    """Those of the codes and the linear scales. It refuses a K that does not fit the format."""
    return [tuple(sizes) for sizes in native.storage_for(shape, format_id(format), layout_id("linear"), 0)]


class FrozenWeight:
    """A prepared weight, or the place for one. Tied layers share this object, so they move and load together.

    It is not a buffer, because its layout depends on the device and tools move buffers byte for byte.

    Args:
        dtype: the float type that the model takes the weight to have.
    """

    batch_invariant = False  # for pickles that lack it

    def __init__(
        self,
        shape: tuple[int, ...],
        format: str,
        activations: str | None,
        dtype: torch.dtype,
        device: torch.device,
        batch_invariant: bool = False,
    ) -> None:
        for name in (format, activations or format):
            storage_shapes(shape, name)
        self.shape, self.format, self.activations, self.dtype = torch.Size(shape), format, activations, dtype
        self.batch_invariant = batch_invariant
        self.prepared: PreparedWeight | None = None
        self._device_when_empty = device

    @classmethod
    def from_quantized(
        cls,
        call: str,
        name: str,
        q: QuantizedTensor,
        axes: int,
        activations: str | None,
        dtype: torch.dtype,
        batch_invariant: bool,
    ) -> FrozenWeight:
        q = q.unpack() if isinstance(q, PreparedWeight) else q
        if not isinstance(q, QuantizedTensor):
            refuse_type(call, name, "a QuantizedTensor", q)
        if len(q.shape) != axes:
            raise ValueError(f"{call}: {name} must have {axes} axes, got shape {list(q.shape)}")
        weight = cls(q.shape, q.format, activations, dtype, q.device, batch_invariant)
        weight.fill(q)
        return weight

    @classmethod
    def from_float(
        cls, values: Tensor, format: str, activations: str | None, rounding: str | None, batch_invariant: bool = False
    ) -> FrozenWeight:
        """Values on the meta device give an empty one. Each expert has its own NVFP4 tensor scale."""
        weight = cls(values.shape, format, activations, values.dtype, values.device, batch_invariant)
        if not values.is_meta:
            counts = None
            if values.dim() == 3 and format == "nvfp4":
                counts = torch.full(values.shape[:1], values.shape[1], device=values.device)
            weight.fill(quantize(values, format, rounding=rounding, counts=counts))
        return weight

    @classmethod
    def random(
        cls,
        shape: tuple[int, ...],
        format: str,
        activations: str | None,
        dtype: torch.dtype | None,
        device: Device,
        batch_invariant: bool,
    ) -> FrozenWeight:
        """With the distribution of `torch.nn.Linear`."""
        bound = max(shape[-1], 1) ** -0.5
        values = torch.empty(shape, dtype=dtype, device=device).uniform_(-bound, bound)
        return cls.from_float(values, format, activations, None, batch_invariant)

    @property
    def device(self) -> torch.device:
        return self._device_when_empty if self.prepared is None else self.prepared.device

    def get(self) -> PreparedWeight:
        if self.prepared is None:
            raise RuntimeError(
                "a quantized layer that was made on the meta device has no weight until load_state_dict gives it one"
            )
        return self.prepared

    def fill(self, q: QuantizedTensor, *, in_place: bool = False) -> None:
        """`in_place` keeps the addresses that a CUDA graph has captured, unless the tensor scale changes its shape."""
        scale = q.tensor_scale
        # Always a tensor, so that a state has the same keys whatever it came from, and none can go missing unseen.
        if not isinstance(scale, Tensor):
            scale = torch.full((), 1.0 if scale is None else scale, dtype=torch.float32, device=q.device)
        old, hint = self.prepared, hint_for(self.activations, self.batch_invariant)
        if in_place and old is not None and isinstance(kept := old._tensor_scale, Tensor) and kept.shape == scale.shape:
            native.prepare(*q._operand, old._storage, hint)
            torch.autograd.graph.increment_version(old._storage)
            overwrite(kept, scale)
        else:
            q = QuantizedTensor._assemble(*q._pieces()[:3], scale, q.scale_layout, q.offsets)
            self.prepared = PreparedWeight(q, hint)

    def move(self, device: torch.device) -> None:
        if self.prepared is None or device.type == "meta":
            self.prepared, self._device_when_empty = None, device
        elif device != self.device:
            self.prepared = self.prepared.to(device)

    def state(self) -> list[Tensor]:
        """The codes, the linear scales and the tensor scale, as bytes or fp32."""
        if self.prepared is None and self.device.type == "meta":
            data, scales = empty(self.shape, self.format, self.device, None, "linear")._pieces()[:2]
            return [data, scales, torch.empty((), dtype=torch.float32, device="meta")]
        return [piece for piece in self.get().unpack()._pieces() if isinstance(piece, Tensor)]

    def as_tensor(self) -> Tensor:
        like = torch.empty(self.shape, dtype=self.dtype, device="meta")
        if self.device.type == "meta":
            return like
        return self._dequantize() if is_traced() else ReadOnlyTensor(like, self.device, self._dequantize)

    def _dequantize(self) -> Tensor:
        return self.get().unpack().dequantize(self.dtype)
