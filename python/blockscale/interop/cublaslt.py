"""Lists, checks and runs cuBLASLt's algorithms for a block-scaled product; docs/cublaslt.md has the layouts.

Where cuBLASLt cannot take a product, the entries are blockscale's own kernels, which have negative ids.
"""

import builtins
import zlib
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._checks import refuse_type
from .._formats import DTYPES, ceil_div
from .._native import BUILD, QUANTIZED, native
from .._operands import handed, new_workspace, written
from ._calls import BYTE, FORMAT, LINEAR, SWIZZLED, TILE_COLUMNS, TILE_ROWS, _operator, _renamed, refuse, shape_of

__all__ = ["build_info", "check", "enumerate", "run"]

Entry = dict[str, Any]

_DEFAULTS = {
    "tile_id": 0,
    "stages_id": 0,
    "split_k": 1,
    "reduction_scheme": 0,
    "custom_option": 0,
    "cta_swizzle": 0,
    "inner_shape": 0,
    "cluster_shape": 0,
}
_KEYS = ("algorithm_id", *_DEFAULTS)
_NOT_SUPPORTED = 15  # a cublasStatus_t
_WORDS = (
    "x=activation_qdata x.data=activation_qdata x.scales=activation_block_scale "
    "w=weight_qdata w.data=weight_qdata w.scales=weight_block_scale out=output aux=beta "
    "max_workspace_bytes=max_workspace count=requested_count"
)
_ENUMERATE, _CHECK, _RUN = (f"cublaslt.{call} {_WORDS}" for call in ("enumerate", "check", "run"))

# For each format of the weight: that of the activations, and the bytes of codes under a swizzled scale.
_PARTNERS = {
    "nvfp4": ("nvfp4", 8),
    "mxfp8": ("mxfp8", 32),
    "fp8_1x128": ("fp8_1x128", 0),
    "fp8_128x128": ("fp8_1x128", 0),
}
_IS_BUILT = native.implements_function("cublaslt_run")
_run = native.cublaslt_run if _IS_BUILT else None
_linear = native.linear
# result + beta * output, but as in BLAS an output that meets a beta of zero counts for nothing, even if it is NaN.
_ACCUMULATE = native.compile_epilogue("result", "aux", 0, "aux", 1, "multiply", 1, 2, "keep_if", 3, 2, "add", 0, 4)

_own_names: dict[int, str] = {}
_packed_configs: dict[tuple[Any, ...], tuple[int, ...]] = {}


def _operand(names: str, side: str, data: Tensor, scales: Tensor, format: str, block: int) -> tuple[Any, ...]:
    rows, columns = shape_of(names, side + "_qdata", data, 2, 2)
    if data.dtype is not BYTE and data.dtype is not DTYPES[format].data:
        refuse_type(names.split()[0], side + "_qdata", f"{BYTE} or {DTYPES[format].data}", data.dtype)
    if not isinstance(scales, Tensor):
        refuse_type(names.split()[0], side + "_block_scale", "a tensor", scales)
    if not block:
        return QUANTIZED, data, scales, FORMAT[format], None, LINEAR, None
    if scales.element_size() != 1:
        refuse_type(names.split()[0], side + "_block_scale", "of a one-byte dtype", scales.dtype)
    needed = ceil_div(rows, TILE_ROWS) * ceil_div(columns, block * TILE_COLUMNS) * TILE_ROWS * TILE_COLUMNS
    if scales.numel() > needed and scales.is_contiguous():
        scales = scales.view(-1)[:needed]
    return QUANTIZED, data, scales, FORMAT[format], None, SWIZZLED, None


def _operands(names: str, x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, format: str) -> tuple[Any, ...]:
    if format not in _PARTNERS:
        refuse(names, "format", f"be one of {', '.join(_PARTNERS)}", repr(format))
    x_format, block = _PARTNERS[format]
    return _operand(names, "activation", x, x_scales, x_format, block) + _operand(
        names, "weight", w, w_scales, format, block
    )


def _pack(names: str, config: Mapping[str, Any]) -> tuple[int, ...]:
    """The id, a bit for each setting that is given, and those settings."""
    if type(config) is not dict and not isinstance(config, Mapping):
        refuse_type(names.split()[0], "config", "a dict", config)
    values: tuple[Any, ...] = tuple(map(config.get, _KEYS))
    try:
        return _packed_configs[values]
    except (KeyError, TypeError):
        pass
    if values[0] is None:
        refuse(names, "config", "have an algorithm_id", f"the keys {list(config)}")
    for key, value in zip(_KEYS, values, strict=True):
        if value is not None and not isinstance(value, Integral):
            refuse_type(names.split()[0], f"config's {key}", "an integer or None", value)
        if value is not None and abs(int(value)) >= 2**32:
            refuse(names, f"config's {key}", "fit 32 bits", value)
    identity, *settings = values
    if identity < 0:  # Our kernels have no settings, so only those that differ from the defaults are kept, as faults.
        settings = [
            None if value == usual else value for value, usual in zip(settings, _DEFAULTS.values(), strict=True)
        ]
    given = sum(1 << bit for bit, value in builtins.enumerate(settings) if value is not None)
    packed = _packed_configs[values] = (int(identity), given, *(int(value) for value in settings if value is not None))
    return packed


