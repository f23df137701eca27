"""A linear layer."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from .._checks import refuse_type
from .._linear import linear
from .._prepared import PreparedWeight
from .._quantized import QuantizedTensor
from ._module import QuantizedModule, autocast, float_dtype
from ._weight import Device, FrozenWeight


def is_conv1d(module: torch.nn.Module) -> bool:
    """GPT-2's linear layer in transformers, whose weight is `[K, N]`."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def float_weight(module: Any) -> Tensor:
    weight: Tensor = module.weight.detach()
    return weight.T if is_conv1d(module) else weight


class Linear(QuantizedModule, torch.nn.Linear):
    """`torch.nn.Linear` with a frozen, quantized weight. This constructor gives it a random one, or none on "meta".

    `activations`, `activation_scale`, `approximate` and `batch_invariant` are those of `blockscale.linear`.
    """

    _PROJECTIONS: ClassVar = {"weight": ("bias", "activation_scale")}
    activation_scale: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        format: str,
        activations: str | None = None,
        activation_scale: float | Tensor | None = None,
        approximate: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        weight = FrozenWeight.random((out_features, in_features), format, activations, dtype, device, batch_invariant)
        zeros = torch.nn.Parameter(torch.zeros(out_features, dtype=dtype, device=device)) if bias else None
        self._hold(weight, zeros, activation_scale, approximate)

    def _hold(
        self, weight: FrozenWeight, bias: Tensor | None, activation_scale: float | Tensor | None, approximate: bool
    ) -> Linear:
        self._start({"weight": weight}, approximate)
        self._complete("weight", bias, activation_scale)
        self.out_features, self.in_features = weight.shape
        return self

    @classmethod
    def from_quantized(
        cls,
        weight: QuantizedTensor,
        bias: Tensor | None = None,
        *,
        activations: str | None = None,
        activation_scale: float | Tensor | None = None,
        approximate: bool = False,
        batch_invariant: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Linear:
        """The layer keeps a prepared copy of `weight`, on the same device.

        Args:
            dtype: what `layer.weight.dtype` says; by default that of the bias, or torch's default.
        """
        held = FrozenWeight.from_quantized(
            "Linear", "weight", weight, 2, activations, float_dtype(dtype, bias), batch_invariant
        )
        return cls.__new__(cls)._hold(held, bias, activation_scale, approximate)

    @classmethod
    def from_float(
        cls,
        module: torch.nn.Module,
        format: str,
        *,
        rounding: str | None = None,
        activations: str | None = None,
        activation_scale: float | Tensor | None = None,
        approximate: bool = False,
        batch_invariant: bool = False,
    ) -> Linear:
        """Quantizes the weight of a `torch.nn.Linear` or of transformers' `Conv1D`, and shares its bias."""
        if isinstance(module, Linear) or not (isinstance(module, torch.nn.Linear) or is_conv1d(module)):
            refuse_type("Linear.from_float", "module", "a torch.nn.Linear or a Conv1D with a float weight", module)
        held = FrozenWeight.from_float(float_weight(module), format, activations, rounding, batch_invariant)
        bias: Any = module.bias
        return cls.__new__(cls)._hold(held, bias, activation_scale, approximate).train(module.training)

    @property
    def format(self) -> str:
        return self._weights["weight"].format

    @property
    def prepared(self) -> PreparedWeight:
        """The weight that the layer multiplies by. `unpack()` gives its codes and scales."""
        return self._weights["weight"].get()

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For code that reads it: a read-only float tensor that is dequantized whenever its values are used."""
        return self._weights["weight"].as_tensor()

    def forward(self, input: Tensor) -> Tensor:
        x = autocast(input) if _is_any_autocast_enabled() else input
        return self._run(x, self.bias, self.activation_scale, None)

    def _run(self, x: Tensor, bias: Tensor | None, scale: Tensor | None, out_dtype: torch.dtype | None) -> Tensor:
        y: Tensor = linear(
            x,
            self._weights["weight"].get(),
            bias,
            activations=self.activations,
            activation_scale=scale,
            approximate=self.approximate,
            out_dtype=out_dtype,
            batch_invariant=self.batch_invariant,
        )
        return y

    def extra_repr(self) -> str:
        activations = f", activations={self.activations}" if self.activations else ""
        return f"{super().extra_repr()}, format={self.format}{activations}"
