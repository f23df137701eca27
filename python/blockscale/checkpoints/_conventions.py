"""What a checkpoint's configuration says that its tensors do not."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ._files import Files, parse_object
from ._limits import LONGEST_MARK, require_at_most
from ._patterns import matcher

CONVENTIONS = ("modelopt", "modelopt-swizzled", "compressed-tensors", "gpt-oss", "deepseek", "comfyui")

Config = Mapping[str, Any]


class Scheme(NamedTuple):
    """What is declared of one layer."""

    activations: str | None = None
    """Our format for x. Any FP8 with float scales is fp8_1x128, whose groups are at least as fine."""
    calibrated: bool = False
    """Whether x must have a stored NVFP4 tensor scale."""
    block: tuple[int, ...] | None = None
    """Of the weight. Shapes cannot tell it, because the last block may be short."""


_NVFP4 = Scheme("nvfp4", calibrated=True)
_MODELOPT_ALGORITHMS = {
    "NVFP4": _NVFP4,
    "NVFP4_AWQ": _NVFP4,
    "NVFP4_SVD": _NVFP4,
    "W4A16_NVFP4": Scheme(),
    "W4A8_NVFP4_FP8": Scheme("fp8_1x128"),
    "MXFP4": Scheme("mxfp4"),
    "W4A16_MXFP4": Scheme(),
    "W4A8_MXFP4_FP8": Scheme("fp8_1x128"),
    "MXFP8": Scheme("mxfp8"),
    "FP8": Scheme("fp8_1x128"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8_1x128"),
    "FP8_PB_WO": Scheme(),
}
_COMFY_ACTIVATIONS = {"nvfp4": "nvfp4", "mxfp8": "mxfp8", "float8_e4m3fn": "fp8_1x128", "float8_e5m2": None}
_COMFY_KEYS = {"format", "full_precision_matrix_mult", "group_size", "orig_dtype", "orig_shape"}


@dataclass(frozen=True)
class Convention:
    """Whose layout a checkpoint has. With no `name`, only layers whose bytes have one meaning can be read."""

    name: str | None = None
    scheme: Callable[[str], Scheme | None] = lambda module: None
    """What is declared of the module of this name, if anything."""
    block: tuple[int, int] | None = None
    """For FP8 weights whose own block is not declared."""
    model_type: str | None = None
    """From config.json. Only this tells how stacked experts order their gate and up rows."""

    @staticmethod
    def from_config(config: Config, model_type: str | None = None) -> "Convention":
        """From the `quantization_config` of a config.json, or from a whole hf_quant_config.json."""
        try:
            method = config.get("quant_method") or (config.get("producer") or {}).get("name")
            if method is None and "quant_algo" in config.get("quantization", config):
                method = "modelopt"
            if method not in _READERS:
                raise ValueError(f"load: quant_method must be one of {', '.join(_READERS)}, got {method!r}")
            return replace(_READERS[method](config), model_type=model_type)
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"load: the quantization config is malformed: {error!r}") from error


def _whole(number: object) -> int:
    """Editors and scripts also write 128 as "128" or 128.0."""
    if not (match := re.fullmatch(r"\s*(\d{1,9})(\.0*)?\s*", str(number))):
        raise ValueError(f"load: each size in the quantization config must be a whole number, got {number!r:.80}")
    return int(match[1])


def _modelopt_scheme(entry: Config, owner: str) -> Scheme:
    algorithm = str(entry.get("quant_algo")).upper()
    if algorithm not in _MODELOPT_ALGORITHMS:
        known = ", ".join(_MODELOPT_ALGORITHMS)
        raise ValueError(f"load: the quant_algo of {owner} must be one of {known}, got {algorithm}")
    size = _whole(entry.get("group_size") or 128) if algorithm in ("FP8_PB_WO", "W4A8_NVFP4_FP8") else 0
    blocks = {"FP8_PB_WO": (size, size), "W4A8_NVFP4_FP8": (1, size)}
    return _MODELOPT_ALGORITHMS[algorithm]._replace(block=blocks.get(algorithm))


def _modelopt(config: Config) -> Convention:
    config = config.get("quantization", config)
    if config.get("quant_algo") not in (None, "MIXED_PRECISION"):
        scheme = _modelopt_scheme(config, "the checkpoint")
        return Convention("modelopt", lambda module: scheme)
    schemes = {name: _modelopt_scheme(entry, name) for name, entry in (config.get("quantized_layers") or {}).items()}

    def nearest(module: str) -> Scheme | None:  # One entry may stand for all the experts of a layer.
        while module and module not in schemes:
            module = module.rpartition(".")[0]
        return schemes.get(module)

    return Convention("modelopt", nearest)


def _group_scheme(group: Config) -> Scheme:
    weights, x = group.get("weights") or {}, group.get("input_activations") or {}
    block = weights.get("block_structure") or (
        weights.get("group_size") not in (None, 0, -1) and (1, weights["group_size"])
    )
    block = tuple(map(_whole, block.split("x") if isinstance(block, str) else block)) if block else None
    formats = {(4, 16): "nvfp4", (4, 32): "mxfp4", (8, 32): "mxfp8"}
    activations = None
    if x.get("type") == "float":
        bits, size = _whole(x["num_bits"]), x.get("group_size")
        size = 0 if size in (None, -1) else _whole(size)
        activations = formats.get((bits, size), "fp8_1x128" if bits == 8 else None)
    return Scheme(activations, activations == "nvfp4" and x.get("dynamic") is not True, block)


def _compressed_tensors(config: Config) -> Convention:
    for name, transform in ((config.get("transform_config") or {}).get("config_groups") or {}).items():
        if any(not use["location"].startswith("weight_") for use in transform["apply"]):
            raise ValueError(f"load: the transform {name} rotates activations at run time, which is not supported")
    groups = (config.get("config_groups") or {}).values()
    schemes = {target: _group_scheme(group) for group in groups for target in group["targets"]}
    patterns = [(matcher(target[3:]), schemes[target]) for target in sorted(schemes) if target.startswith("re:")]
    distinct = set(schemes.values())  # With only one, it does not matter which class or renamed module it targets.
    if len(distinct) == 1:
        return Convention("compressed-tensors", lambda module: next(iter(distinct)))

    def matching(module: str) -> Scheme | None:  # A name outranks a pattern, and a pattern a class.
        matches = (scheme for is_target, scheme in patterns if is_target(module))
        return schemes.get(module) or next(matches, schemes.get("Linear"))

    return Convention("compressed-tensors", matching)


def _deepseek(config: Config) -> Convention:
    block = config.get("weight_block_size", (128, 128))
    block = (1, 32) if config["quant_method"] == "mxfp8" else block and tuple(map(_whole, block))
    scheme = Scheme("mxfp8" if block == (1, 32) else "fp8_1x128", block=block)
    if config.get("moe_quant_algo"):  # ModelOpt has quantized the routed experts again.
        experts = _modelopt_scheme({"quant_algo": config["moe_quant_algo"]}, "the experts")
        return Convention("deepseek", lambda module: experts if ".experts." in module else scheme)
    return Convention("deepseek", lambda module: scheme)


_READERS: dict[str, Callable[[Config], Convention]] = {
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda config: Convention("gpt-oss"),
    "fp8": _deepseek,
    "mxfp8": _deepseek,
}


def _comfy_scheme(module: str, mark: object) -> Scheme:
    if not isinstance(mark, dict) or str(mark.get("format")) not in _COMFY_ACTIVATIONS:
        raise ValueError(f"load: the format of {module} must be one of {', '.join(_COMFY_ACTIVATIONS)}, got {mark}")
    if extras := [key for key, value in mark.items() if value and key not in _COMFY_KEYS]:
        raise ValueError(f"load: {module} is marked with {', '.join(extras)}, which is not supported")
    return Scheme(None if mark.get("full_precision_matrix_mult") else _COMFY_ACTIVATIONS[mark["format"]])


def _object(value: object, name: str) -> Config:
    if value and not isinstance(value, Mapping):
        raise ValueError(f"load: {name} must be a JSON object, got {type(value).__name__}")
    return value if isinstance(value, Mapping) else {}


def _read_mark(files: Files, name: str) -> Config:
    require_at_most(LONGEST_MARK, "bytes", name, files.headers[name].nbytes)
    return parse_object(bytes(files[name].flatten().view(torch.uint8).tolist()), name)


def _declared(files: Files, config: Config) -> Convention:
    """What the files say of themselves outranks what lies beside them."""
    marks: Config = {
        name.rpartition(".")[0]: _read_mark(files, name) for name in files if name.rpartition(".")[2] == "comfy_quant"
    }
    if marks:
        return Convention("comfyui", {module: _comfy_scheme(module, mark) for module, mark in marks.items()}.get)
    if header := files.metadata.get("quantization_config"):
        found = Convention.from_config(parse_object(header, "the header's quantization_config"))
        # ModelOpt writes this key when it has reworked the file, and does not record whether it swizzled the scales.
        return replace(found, name=None) if found.name == "modelopt" else found
    if header := files.metadata.get("_quantization_metadata"):  # Written for both orders of nibbles.
        subject = "the header's _quantization_metadata"
        marks = _object(parse_object(header, subject).get("layers"), f"the layers in {subject}")
        return Convention(None, {module: _comfy_scheme(module, mark) for module, mark in marks.items()}.get)

    text_config = _object(config.get("text_config"), "text_config in config.json")
    given = config.get("quantization_config") or text_config.get("quantization_config")
    declared = _object(given or config.get("compression_config"), "the quantization config")
    if declared.get("quant_method") in (None, "modelopt"):
        declared = files.read_json("hf_quant_config.json") or declared
    return Convention.from_config(declared) if declared else Convention()


def detect(files: Files, config: Config, name: str | None) -> Convention:
    """The convention of `files`, whose config.json is `config`. A `name` outranks the one that they declare."""
    if name is not None and name not in CONVENTIONS:
        raise ValueError(f"load: convention must be one of {', '.join(CONVENTIONS)}, got {name!r}")
    found = replace(_declared(files, config), model_type=config.get("model_type"))
    if name == "gpt-oss":
        return replace(found, name=name, model_type="gpt_oss")
    if name is not None:
        return replace(found, name=name, block=(128, 128))
    if found.name is None and any(tensor.endswith(".mlp.mlp1_weight.blocks") for tensor in files):
        return replace(found, name="gpt-oss")  # Its original files declare nothing.
    return found
