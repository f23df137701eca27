"""From QuantizedTensors to the tensors and the configuration of compressed-tensors."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._formats import BLOCKS
from ._experts import Weight, split
from ._layer import check_scales, multiplier
from ._scales import fold_tensor_scale

_FLOAT = {"type": "float", "symmetric": True}
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "nvfp4": {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    "mxfp4": {"num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
    "mxfp8": {"num_bits": 8, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
    "fp8_1x128": {"num_bits": 8, "strategy": "group", "group_size": 128},
    "fp8_128x128": {"num_bits": 8, "strategy": "block", "block_structure": [128, 128]},
    "fp8_channel": {"num_bits": 8, "strategy": "channel"},
}
_STORAGE = {"nvfp4": "nvfp4-pack-quantized", "mxfp4": "mxfp4-pack-quantized", "mxfp8": "mxfp8-quantized"}
_EXPERT_NUMBER = re.compile(r"(?<=experts\\\.)\d+(?=\\\.)")
"""In an escaped name."""

WEIGHT_FORMATS = ("nvfp4", "mxfp4", "mxfp8", "fp8_1x128", "fp8_128x128")
ACTIVATION_FORMATS = WEIGHT_FORMATS[:-1]


def check_storable(name: str, format: str, shape: tuple[int, ...]) -> None:
    if len(shape) not in (2, 3):
        raise ValueError(f"save: {name} must be a matrix, or stacked experts as [E, N, K], got {list(shape)}")
    if len(shape) == 2 and name.rpartition(".")[2] != "weight":
        raise ValueError(f"save: a quantized matrix must be named <module>.weight, got {name}")
    if format not in WEIGHT_FORMATS:
        raise ValueError(f"save: {name} must be one of {', '.join(WEIGHT_FORMATS)}, got {format}")


def _divisor(name: str, scale: Tensor) -> Tensor:
    return multiplier("save", name, scale).reciprocal().reshape(1)


def _with_patterns(modules: list[str], others: set[str]) -> list[str]:
    """Names that differ only in an expert's number become one pattern, by which transformers knows their group."""

    def pattern(module: str) -> str | None:
        text, count = _EXPERT_NUMBER.subn(r"\\d+", re.escape(module))
        return f"re:{text}$" if count else None

    unusable = {None, *map(pattern, others)}
    return list(dict.fromkeys(module if (text := pattern(module)) in unusable else str(text) for module in modules))


class Encoder:
    """Encodes one weight at a time, and then describes them all.

    Attributes:
        stored_name: for a caller that renames the modules before it writes them.
    """

    def __init__(self) -> None:
        self.stored_name: Callable[[str], str] = str
        self._targets: dict[tuple[str, str | None], list[str]] = defaultdict(list)
        self._ignored: list[str] = []

    def plain(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if tensor.dim() == 2 and name.endswith(".weight"):
            self._ignored.append(name.removesuffix(".weight"))
        return {name: tensor}

    def quantized(self, weight: Weight, names: Sequence[str] | None = None) -> Iterator[dict[str, Tensor]]:
        """The tensors of one module at a time. Stacked experts become the modules of `names`, as in `split`."""
        check_storable(weight.name, weight.q.format, weight.q.shape)
        for matrices in split(weight, names) if len(weight.q.shape) == 3 else [[weight]]:
            yield from map(self._module, matrices)

    def _module(self, weight: Weight) -> dict[str, Tensor]:
        name, q, activations, input_scale, bias = weight
        q, prefix = fold_tensor_scale(name, q), name.removesuffix("weight")
        kind = q.format

        if kind.endswith("fp4"):
            stored = {"weight_packed": q.data.view(torch.uint8)}
        else:
            stored = {"weight": q.data.view(torch.float8_e4m3fn)}
        check_scales("save", f"the scales of {name}", q)
        scales = q.scales.view(torch.uint8) if kind.startswith("mx") else q.scales
        if kind == "fp8_1x128" and (scales == scales[:, :1]).all():
            kind, scales = "fp8_channel", scales[:, :1]
        elif kind == "fp8_1x128" and q.shape[1] % 128:
            raise ValueError(
                f"save: {name} must have whole blocks where each row has scales of its own, got K = {q.shape[1]}; "
                "quantize it to another format"
            )
        stored["weight_scale"] = scales
        if kind == "nvfp4":
            stored["weight_global_scale"] = _divisor(f"the tensor scale of {name}", torch.as_tensor(q.tensor_scale))
        if bias is not None:
            stored["bias"] = bias

        if activations is not None and activations not in ACTIVATION_FORMATS:
            raise ValueError(f"save: activations must be one of {', '.join(ACTIVATION_FORMATS)}, got {activations!r}")
        if activations in _STORAGE and q.shape[1] % BLOCKS[activations].columns:
            raise ValueError(f"save: {name} must have whole blocks of {activations} activations, got K = {q.shape[1]}")
        if activations == "nvfp4":
            if input_scale is None:
                raise ValueError(f"save: {prefix}input_scale is missing, and NVFP4 activations need it")
            stored["input_global_scale"] = _divisor(f"{prefix}input_scale", input_scale)
        elif input_scale is not None:
            raise ValueError(f"save: {prefix}input_scale needs NVFP4 activations, got {activations}")
        self._targets[kind, activations].append(prefix.removesuffix("."))
        return {prefix + part: tensor for part, tensor in stored.items()}

    def config(self) -> dict[str, Any] | None:
        """The `quantization_config`. It names each module, since their classes are not known here."""
        groups, named = {}, {*self._ignored, *(target for targets in self._targets.values() for target in targets)}
        for index, ((kind, activations), targets) in enumerate(self._targets.items()):
            x = activations and {**_FLOAT, **_ARGUMENTS[activations], "dynamic": True}
            if isinstance(x, dict) and activations == "nvfp4":
                x["dynamic"] = "local"
            if isinstance(x, dict) and (kind, activations) == ("fp8_channel", "fp8_1x128"):
                x.update(strategy="token", group_size=None)  # Its usual partner, which takes any K.
            stored = [*targets, *map(self.stored_name, targets)]
            others = named.difference(targets)
            groups[f"group_{index}"] = {
                "format": _STORAGE.get(kind, "float-quantized" if activations else "naive-quantized"),
                "targets": _with_patterns(stored, {*others, *map(self.stored_name, others)}),
                "weights": {**_FLOAT, **_ARGUMENTS[kind], "dynamic": False},
                "input_activations": x,
            }
        if not groups:
            return None
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": groups,
            "ignore": self._ignored + ([] if "lm_head" in named else ["lm_head"]),  # A tied head is not stored.
        }
