"""A layer of the model between the time that its float weights are taken out and the time that it is replaced."""

from typing import Any

import torch
from torch import Tensor

from .._prepared import PreparedWeight
from ..checkpoints import gate_first
from ..nn import Experts, Linear
from ..nn._float_experts import has_stacked_experts, read_experts
from ..nn._linear import is_conv1d
from ..nn._weight import FrozenWeight
from ._config import AS_DECLARED, BlockscaleConfig
from ._stored import StoredWeight

_ROOM = "_blockscale_room"


class PendingLayer:
    """transformers goes on loading the module's biases, and choosing its device."""

    def __init__(self, name: str, module: Any, config: BlockscaleConfig) -> None:
        self.name, self.module, self.config = name, module, config
        self.experts = read_experts(module) if has_stacked_experts(module) else None
        self.weight_names = ("gate_up_proj", "down_proj") if self.experts else ("weight",)
        self.is_transposed = module.is_transposed if self.experts else is_conv1d(module)
        self.dtype = getattr(module, self.weight_names[0]).dtype
        self.weights: dict[str, StoredWeight | PreparedWeight] = {}

    def _take_out(self, name: str) -> None:
        """What initializes the model may still look for the weight, so a plain meta tensor stays in its place."""
        setattr(self.module, name, self.module._parameters.pop(name).detach())

    def expect(self, name: str, stored: StoredWeight) -> None:
        """A buffer of the weight's size stands in for it, which the device map counts and places."""
        parameter = getattr(self.module, name)
        shape = (parameter.mT if self.is_transposed else parameter).shape
        if shape != stored.shape:
            raise ValueError(
                f"from_pretrained: {self.name}.{name} must have shape {list(shape)}, got {list(stored.shape)} "
                f"from {stored.layers[0].name}"
            )
        is_fused = name == "gate_up_proj" and len(stored.layers) != 2 * shape[0]
        if self.experts and is_fused and stored.layers[0].interleaved != self.experts.is_interleaved:
            raise ValueError(
                f"from_pretrained: the gate and up rows of {stored.layers[0].name} must "
                f"{'' if self.experts.is_interleaved else 'not '}alternate in this model, got the other order"
            )
        self._take_out(name)
        if stored.biases:
            if self.module._parameters.get(f"{name}_bias") is None:
                raise ValueError(f"from_pretrained: the model must have a place for {stored.biases[0]}, got none")
            self._take_out(f"{name}_bias")
        room = torch.empty(stored.nbytes, dtype=torch.uint8, device="meta")
        self.module.register_buffer(f"{_ROOM}_{name}", room, persistent=False)
        self.weights[name] = stored

    def quantize(self, name: str, values: Tensor) -> None:
        if values.shape != (shape := getattr(self.module, name).shape):
            raise ValueError(
                f"from_pretrained: {self.name}.{name} must have shape {list(shape)}, got {list(values.shape)}"
            )
        values = values.mT if self.is_transposed else values
        if self.experts and self.experts.is_interleaved and name == "gate_up_proj":
            values = gate_first(values)
        assert self.config.format is not None
        self.weights[name] = FrozenWeight.from_float(values, self.config.format, None, self.config.rounding).get()
        self._take_out(name)

    def _activations(self) -> str | None:
        if self.config.activations != AS_DECLARED:
            return self.config.activations
        stored = [weight for weight in self.weights.values() if isinstance(weight, StoredWeight)]
        declared = {weight.layers[0].activations for weight in stored} or {None}
        if len(declared) > 1:
            raise ValueError(
                f"from_pretrained: {self.name} must declare one format for its activations, got {declared}"
            )
        return declared.pop()

    def _finished(self, name: str, activations: str | None) -> tuple[Any, Tensor | None]:
        weight = self.weights.pop(name)
        if not isinstance(weight, StoredWeight):
            return weight, None
        device = self.module._buffers.pop(f"{_ROOM}_{name}").device
        return weight.read().to(device), weight.input_scale() if activations == "nvfp4" else None

    def _bias(self, name: str) -> Tensor | None:
        """Of stacked experts, with the gate rows first."""
        weight, bias = self.weights[name], self.module._parameters.get(f"{name}_bias")
        if isinstance(weight, StoredWeight) and weight.biases:
            return torch.nn.Parameter(weight.bias().to(self.module._buffers[f"{_ROOM}_{name}"].device, self.dtype))
        if bias is not None and name == "gate_up_proj" and self.experts and self.experts.is_interleaved:
            return torch.nn.Parameter(gate_first(bias.detach()), bias.requires_grad)
        return bias  # type: ignore[no-any-return]

    def build(self) -> Linear | Experts:
        if absent := [name for name in self.weight_names if name not in self.weights]:
            raise ValueError(
                f"from_pretrained: {self.name}.{absent[0]} must be quantized like the rest of its module, and it is "
                "missing or in floats; give BlockscaleConfig a format for it"
            )
        activations = self._activations()
        options: dict[str, Any] = {
            "activations": activations,
            "approximate": self.config.approximate,
            "batch_invariant": self.config.batch_invariant,
        }
        biases = [self._bias(name) for name in self.weight_names] if self.experts else [self.module.bias]
        weights, scales = zip(*(self._finished(name, activations) for name in self.weight_names), strict=True)
        if not self.experts:
            return Linear.from_quantized(weights[0], biases[0], activation_scale=scales[0], dtype=self.dtype, **options)
        options.update(gate=self.experts.gate, gate_limit=self.experts.gate_limit)
        options.update(gate_up_activation_scale=scales[0], down_activation_scale=scales[1])
        return Experts.from_quantized(weights[0], weights[1], *biases, **options)
