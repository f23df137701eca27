"""What the layers share: moving, saving and loading weights that are neither parameters nor buffers."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._checks import refuse_type
from .._operands import overwrite
from .._quantized import QuantizedTensor
from ._weight import FrozenWeight


def autocast(x: Tensor) -> Tensor:
    """Follows `torch.autocast`, as torch's own layers do."""
    if isinstance(x, Tensor) and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def float_dtype(dtype: torch.dtype | None, bias: Tensor | None) -> torch.dtype:
    return dtype or (bias.dtype if isinstance(bias, Tensor) else torch.get_default_dtype())


class QuantizedModule(torch.nn.Module):
    _PROJECTIONS: ClassVar[dict[str, tuple[str, str]]]
    """For each weight's name, those of its bias and its activation scale."""

    activations: str | None
    approximate: bool
    batch_invariant = False  # for pickles that lack it
    _weights: dict[str, FrozenWeight]
    _state_prefix = ""

    def _start(self, weights: dict[str, FrozenWeight], approximate: bool) -> None:
        torch.nn.Module.__init__(self)
        self._weights, self.approximate = weights, approximate
        first = next(iter(weights.values()))
        self.activations, self.batch_invariant = first.activations, first.batch_invariant

    def _complete(self, name: str, bias: Tensor | None, scale: float | Tensor | None) -> None:
        """A bias that is a parameter is kept as it is. Any other is frozen."""
        call, weight, (bias_name, scale_name) = type(self).__name__, self._weights[name], self._PROJECTIONS[name]
        if bias is not None:
            if not isinstance(bias, Tensor):
                refuse_type(call, bias_name, "a tensor", bias)
            if bias.shape not in (weight.shape[:-1], weight.shape[-2:-1]):
                raise ValueError(
                    f"{call}: {bias_name} must have shape {list(weight.shape[:-1])}, got {list(bias.shape)}"
                )
            if not isinstance(bias, torch.nn.Parameter):
                bias = torch.nn.Parameter(bias.detach().to(weight.device), requires_grad=False)
        self.register_parameter(bias_name, bias)
        setattr(self, scale_name, None if scale is None else self._checked_scale(name, scale).to(weight.device))

    def _checked_scale(self, name: str, scale: float | Tensor) -> Tensor:
        """A copy in fp32. A scale that was never calibrated would make every result NaN."""
        call, scale_name, experts = type(self).__name__, self._PROJECTIONS[name][1], self._weights[name].shape[:-2]
        if self.activations is None:
            raise ValueError(f"{call}: {scale_name} must come with activations, got none")
        if not isinstance(scale, Tensor):
            if not isinstance(scale, Real):
                refuse_type(call, scale_name, "a number or a tensor", scale)
            scale = torch.tensor(float(scale), dtype=torch.float32, device="cpu")
        if scale.numel() not in (1, experts.numel()):
            needed = f"one value, or {list(experts)}" if experts else "one value"
            raise ValueError(f"{call}: {scale_name} must be {needed}, got shape {list(scale.shape)}")
        scale = scale.detach().to(torch.float32, copy=True).reshape(() if scale.numel() == 1 else experts)
        if not scale.is_meta and not (scale.isfinite() & (scale >= torch.finfo(torch.float32).tiny)).all():
            raise ValueError(f"{call}: {scale_name} must be positive, finite and not subnormal, got {scale.tolist()}")
        return scale

    def __setattr__(self, name: str, value: Any) -> None:
        """`torch.func.functional_call` sets the keys of a state as attributes, which no call would read."""
        if any(name in (weight, *self._keys("", weight)) for weight in vars(self).get("_weights", ())):
            raise RuntimeError(
                f"{type(self).__name__}: a quantized weight must be replaced by load_state_dict, "
                f"got an assignment to {name}"
            )
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`fn` only gets to see a stand-in for each weight, so a cast cannot reach codes or scales."""
        for name, weight in self._weights.items():
            moved = fn(torch.empty(1, dtype=weight.dtype, device=weight.device))
            weight.move(moved.device)
            weight.dtype = moved.dtype
            scale_name = self._PROJECTIONS[name][1]
            if (scale := getattr(self, scale_name)) is not None and scale.device != moved.device:
                is_empty = scale.is_meta
                setattr(
                    self,
                    scale_name,
                    torch.empty_like(scale, device=moved.device) if is_empty else scale.to(moved.device),
                )
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def _keys(self, prefix: str, name: str) -> list[str]:
        """Bytes do not say what they are, so the key of the codes does."""
        return [
            f"{prefix}{self._state_prefix}{name}_{part}"
            for part in (self._weights[name].format, "scales", "tensor_scale")
        ]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, weight in self._weights.items():
            destination.update(zip(self._keys(prefix, name), weight.state(), strict=True))
            scale_name = self._PROJECTIONS[name][1]
            if (scale := getattr(self, scale_name)) is not None:
                destination[prefix + self._state_prefix + scale_name] = scale
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        unknown: list[str] = []
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing_keys, unknown, error_msgs)
        assign, known = local_metadata.get("assign_to_params_buffers", False), []
        for name, (_, scale_name) in self._PROJECTIONS.items():
            keys, scale_key = self._keys(prefix, name), prefix + self._state_prefix + scale_name
            has_scale = getattr(self, scale_name) is not None or (self.activations and scale_key in state_dict)
            known += [*keys, scale_key] if has_scale else keys
            try:
                if any(key in state_dict for key in keys):
                    self._load_weight(self._weights[name], {key: state_dict.get(key) for key in keys}, assign)
                if has_scale and scale_key in state_dict:
                    self._load_scale(name, state_dict[scale_key], assign)
            except (TypeError, ValueError) as error:
                error_msgs.append(f"While loading {prefix}{name}: {error}")
        missing_keys += [key for key in known if key not in state_dict]
        unexpected_keys += [key for key in unknown if key not in known]

    @staticmethod
    def _load_weight(weight: FrozenWeight, parts: dict[str, Any], assign: bool) -> None:
        if absent := [key for key, part in parts.items() if part is None]:
            raise ValueError(f"the codes and scales of {weight.format} must come together, got no {', '.join(absent)}")
        if weight.device.type == "meta" and not assign:
            raise ValueError("a layer on the meta device must be loaded with assign=True, or after to_empty")
        data, scales, tensor_scale = parts.values()
        device = data.device if assign else weight.device
        q = QuantizedTensor(data.to(device), scales.to(device), weight.format, tensor_scale=tensor_scale.to(device))
        if q.shape != weight.shape:
            raise ValueError(f"the weight must have shape {list(weight.shape)}, got {list(q.shape)}")
        weight.fill(q, in_place=not assign)

    def _load_scale(self, name: str, stored: Tensor, assign: bool) -> None:
        scale_name = self._PROJECTIONS[name][1]
        old, scale = getattr(self, scale_name), self._checked_scale(name, stored)
        if assign or old is None or old.shape != scale.shape:
            setattr(self, scale_name, scale.to(self._weights[name].device))
        else:
            overwrite(old, scale)
