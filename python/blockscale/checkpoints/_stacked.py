"""The layouts that hold all the experts of a projection in one tensor."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from .._formats import FLOAT_DTYPES
from ._conventions import Convention, Scheme
from ._layer import E8M0, Layer, scale_grid
from ._refusals import ask, describe, refuse_extra, require_present, require_shape

_BLOCKS = re.compile(r"(?P<name>.+)(?P<separator>[._])blocks")
_INTERLEAVED = ("gate_up_proj", "mlp1_weight")
_PROJECTIONS = ("gate_up_proj", "down_proj")


def _parts(name: str, tensors: Mapping[str, Tensor], **suffixes: str) -> dict[str, str]:
    """Of a layer whose tensors are named `<name>_<suffix>`."""
    parts = {"data": name} | {role: f"{name}_{suffix}" for role, suffix in suffixes.items()}
    for other in tensors:
        if other in (f"{name}_input_scale", f"{name}_activation_scale"):
            parts["input_scale"] = other
        elif other.startswith(f"{name}_") and other not in (*parts.values(), f"{name}_bias"):
            refuse_extra(other, name)
    for part in parts.values():
        require_present(part, name, tensors)
    return parts


def _blocks_layer(name: str, separator: str, tensors: Mapping[str, Tensor], convention: Convention) -> Layer:
    parts = {"data": f"{name}{separator}blocks", "scales": f"{name}{separator}scales"}
    data, interleaved = tensors[parts["data"]], name.endswith(_INTERLEAVED)
    require_present(parts["scales"], parts["data"], tensors)
    scales = tensors[parts["scales"]]
    if interleaved and (convention.model_type or convention.name) not in ("gpt_oss", "gpt-oss"):
        ask(parts["data"], "whether gate and up rows alternate in", "gpt-oss")
    if data.dim() != 4 or data.shape[3] != 16 or (interleaved and data.shape[1] % 2):
        needed = f"[E, {'2I' if interleaved else 'N'}, K/32, 16]"
        raise ValueError(f"load: {parts['data']} must have shape {needed}, got {describe(data)}")
    if scales.dtype not in E8M0:
        raise ValueError(f"load: {parts['scales']} must be E8M0 bytes, got {describe(scales)}")
    require_shape(parts["scales"], scales, data.shape[:3], f"blocks of {list(data.shape)}")
    return Layer(name, "mxfp4", (*data.shape[:2], 32 * data.shape[2]), None, parts, interleaved=interleaved)


def _transposed_layer(name: str, tensors: Mapping[str, Tensor], convention: Convention) -> Layer:
    """ModelOpt's stacked experts, which keep the model's own `[E, K, N]`."""
    data, model = tensors[name], convention.model_type
    if convention.name != "modelopt" or model not in ("gpt_oss", "llama4", "llama4_text"):
        raise ValueError(f"load: {name} must be ModelOpt's experts of a gpt_oss or llama4 model, got {model}")
    parts = _parts(name, tensors, scales="weight_scale", tensor_scale="weight_scale_2")
    experts, rows, columns = len(data), data.shape[2], 2 * data.shape[1]
    scales, interleaved = tensors[parts["scales"]], model == "gpt_oss" and name.endswith(_INTERLEAVED)
    if columns % 16 or (interleaved and rows % 2):
        needed = f"[E, K/2, {'2I' if interleaved else 'N'}] with whole blocks of 16"
        raise ValueError(f"load: {name} must have shape {needed}, got {describe(data)}")
    if scales.dtype not in (torch.float8_e4m3fn, torch.uint8):
        raise ValueError(f"load: {parts['scales']} must be E4M3 bytes, got {describe(scales)}")
    require_shape(parts["scales"], scales, (experts, columns // 16, rows), describe(data))
    scheme = convention.scheme(name) or Scheme()
    return Layer(
        name,
        "nvfp4",
        (experts, rows, columns),
        scheme.activations,
        parts,
        needs_input_scale=scheme.calibrated,
        interleaved=interleaved,
        transposed=True,
    )


def _is_transposed(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """Models store `[E, N, K]` or `[E, K, N]`. One projection may fit both, but a pair of them cannot."""
    prefix, dot, _ = name.rpartition(".")
    pair = [prefix + dot + leaf for leaf in _PROJECTIONS]
    for other in pair:
        require_present(other, name, tensors)
    gate_up, down = (tuple(tensors[other].shape) for other in pair)
    if len(down) == 3 and gate_up == (down[0], 2 * down[2], down[1]):
        return False
    if len(down) == 3 and gate_up == (down[0], down[2], 2 * down[1]):
        return True
    raise ValueError(
        f"load: {' and '.join(pair)} must be [E, 2I, H] and [E, H, I], or both transposed, "
        f"got {list(gate_up)} and {list(down)}"
    )


def _fp8_layer(name: str, suffix: str, tensors: Mapping[str, Tensor], convention: Convention) -> Layer:
    """With a scale for each block, for each expert, or for them all."""
    if convention.model_type in (None, "gpt_oss"):
        raise ValueError(
            f"load: {name} must come with the model_type of a model whose gate and up rows do not alternate, "
            f"got {convention.model_type}"
        )
    parts, transposed = _parts(name, tensors, scales=suffix), _is_transposed(name, tensors)
    data, scales, scheme = tensors[name], tensors[parts["scales"]], convention.scheme(name) or Scheme()
    shape = tuple((data.mT if transposed else data).shape)
    if scales.dtype not in (*E8M0, *FLOAT_DTYPES):
        raise ValueError(f"load: {parts['scales']} must be floats or E8M0 bytes, got {describe(scales)}")
    if scales.numel() != 1 and scales.shape not in ((len(data),), (len(data), 1, 1)):
        if (block := scheme.block or convention.block) != (128, 128):
            raise ValueError(f"load: {parts['scales']} must be for blocks of 128 x 128, got blocks of {block}")
        if name.endswith("gate_up_proj") and shape[1] % 256:  # The up rows may or may not start a block of their own.
            raise ValueError(f"load: {name} must have whole blocks of gate rows, got {shape[1] // 2} rows")
        require_shape(parts["scales"], scales, scale_grid("fp8_128x128", data.shape), describe(data))
    return Layer(name, "fp8_128x128", shape, scheme.activations, parts, transposed=transposed)


def find_stacked(name: str, tensors: Mapping[str, Tensor], convention: Convention) -> Layer | None:
    """The layer whose codes are the tensor of this name, if they are those of stacked experts."""
    data = tensors[name]
    if (blocks := _BLOCKS.fullmatch(name)) and data.dtype == torch.uint8:
        return _blocks_layer(blocks["name"], blocks["separator"], tensors, convention)
    if name.rpartition(".")[2] not in _PROJECTIONS or data.dim() != 3:
        return None
    if data.dtype == torch.uint8:
        return _transposed_layer(name, tensors, convention)
    for suffix in ("scale_inv", "weight_scale"):
        if data.dtype == torch.float8_e4m3fn and f"{name}_{suffix}" in tensors:
            return _fp8_layer(name, suffix, tensors, convention)
    return None
