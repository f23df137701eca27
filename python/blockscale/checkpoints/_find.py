"""Groups stored tensors into layers, and tells each layer's format from their names, dtypes and shapes."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from .._formats import BLOCKS, FLOAT_DTYPES, ceil_div
from ._conventions import Convention, Scheme
from ._layer import E8M0, Layer, scale_grid
from ._limits import LARGEST_EXTENT, require_at_most
from ._refusals import ask, describe, refuse_extra, require_present, require_shape
from ._stacked import find_stacked

_ROLES = {
    **dict.fromkeys(("weight", "weight_packed"), "data"),
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "scale", "scale_weight"), "scales"),
    **dict.fromkeys(("weight_scale_2", "weight_global_scale"), "tensor_scale"),
    **dict.fromkeys(("input_scale", "input_global_scale", "activation_scale", "scale_input"), "input_scale"),
    "weight_zero_point": "zero_point",
    "comfy_quant": "mark",
}
_BYSTANDERS = re.compile(r"bias|weight_shape|(input|output)_zero_point|output_scale|[qkv]_(scale|bias)|\w+\._amax")
"""What else a quantized module may hold. Anything more may change its result."""
_WEIGHT_PARTS = re.compile(
    r".*(weight_(global_)?scale(_2)?|_scale_inv|\.scale_weight|\.qweight|(_proj_|_weight\.)scales)"
)
_FP4 = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def _fp8_format(name: str, data: Tensor, scales: Tensor, block: tuple[int, ...] | None) -> str:
    """Of E4M3 codes with scales that become fp32."""
    if scales.numel() == 1:
        return "fp8_128x128"
    if scales.shape in ((len(data),), (len(data), 1)):
        return "fp8_1x128"
    if block is None:
        ask(name, "how large the blocks are for", "deepseek", "compressed-tensors")
    format = next((format for format in ("fp8_1x128", "fp8_128x128") if BLOCKS[format][:2] == block), None)
    if format is None:
        raise ValueError(f"load: {name} must be for blocks of 128 x 128 or 1 x 128, got blocks of {block}")
    rows, columns = scale_grid(format, data.shape)
    if scales.shape != (rows, 1, columns, 1):  # As ModelOpt stores them.
        require_shape(name, scales, (rows, columns), f"{format} {list(data.shape)}")
    return format


def _format(parts: Mapping[str, str], tensors: Mapping[str, Tensor], scheme: Scheme, convention: Convention) -> str:
    data, scales = tensors[parts["data"]], tensors[parts["scales"]]
    is_plain = data.dim() == 2 and "tensor_scale" not in parts
    if data.dim() == 2 and data.dtype in _FP4:
        if scales.dtype == torch.float8_e4m3fn or (scales.dtype == torch.uint8 and "tensor_scale" in parts):
            return "nvfp4"
        if scales.dtype in E8M0 and is_plain:
            return "nvfp4" if convention.name == "comfyui" else "mxfp4"
    elif is_plain and data.dtype == torch.float8_e4m3fn:
        if scales.dtype in E8M0 and scheme.block in (None, (1, 32)) and (scheme.block or convention.name != "deepseek"):
            return "mxfp8"
        if scales.dtype in (*E8M0, *FLOAT_DTYPES):
            return _fp8_format(parts["scales"], data, scales, scheme.block or convention.block)
    elif is_plain and data.dtype == torch.float8_e5m2 and scales.numel() == 1:
        return "mxfp8_e5m2"
    stored = ", ".join(f"{name} as {describe(tensors[name])}" for name in parts.values())
    raise ValueError(f"load: a layer must be a matrix of FP4 or FP8 codes with their scales, got {stored}")


def _module_layer(prefix: str, members: list[str], tensors: Mapping[str, Tensor], convention: Convention) -> Layer:
    parts: dict[str, str] = {}
    for name in members:
        role = _ROLES.get(name.removeprefix(prefix))
        if role and role not in parts:
            parts[role] = name
        elif not _BYSTANDERS.fullmatch(name.removeprefix(prefix)):
            refuse_extra(name, f"{prefix}weight")
    is_packed = parts["data"].endswith("_packed")
    if "scales" not in parts:
        expected = "weight_scale_inv" if convention.name == "deepseek" else "weight_scale"
        require_present(prefix + expected, parts["data"], tensors)

    declared = convention.scheme(prefix.removesuffix("."))
    format = _format(parts, tensors, declared or Scheme(), convention)
    data, scales = tensors[parts["data"]], tensors[parts["scales"]]
    shape = (len(data), data.shape[1] * (2 if format.endswith("fp4") else 1))
    if format == "nvfp4" and "tensor_scale" not in parts:
        expected = "weight_global_scale" if is_packed else "weight_scale_2"
        require_present(prefix + expected, parts["data"], tensors)

    swizzled = False
    if format in ("nvfp4", "mxfp4", "mxfp8"):
        if convention.name is None and not is_packed:
            others = ("modelopt-swizzled",) if format == "nvfp4" else ("compressed-tensors", "deepseek")
            ask(parts["data"], "in which order the codes and scales are for", "modelopt", *others, "comfyui")
        swizzled = convention.name == "comfyui" or (convention.name == "modelopt-swizzled" and format == "nvfp4")
        rows, columns = scale_grid(format, shape)
        if format == "nvfp4" and declared and declared.block == (1, 32):
            columns = ceil_div(columns, 2)
        needed = (rows + -rows % 128, columns + -columns % 4) if swizzled else (rows, columns)
        require_shape(
            parts["scales"],
            scales,
            needed,
            f"{format} {list(shape)} as {convention.name or 'compressed-tensors'} stores it",
        )
    if not format.startswith("fp8") and shape[1] % BLOCKS[format].columns:
        raise ValueError(f"load: {parts['data']} must have whole blocks of {format}, got K = {shape[1]}")

    scheme = declared or Scheme("nvfp4" if format == "nvfp4" and "input_scale" in parts else None)
    return Layer(
        f"{prefix}weight",
        format,
        shape,
        scheme.activations,
        parts,
        needs_input_scale=scheme.calibrated,
        high_nibble_first=convention.name == "comfyui",
        swizzled=swizzled,
    )


def find_layers(tensors: Mapping[str, Tensor], convention: Convention) -> dict[str, Layer]:
    """The quantized layers among `tensors`, by the name of the weight. It reads no values, so meta tensors will do.

    It refuses codes or scales that it cannot place, so every tensor outside the result means what it seems to.
    """
    layers: dict[str, Layer] = {}
    modules: dict[str, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        leaf = name.rpartition(".")[2]
        if leaf == "weight_packed" or (leaf == "weight" and tensor.dtype in _FP4 + _FP8 and tensor.dim() > 1):
            modules[name.removesuffix(leaf)] = []
        elif stacked := find_stacked(name, tensors, convention):
            layers[stacked.name] = stacked
    for name in tensors:
        ends = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        if owners := [name[:end] for end in ends if name[:end] in modules]:
            modules[owners[-1]].append(name)
    for prefix, members in modules.items():
        layers[f"{prefix}weight"] = _module_layer(prefix, members, tensors, convention)

    for layer in layers.values():
        require_at_most(LARGEST_EXTENT, "rows, columns and matrices", layer.name, max(layer.shape))
    placed = {name for layer in layers.values() for name in layer.parts.values()}
    for name, tensor in tensors.items():
        if name not in placed and (_WEIGHT_PARTS.fullmatch(name) or (tensor.dtype in _FP8 and tensor.dim() > 1)):
            raise ValueError(f"load: {name} belongs to no supported layout, or the rest of its layer is missing")
    return layers
