"""Quantizes or repacks a checkpoint one tensor at a time."""

import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from .._formats import BLOCKS, FLOAT_DTYPES, NVFP4_LARGEST
from .._quantize import quantize
from .._quantized import QuantizedTensor
from ._checkpoint import Checkpoint
from ._encode import check_storable
from ._experts import Weight, join, split
from ._files import COMPANIONS
from ._gpt_oss import GptOssEncoder, encoder_for
from ._layer import bias_name, input_scale_name
from ._save import SHARD_BYTES, write

_EMBEDDING = re.compile(r"(.*\.)?(\w*(emb(ed(ding)?s?)?|embed_\w+|_tokens?|relative_attention_bias)|wte|wpe|shared)")
_HEAD = re.compile(r"(.*\.)?(lm_head|head|embed_out|proj_out|classifier|score|predictions\.decoder)(\..*)?|output")
_ROUTER = re.compile(r"(.*\.)?(gate|router|shared_expert_gate)(\..*)?")
_TRANSPOSED_MODELS = ("clvp", "decision_transformer", "gpt2", "imagegpt", "openai-gpt")
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"), ("q_a_proj", "kv_a_proj_with_mqa"))
"""Servers multiply by these together, and keep only one NVFP4 tensor scale for them."""
_LEAST_SCALE = 2.0**-126


def _matches(module: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(module, pattern) for pattern in patterns)


def sensitive_role(module: str) -> str | None:
    """What the module of this name is, if such modules are better left in floats."""
    roles = {"an embedding": _EMBEDDING, "an output head": _HEAD, "a router": _ROUTER}
    return next((role for role, pattern in roles.items() if pattern.fullmatch(module)), None)


def plan(
    source: Checkpoint, format: str, include: Sequence[str], exclude: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """The weights to quantize, and why each of the other matrices is left as it is."""
    if (model := source.config.get("model_type")) in _TRANSPOSED_MODELS:
        raise ValueError(f"the source must store its weights as [N, K], and a {model} model stores them as [K, N]")
    chosen, left, modules = [], {}, []
    biases = set(map(bias_name, source.layers))
    for name in source:
        layer, header = source.layers.get(name), source.files.headers.get(name)
        if not layer and (header is None or header.dim() < 2 or header.dtype not in FLOAT_DTYPES or name in biases):
            continue
        shape = layer.shape if layer else source.files.headers[name].shape
        modules.append(module := name.removesuffix(".weight"))
        role = sensitive_role(module)
        if not layer and (len(shape) != 2 or module == name):
            left[name] = "not the matrix of a linear layer"
        elif _matches(module, exclude):
            left[name] = "excluded"
        elif role and not layer and not _matches(module, include):
            left[name] = role
        elif format != "fp8_128x128" and shape[-1] % BLOCKS[format].columns:
            left[name] = f"K is not a multiple of {BLOCKS[format].columns}"
        else:
            chosen.append(name)
    for pattern in (*include, *exclude):
        if not any(fnmatchcase(module, pattern) for module in modules):
            raise ValueError(f"a pattern must match the whole name of a module, such as '*.down_proj', got '{pattern}'")
    if not chosen:
        raise ValueError(f"the source has no weight that can be quantized to {format}")
    return chosen, left


def _fused_with(name: str) -> list[str]:
    prefix, dot, leaf = name.removesuffix(".weight").rpartition(".")
    return [f"{prefix}{dot}{other}.weight" for other in next((group for group in _FUSED if leaf in group), [leaf])]


def _largest(name: str, weight: Tensor) -> float:
    largest = float(torch.stack(weight.aminmax()).abs().max()) if weight.numel() else 0.0
    if not largest < torch.inf:
        raise ValueError(f"{name} must be finite to be quantized, got {largest}")
    return largest


def convert(
    source: Checkpoint,
    destination: Path,
    format: str | None,
    chosen: Sequence[str],
    *,
    rounding: str | None = None,
    activations: str | None = None,
    shard_bytes: int | None = None,
    advance: Callable[[str], None],
) -> None:
    """Quantizes the `chosen` weights that have another format, and keeps the values of all else.

    `advance` is told of each tensor once it is done.
    """
    fresh = {name for name in chosen if name not in source.layers or source.layers[name].format != format}
    for name, layer in source.layers.items():
        if name not in fresh:
            check_storable(name, layer.format, layer.shape)
    stacks = {name for name, layer in source.layers.items() if len(layer.shape) == 3}
    taken = {*map(input_scale_name, source.layers), *map(bias_name, stacks)}

    def activations_of(name: str) -> str | None:
        declared = activations or (None if name in fresh else source.layers[name].activations)
        return None if declared == "nvfp4" and input_scale_name(name) not in source else declared

    formats = {name: layer.format for name, layer in source.layers.items()} | dict.fromkeys(fresh, str(format))
    kinds = ((name, kind, 3 if name in stacks else 2, activations_of(name)) for name, kind in formats.items())
    encoder = encoder_for(source.config.get("model_type"), kinds)

    def floats(name: str) -> Tensor:
        value = source[name]
        return value.dequantize() if isinstance(value, QuantizedTensor) else value

    @cache
    def largest(name: str) -> float:
        return _largest(name, floats(name))

    def rounded(values: Tensor, largest: float) -> QuantizedTensor:
        tensor_scale = max(_LEAST_SCALE, largest / NVFP4_LARGEST) if format == "nvfp4" else None
        return quantize(values, str(format), rounding=rounding, tensor_scale=tensor_scale)

    def stored(name: str) -> Weight:
        scale = source.get(input_scale_name(name)) if activations_of(name) == "nvfp4" else None
        bias = source.get(bias_name(name)) if name in stacks else None
        assert not isinstance(scale, QuantizedTensor)
        assert not isinstance(bias, QuantizedTensor)
        return Weight(name, source.layers[name].weight(source.files), activations_of(name), scale, bias)

    def weights(name: str) -> Iterator[Weight]:
        if name not in fresh:
            yield stored(name)
        elif name not in stacks:
            shared = max(map(largest, filter(fresh.__contains__, _fused_with(name) if format == "nvfp4" else [name])))
            yield Weight(name, rounded(floats(name), shared), activations)
        elif isinstance(encoder, GptOssEncoder):
            stack = stored(name)
            yield stack._replace(q=join([m.q for m in rounded_experts(stack)], stack.q.shape[0]))
        else:
            yield from rounded_experts(stored(name))

    def rounded_experts(stack: Weight) -> Iterator[Weight]:
        for matrices in split(stack):
            values = [matrix.q.dequantize() for matrix in matrices]
            shared = max(_largest(stack.name, half) for half in values)
            yield from (m._replace(q=rounded(half, shared)) for m, half in zip(matrices, values, strict=True))

    def groups() -> Iterator[dict[str, Tensor]]:
        for name in source:
            if name in formats:
                yield from (group for weight in weights(name) for group in encoder.quantized(weight))
            elif name not in taken:
                yield encoder.plain(name, source.files[name])
            advance(name)

    folder, replaced = source.files.folder, re.compile(r"config\.json|hf_quant_config\.json|.*\.index\.json")
    found = {file for pattern in COMPANIONS for file in folder.glob(pattern)} if folder else set()
    companions = [file for file in found if file.is_file() and not replaced.fullmatch(file.name)]
    shard_bytes = shard_bytes or min(SHARD_BYTES, max(file.stat().st_size for file in source.files.paths))
    write(groups(), encoder, destination, source.config, shard_bytes, companions)