def _entry(config: Sequence[int | None], name: str, workspace: int, waves: float, *outcome: Any) -> Entry:
    api_status, state, objection, capabilities = outcome
    return dict(zip(_KEYS, config, strict=True)) | {
        "required_workspace_bytes": workspace,
        "waves": waves,
        "state": state,
        "api_status": api_status,
        "valid": not objection,
        "capabilities": {key: value if isinstance(value, int) else list(value) for key, value in capabilities.items()}
        | {"inner_cluster_shape_capability_note": "No attribute lists the inner or cluster shapes of an algorithm."},
        "name": str(name),
        "objection": str(objection),
    }


def _own_entry(config: Sequence[int | None], name: str, objection: str = "") -> Entry:
    status = _NOT_SUPPORTED if objection else 0
    capabilities = dict.fromkeys(("split_k_support", "reduction_scheme_mask", "cta_swizzle_support"), 0)
    capabilities |= {"custom_option_max": 0, "strided_batch_support": 1, "out_of_place_result_support": 1}
    return _entry(config, name, 0, 0.0, status, status, objection, capabilities | {"tile_ids": [], "stages_ids": []})


def _own_arguments(call: tuple[Any, ...], name: str | None, workspace: Tensor | None = None) -> tuple[Any, ...]:
    """Those of `linear`, from the operands followed by the output, alpha and beta."""
    output, alpha, beta = call[-3:]
    options = (name, None, alpha, None, None, False, False, workspace)
    return (*call[:-2], *options, None, None, 0, None, None, None, _ACCUMULATE, output, beta)


def _own_kernels(call: tuple[Any, ...]) -> dict[int, str]:
    """By id. An id depends only on the kernel's name, so a config can be stored."""
    names = [str(name) for name, *_ in native.survey(*_own_arguments(call, None))[0]]
    kernels = {-1 - (zlib.crc32(name.encode()) >> 1): name for name in names}
    _own_names.update(kernels)
    return kernels


def _own_objection(call: tuple[Any, ...], config: Sequence[int]) -> str:
    if config[0] not in _own_kernels(call):
        return "no kernel of blockscale's with this id can run this product"
    return "blockscale's kernels have no settings but their id" if config[1] else ""


def _objection(call: tuple[Any, ...]) -> str:
    return str(native.cublaslt_objection(*call)) if _IS_BUILT else "this build has no cuBLASLt"


def _question(names: str, x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, format: str) -> tuple[Any, ...]:
    """A call like that of `run`. Its output, alpha and beta are never touched."""
    operands = _operands(names, x, x_scales, w, w_scales, format)
    output = torch.empty((len(x), len(w)), dtype=torch.bfloat16, device=w.device)
    return (*operands, output, *torch.empty(2, dtype=torch.float32, device=w.device))


def enumerate(
    activation_qdata: Tensor,
    activation_block_scale: Tensor,
    weight_qdata: Tensor,
    weight_block_scale: Tensor,
    max_workspace: int,
    requested_count: int,
    *,
    format: str = "nvfp4",
) -> list[Entry]:
    """Up to `requested_count` algorithms, the most promising first. Each entry is a config for `check` and `run`."""
    for name, value, least in (("max_workspace", max_workspace, 0), ("requested_count", requested_count, 1)):
        if not isinstance(value, Integral):
            refuse_type("cublaslt.enumerate", name, "an integer", value)
        if not least <= value < 2**63:
            refuse(_ENUMERATE, name, f"be from {least} to 2^63 - 1", value)
    call = _question(_ENUMERATE, activation_qdata, activation_block_scale, weight_qdata, weight_block_scale, format)
    try:
        found = [] if _objection(call) else native.cublaslt_heuristics(*call, int(max_workspace), int(requested_count))
        if len(found):
            return [_entry(*fields) for fields in found]
        kernels = list(_own_kernels(call).items())[:requested_count]
    except (TypeError, ValueError) as error:
        raise _renamed(error, _ENUMERATE) from None
    return [_own_entry((identity, *_DEFAULTS.values()), name) for identity, name in kernels]


