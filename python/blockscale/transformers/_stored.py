"""Finds the place in a model of each quantized layer of a checkpoint, and reads it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils.hub import cached_file

from .._quantized import QuantizedTensor
from ..checkpoints import Layer, find_layers
from ..checkpoints._conventions import detect
from ..checkpoints._experts import join, join_biases, join_input_scales, place_in_stack
from ..checkpoints._files import Files
from ..checkpoints._layer import bias_name

STACKINGS = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
"""The conversions that stack experts, and that then put the up rows after the gate rows."""
TRANSPOSING = [("Transpose", None)]


def _fetch_modelopt_config(files: Files, repository: str) -> None:
    """Older ModelOpt checkpoints declare themselves only in a file that transformers does not download."""
    assert files.folder is not None
    has_codes = any(name.endswith("weight_scale") for name in files)
    for snapshot in (files.folder, *files.folder.parents):
        if has_codes and snapshot.parent.name == "snapshots" and not Path(repository).is_dir():
            name = (files.folder / "hf_quant_config.json").relative_to(snapshot).as_posix()
            place = {"revision": snapshot.name, "cache_dir": snapshot.parents[2]}
            cached_file(repository, name, **place, _raise_exceptions_for_missing_entries=False)


def read_layers(
    paths: Sequence[str] | None, config: Any, declared: Any, convention: str | None
) -> tuple[Files | None, list[Layer]]:
    """`declared` is the `quantization_config` that the model's `config` came with."""
    if not paths or not all(str(path).endswith(".safetensors") for path in paths):
        if declared:
            raise ValueError("from_pretrained: a quantized checkpoint must be in .safetensors files")
        return None, []
    files = Files([Path(path) for path in paths])
    for name in files:
        if name.endswith((".weight_tensor_scale", ".gate_up_tensor_scale")):  # transformers would make random weights.
            raise ValueError(
                f"from_pretrained: the files must be a checkpoint, got the state_dict of quantize_model, with {name}; "
                "quantize_model and then load_state_dict read that"
            )
    if not declared:
        _fetch_modelopt_config(files, str(config.name_or_path))
    declared = declared.to_dict() if hasattr(declared, "to_dict") else declared
    found = detect(files, {"quantization_config": declared, "model_type": config.model_type}, convention)
    return files, list(find_layers(files.headers, found).values())


def steps_of(converter: Any) -> list[tuple[str, int | None]]:
    return [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]


@dataclass
class StoredWeight:
    """One of the model's weights: a layer of the checkpoint, or one or two for each expert, in order."""

    files: Files
    layers: list[Layer]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return sum(self.files.headers[name].nbytes for layer in self.layers for name in layer.parts.values())

    def read(self) -> QuantizedTensor:
        parts = [layer.weight(self.files) for layer in self.layers]
        return parts[0] if parts[0].shape == self.shape else join(parts, self.shape[0])

    @property
    def biases(self) -> list[str]:
        """The names of those that are stored for each expert."""
        names = [bias_name(layer.name) for layer in self.layers if layer.shape != self.shape]
        return names if any(name in self.files for name in names) else []

    def bias(self) -> Tensor:
        for name, layer in zip(self.biases, self.layers, strict=True):
            if name not in self.files or self.files.headers[name].shape != layer.shape[:1]:
                raise ValueError(f"from_pretrained: {name} must be stored, with shape {list(layer.shape[:1])}")
        return join_biases([self.files[name] for name in self.biases], self.shape[0])

    def input_scale(self) -> Tensor | None:
        """The calibrated scale of NVFP4 activations."""
        scales = [layer.input_scale(self.files) if layer.activations == "nvfp4" else None for layer in self.layers]
        known = [scale for scale in scales if scale is not None]
        if len(known) < len(scales):
            return None
        return known[0] if len(known) == 1 else join_input_scales(known, self.shape[0])


def _stacked(files: Files, target: str, by_place: dict[tuple[int, int], Layer], experts: int) -> StoredWeight:
    first, halves = next(iter(by_place.values())), 1 + max(half for _, half in by_place)
    places = [(expert, half) for expert in range(experts) for half in range(halves)]
    if sorted(by_place) != places:
        raise ValueError(
            f"from_pretrained: {target} needs {len(places)} quantized matrices like {first.name}, got {len(by_place)}"
        )
    for layer in by_place.values():
        if (layer.format, layer.shape, layer.activations) != (first.format, first.shape, first.activations):
            raise ValueError(f"from_pretrained: {layer.name} must have the formats and the shape of {first.name}")
    shape = (experts, halves * first.shape[0], first.shape[1])
    return StoredWeight(files, [by_place[place] for place in places], shape)


def place_layers(
    files: Files, layers: Sequence[Layer], model: Any, conversions: Sequence[Any]
) -> tuple[dict[str, StoredWeight], set[str]]:
    """By the name of the parameter that each replaces; and what transformers will call their tensors.

    A layer that the model has no use for is in neither, so transformers reports it.
    """
    state = model.state_dict()
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    def renamed(name: str) -> tuple[str, str | None]:
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        return (name, None) if target not in state and name in state else (target, pattern)

    weights: dict[str, StoredWeight] = {}
    stacks: dict[str, dict[tuple[int, int], Layer]] = defaultdict(dict)
    used: set[str] = set()
    for layer in layers:
        target, pattern = renamed(layer.name)
        # For a model that transformers only knows with stacked experts, such as gpt-oss.
        place = None if target in state else place_in_stack(layer.name)
        if place:
            target, pattern = renamed(place[0])
        if target not in state:
            continue
        used.update(renamed(name)[0] for name in layer.parts.values())
        steps = steps_of(by_pattern[pattern]) if pattern else []
        if place and steps in ([], TRANSPOSING):
            stacks[target][place[1:]] = layer
            continue
        if pattern is None or (len(layer.shape) == 3 and steps == TRANSPOSING):  # It is [E, N, K] already.
            weights[target] = StoredWeight(files, [layer], layer.shape)
            continue
        if steps not in STACKINGS:
            raise ValueError(
                f"from_pretrained: {layer.name} is quantized, so it cannot go through the model's conversion "
                f"{', '.join(name for name, _ in steps)}"
            )
        expert = int(re.findall(r"\.(\d+)\.", layer.name)[-1])
        stacks[target][expert, by_pattern[pattern].source_patterns.index(pattern)] = layer
    weights |= {target: _stacked(files, target, stack, len(state[target])) for target, stack in stacks.items()}
    used.update(renamed(name)[0] for weight in weights.values() for name in weight.biases)
    return weights, used
