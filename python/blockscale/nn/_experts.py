"""A layer of experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from .._checks import refuse_type
from .._moe import moe
from .._prepared import PreparedWeight
from .._quantize import quantize
from .._quantized import QuantizedTensor
from ._float_experts import read_experts
from ._module import QuantizedModule, autocast, float_dtype
from ._weight import Device, FrozenWeight


class Experts(QuantizedModule):
    """`blockscale.moe` with frozen, quantized weights. This constructor gives it random ones, or none on "meta".

    Every constructor also takes `gate`, `gate_limit`, `gate_up_activation_scale`, `down_activation_scale`,
    `approximate` and `batch_invariant`, as `moe` does.
    """

    _PROJECTIONS: ClassVar = {name: (f"{name}_bias", f"{name}_activation_scale") for name in ("gate_up", "down")}
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    gate_up_activation_scale: Tensor | None
    down_activation_scale: Tensor | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        format: str,
        activations: str | None = None,
        batch_invariant: bool = False,
        **options: Any,
    ) -> None:
        shapes = (num_experts, 2 * intermediate_size, hidden_size), (num_experts, hidden_size, intermediate_size)
        gate_up, down = (
            FrozenWeight.random(shape, format, activations, dtype, device, batch_invariant) for shape in shapes
        )
        gate_up_bias, down_bias = (
            torch.nn.Parameter(torch.zeros(shape[:2], dtype=dtype, device=device)) if bias else None for shape in shapes
        )
        self._hold(gate_up, down, gate_up_bias, down_bias, **options)

    def _hold(
        self,
        gate_up: FrozenWeight,
        down: FrozenWeight,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        gate: str = "silu",
        gate_limit: float | None = None,
        gate_up_activation_scale: float | Tensor | None = None,
        down_activation_scale: float | Tensor | None = None,
        approximate: bool = False,
    ) -> Experts:
        experts, hidden, intermediate = down.shape
        if gate_up.shape != (experts, 2 * intermediate, hidden):
            raise ValueError(
                f"Experts: gate_up and down must be [E, 2I, H] and [E, H, I], "
                f"got {list(gate_up.shape)} and {list(down.shape)}"
            )
        # The library refuses a gate now that it would refuse in the first call.
        quantize(torch.empty(0, 64, dtype=torch.float32, device="cpu"), "mxfp8", gate=gate, gate_limit=gate_limit)
        self._start({"gate_up": gate_up, "down": down}, approximate)
        self._complete("gate_up", gate_up_bias, gate_up_activation_scale)
        self._complete("down", down_bias, down_activation_scale)
        self.num_experts, self.hidden_size, self.intermediate_size = experts, hidden, intermediate
        self.gate, self.gate_limit = gate, gate_limit
        return self

    @classmethod
    def from_quantized(
        cls,
        gate_up: QuantizedTensor,
        down: QuantizedTensor,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        activations: str | None = None,
        batch_invariant: bool = False,
        **options: Any,
    ) -> Experts:
        """The layer keeps prepared copies of `gate_up`, which has the gate rows first, and of `down`."""
        first, second = (
            FrozenWeight.from_quantized(
                "Experts", name, q, 3, activations, float_dtype(None, down_bias), batch_invariant
            )
            for name, q in (("gate_up", gate_up), ("down", down))
        )
        return cls.__new__(cls)._hold(first, second, gate_up_bias, down_bias, **options)

    @classmethod
    def from_float(
        cls,
        module: torch.nn.Module,
        format: str,
        *,
        rounding: str | None = None,
        activations: str | None = None,
        batch_invariant: bool = False,
        **options: Any,
    ) -> Experts:
        """Quantizes one of transformers' modules of stacked experts. The gate is the module's own."""
        floats = read_experts(module)
        if floats is None:
            refuse_type("Experts.from_float", "module", "stacked experts with one of the gates of moe", module)
        gate_up, down, gate_up_bias, down_bias = floats.tensors(module)
        first, second = (
            FrozenWeight.from_float(values, format, activations, rounding, batch_invariant)
            for values in (gate_up, down)
        )
        options.update(gate=floats.gate, gate_limit=floats.gate_limit)
        return cls.__new__(cls)._hold(first, second, gate_up_bias, down_bias, **options).train(module.training)

    @property
    def gate_up(self) -> PreparedWeight:
        return self._weights["gate_up"].get()

    @property
    def down(self) -> PreparedWeight:
        return self._weights["down"].get()

    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """x is `[..., H]`, and the others are `[..., top_k]`."""
        x = autocast(x) if _is_any_autocast_enabled() else x
        return self._run(x, expert_ids, expert_weights, (self.gate_up_bias, self.down_bias), None)

    def _run(
        self, x: Tensor, ids: Tensor, weights: Tensor, biases: Sequence[Tensor | None], out_dtype: torch.dtype | None
    ) -> Tensor:
        if x.dim() > 2:
            rows = [tensor.flatten(0, -2) for tensor in (x, ids, weights)]
            return self._run(rows[0], rows[1], rows[2], biases, out_dtype).view(x.shape)
        return moe(
            x,
            self._weights["gate_up"].get(),
            self._weights["down"].get(),
            ids,
            weights,
            gate=self.gate,
            gate_limit=self.gate_limit,
            activations=self.activations,
            gate_up_bias=biases[0],
            down_bias=biases[1],
            gate_up_activation_scale=self.gate_up_activation_scale,
            down_activation_scale=self.down_activation_scale,
            approximate=self.approximate,
            out_dtype=out_dtype,
            batch_invariant=self.batch_invariant,
        )

    def extra_repr(self) -> str:
        formats = "/".join(dict.fromkeys(weight.format for weight in self._weights.values()))
        activations = f", activations={self.activations}" if self.activations else ""
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, gate={self.gate}, format={formats}{activations}"
        )