def check(
    activation_qdata: Tensor,
    activation_block_scale: Tensor,
    weight_qdata: Tensor,
    weight_block_scale: Tensor,
    config: Mapping[str, Any],
    *,
    format: str = "nvfp4",
) -> Entry:
    """The entry for `config`, which needs only an `algorithm_id`. If it is not `valid`, its `objection` says why."""
    packed = _pack(_CHECK, config)
    call = _question(_CHECK, activation_qdata, activation_block_scale, weight_qdata, weight_block_scale, format)
    try:
        if packed[0] < 0:
            objection = _own_objection(call, packed)
        elif reason := _objection(call):
            objection = f"cuBLASLt cannot run this product: {reason}"
        else:
            return _entry(*native.cublaslt_check(*call, *packed))
    except (TypeError, ValueError) as error:
        raise _renamed(error, _CHECK) from None
    settings = (usual if config.get(key) is None else config[key] for key, usual in _DEFAULTS.items())
    return _own_entry((packed[0], *settings), _own_names.get(packed[0], ""), objection)


def run(
    activation_qdata: Tensor,
    activation_block_scale: Tensor,
    weight_qdata: Tensor,
    weight_block_scale: Tensor,
    alpha: Tensor,
    beta: Tensor,
    output: Tensor,
    workspace: Tensor,
    config: Mapping[str, Any],
    *,
    format: str = "nvfp4",
) -> None:
    """`output = alpha * activations @ weight.T + beta * output`, with the algorithm that `config` describes."""
    operands = (activation_qdata, activation_block_scale, weight_qdata, weight_block_scale)
    _matmul(_RUN, *operands, alpha, beta, output, workspace, _pack(_RUN, config), format)


def _refuse_buffers(alpha: Tensor, beta: Tensor, output: Tensor, workspace: Tensor) -> None:
    for name, tensor, dtype in (
        ("alpha", alpha, torch.float32),
        ("beta", beta, torch.float32),
        ("output", output, torch.bfloat16),
        ("workspace", workspace, BYTE),
    ):
        if not isinstance(tensor, Tensor) or tensor.dtype is not dtype:
            refuse_type("cublaslt.run", name, f"a tensor of {dtype}", getattr(tensor, "dtype", tensor))
    refuse(_RUN, "beta", "be one value", f"shape {list(beta.shape)}")


@_operator("output", "workspace", codes=(2, 4))
def _matmul(
    names: str,
    x: Tensor,
    x_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    alpha: Tensor,
    beta: Tensor,
    output: Tensor,
    workspace: Tensor,
    config: Sequence[int],
    format: str,
) -> None:
    try:
        is_right = alpha.dtype is beta.dtype is torch.float32 and beta.numel() == 1
        is_right = is_right and output.dtype is torch.bfloat16 and workspace.dtype is BYTE
    except AttributeError:
        is_right = False
    if not is_right:
        _refuse_buffers(alpha, beta, output, workspace)
    if alpha.requires_grad or beta.requires_grad or output.requires_grad:
        for name, tensor in (("alpha", alpha), ("beta", beta), ("output", output)):
            handed("cublaslt.run", name, tensor)
    call = (*_operands(names, x, x_scales, w, w_scales, format), output, alpha, beta if beta.ndim < 3 else beta.view(1))
    if config[0] >= 0:
        if _run is None:
            refuse(names, "config", "come from enumerate, as this build has no cuBLASLt", f"the id {config[0]}")
        _run(*call, workspace, *config)
    else:
        if (config[1] or config[0] not in _own_names) and (objection := _own_objection(call, config)):
            if not output.numel():
                return
            refuse(names, "config", "be valid for this product", f"the id {config[0]}, and {objection}")
        name = _own_names[config[0]]
        if needed := _linear(*_own_arguments(call, name)):
            fits = workspace.numel() >= needed and workspace.data_ptr() % 16 == 0
            _linear(*_own_arguments(call, name, workspace if fits else new_workspace(needed, w.device)))
    written(output, output)


def build_info() -> dict[str, Any]:
    """The versions that the library was built with and has loaded. Each is zero if there is none."""
    major, minor, *_ = (BUILD.cuda or "0.0").split(".")
    cublas, loaded = native.cublaslt_build_info()[1:] if _IS_BUILT else (0, 0)
    return {
        "cuda_version": int(major) * 1000 + int(minor) * 10,
        "cublas_version": cublas,
        "stream_k_public_control": False,
        "stream_k_note": "No documented attribute selects Stream-K. A negative split_k is cuBLASLt's own.",
        "loaded_cublas_version": loaded,
    }
