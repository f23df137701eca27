"""Writes gpt-oss's own layout, which is the only one that transformers reads its quantized experts from."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ._encode import Encoder
from ._experts import Weight, bias_by_expert
from ._layer import bias_name, check_scales
from ._scales import fold_tensor_scale

_GATE_UP, _DOWN = "experts.gate_up_proj", "experts.down_proj"


def _alternating(tensor: Tensor) -> Tensor:
    """The inverse of `gate_first`."""
    return torch.unflatten(tensor, 1, (2, -1)).transpose(1, 2).flatten(1, 2)


class GptOssEncoder(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self._float_experts: list[str] = []

    def plain(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if name.endswith(_GATE_UP):
            self._float_experts.append(name.rpartition(".")[0])
        return super().plain(name, tensor)

    def quantized(self, weight: Weight, names: Sequence[str] | None = None) -> Iterator[dict[str, Tensor]]:
        name, q = weight.name, fold_tensor_scale(weight.name, weight.q)
        check_scales("save", f"the scales of {name}", q)
        stored = {f"{name}_blocks": q.data.view(torch.uint8).unflatten(2, (q.shape[2] // 32, 16))}
        stored[f"{name}_scales"] = q.scales.view(torch.uint8)
        if (bias := bias_by_expert(weight)) is not None:
            stored[bias_name(name)] = bias
        if name.endswith(_GATE_UP) and q.shape[1] % 2:
            raise ValueError(f"save: {name} must be [E, 2I, K], got {list(q.shape)}")
        yield {key: _alternating(part) if name.endswith(_GATE_UP) else part for key, part in stored.items()}

    def config(self) -> dict[str, Any] | None:
        return {"quant_method": "mxfp4", "modules_to_not_convert": self._ignored + self._float_experts}


def encoder_for(model_type: object, weights: Iterable[tuple[str, str, int, str | None]]) -> Encoder:
    """`weights` has the name, the format, the number of axes and the activations of each quantized one."""
    if model_type != "gpt_oss":
        return Encoder()
    kinds = {(name.endswith((_GATE_UP, _DOWN)), *rest) for name, *rest in weights}
    return GptOssEncoder() if kinds == {(True, "mxfp4", 3, None)} else Encoder()
