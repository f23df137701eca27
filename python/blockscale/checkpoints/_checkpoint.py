"""A checkpoint as named tensors in our one convention."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from .._quantized import QuantizedTensor
from ._conventions import detect
from ._files import Files, Source
from ._find import find_layers
from ._layer import Layer, bias_name, gate_first, input_scale_name

Value = Tensor | QuantizedTensor


class Checkpoint(Mapping[str, Value]):
    """What `load` returns, but each value is read, on the CPU, when it is asked for, and none is kept.

    Attributes:
        layers: the quantized weights, with their formats, shapes and activations.
        files: the tensors as they are stored.
        config: config.json, or nothing.
    """

    def __init__(
        self, source: Source, *, convention: str | None = None, revision: str | None = None, input_scales: bool = True
    ) -> None:
        self.files = Files(source, revision)
        self.config = self.files.read_json("config.json")
        self.convention = detect(self.files, self.config, convention)
        self.layers = find_layers(self.files.headers, self.convention)

        owners = {name: layer for layer in self.layers.values() for name in layer.parts.values()}
        self._readers: dict[str, Callable[[], Value]] = {}
        for name in self.files:
            if (layer := owners.get(name)) is None:
                self._readers[name] = partial(self.files.__getitem__, name)
            elif name == layer.parts["data"]:
                self._readers[layer.name] = partial(layer.weight, self.files)
                has_scale = layer.needs_input_scale or "input_scale" in layer.parts
                if input_scales and has_scale and layer.activations == "nvfp4":
                    self._readers[input_scale_name(layer.name)] = partial(_input_scale, layer, self.files)
        for layer in self.layers.values():
            if layer.interleaved and (bias := bias_name(layer.name)) in self.files:
                if (shape := self.files.headers[bias].shape) != layer.shape[:2]:
                    raise ValueError(f"load: {bias} must have shape {list(layer.shape[:2])}, got {list(shape)}")
                self._readers[bias] = partial(_gate_first_bias, bias, self.files)

    def __getitem__(self, name: str) -> Value:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def _gate_first_bias(name: str, files: Files) -> Tensor:
    return gate_first(files[name])


def _input_scale(layer: Layer, files: Files) -> Tensor:
    try:
        scale = layer.input_scale(files)
    except ValueError as error:
        raise ValueError(f"{error}; input_scales=False (--no-input-scales) reads the weights alone") from None
    assert scale is not None
    return scale


def load(
    source: Source,
    *,
    device: torch.device | str | int = "cpu",
    convention: str | None = None,
    revision: str | None = None,
    input_scales: bool = True,
) -> dict[str, Value]:
    """Reads a safetensors checkpoint. Each quantized weight and its scales become one `QuantizedTensor`.

    Args:
        source: a file, a folder, or a Hub repository as "owner/name", which may go on to a folder or file in it.
        convention: one of `CONVENTIONS`, for files that do not say whose layout they have.
        revision: a branch, tag or commit on the Hub.
        input_scales: whether to give each calibrated scale of NVFP4 activations, as `<module>.input_scale`.
    """
    checkpoint = Checkpoint(source, convention=convention, revision=revision, input_scales=input_scales)
    return {name: checkpoint[name].to(device) for name in checkpoint}
