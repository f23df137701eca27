"""SGLang's NVFP4 and blockwise FP8 entry points. docs/interop.md maps them to the native API."""

import os
from collections.abc import Mapping

import torch
from torch import Tensor

from .._checks import refuse_type
from .._formats import NVFP4_LARGEST, ceil_div
from .._native import PLACED, QUANTIZED
from ._calls import (
    BYTE,
    E2M1,
    E4M3,
    FORMAT,
    LINEAR,
    PACKED,
    SWIZZLED,
    TILE_COLUMNS,
    TILE_ROWS,
    is_recorded,
    multiply,
    quantize,
    refuse,
    require_codes,
    shape_of,
)

__all__ = [
    "cutlass_fp4_group_mm",
    "cutlass_scaled_fp4_mm",
    "fp8_blockwise_scaled_mm",
    "prewarm_nvfp4_jit_modules",
    "scaled_fp4_experts_quant",
    "scaled_fp4_grouped_quant",
    "scaled_fp4_quant",
    "silu_and_mul_scaled_fp4_experts_quant_packed",
    "silu_and_mul_scaled_fp4_grouped_quant",
    "suggest_nvfp4_global_scale",
]

_NVFP4, _BLOCK = FORMAT["nvfp4"], 16
_DENSE = (QUANTIZED, _NVFP4, SWIZZLED, QUANTIZED, _NVFP4, SWIZZLED)
_GROUPED = (PLACED, _NVFP4, PACKED, QUANTIZED, _NVFP4, SWIZZLED)
_BLOCKWISE = (QUANTIZED, FORMAT["fp8_1x128"], LINEAR, QUANTIZED, FORMAT["fp8_128x128"], LINEAR)
_QUANTIZER = (
    " x=input_tensor gate=input_tensor q.tensor_scale=input_global_scale tensor_scale=input_global_scale"
    " q.offsets=expert_offsets offsets=expert_offsets rows=expert_map counts=mask"
    " q.scale_offsets=blockscale_offsets scale_offsets=blockscale_offsets"
)


def prewarm_nvfp4_jit_modules(*, include_expert_quant: bool = False, include_blockwise_moe: bool = False) -> None:
    """Has nothing to do: every kernel is compiled before the package is installed."""


def suggest_nvfp4_global_scale(x: Tensor) -> Tensor:
    """The global scale that maps the largest magnitude of `x` to the largest code at the largest block scale."""
    return float(NVFP4_LARGEST) / x.abs().max().float()


def fp8_blockwise_scaled_mm(
    mat_a: Tensor, mat_b: Tensor, scales_a: Tensor, scales_b: Tensor, out_dtype: torch.dtype
) -> Tensor:
    """`[M, K] @ [K, N]` in E4M3, with fp32 scales of `[M, K/128]` and `[K/128, N/128]`."""
    names = "fp8_blockwise_scaled_mm x=mat_a x.scales=scales_a w=mat_b.T w.scales=scales_b.T out=out_dtype"
    m, n = shape_of(names, "mat_a", mat_a, 2, 2)[0], shape_of(names, "mat_b", mat_b, 2, 2)[1]
    require_codes(names, "mat_a", mat_a, E4M3)
    require_codes(names, "mat_b", mat_b, E4M3)
    x_scales, w_scales = _fp32_scales(names, "scales_a", scales_a), _fp32_scales(names, "scales_b", scales_b)
    out = mat_a.new_empty(m, n, dtype=out_dtype)
    multiply(names, _BLOCKWISE, mat_a, x_scales, mat_b.t(), w_scales.t(), out, None, None, (), (), ())
    return out


def cutlass_scaled_fp4_mm(
    a: Tensor, b: Tensor, block_scale_a: Tensor, block_scale_b: Tensor, alpha: Tensor, out_dtype: torch.dtype
) -> Tensor:
    """`alpha * a @ b.T` for NVFP4 codes of `[M, K/2]` and `[N, K/2]`, with swizzled scales."""
    names = "cutlass_scaled_fp4_mm x=a x.scales=block_scale_a w=b w.scales=block_scale_b out=out_dtype"
    m, n = shape_of(names, "a", a, 2, 2)[0], shape_of(names, "b", b, 2, 2)[0]
    require_codes(names, "a", a, E2M1)
    require_codes(names, "b", b, E2M1)
    require_codes(names, "block_scale_a", block_scale_a, E4M3)
    require_codes(names, "block_scale_b", block_scale_b, E4M3)
    out = a.new_empty(m, n, dtype=out_dtype)
    multiply(names, _DENSE, a, block_scale_a, b, block_scale_b, out, alpha, None, (), (), ())
    return out


def cutlass_fp4_group_mm(
    a_fp4: Tensor,
    b_fp4: Tensor,
    a_blockscale: Tensor,
    b_blockscale: Tensor,
    alphas: Tensor,
    out_dtype: torch.dtype,
    params: Mapping[str, Tensor],
) -> Tensor:
    """`alphas[e] * a @ b[e].T` for each expert's rows of `[T, K/2]`. Rows of no expert are not written.

    `params` holds `expert_offsets` and `blockscale_offsets`, both `[E]`, and `problem_sizes`, `[E, 3]`.
    """
    names = (
        "cutlass_fp4_group_mm x=a_fp4 x.scales=a_blockscale w=b_fp4 w.scales=b_blockscale out=out_dtype alpha=alphas"
        " x.offsets=expert_offsets offsets=expert_offsets counts=problem_sizes x.scale_offsets=blockscale_offsets"
        " scale_offsets=blockscale_offsets"
    )
    rows, half_k = shape_of(names, "a_fp4", a_fp4, 2, 2)
    experts, n, _ = shape_of(names, "b_fp4", b_fp4, 3, 3)
    require_codes(names, "a_fp4", a_fp4, E2M1)
    require_codes(names, "b_fp4", b_fp4, E2M1)
    require_codes(names, "a_blockscale", a_blockscale, E4M3)
    require_codes(names, "b_blockscale", b_blockscale, E4M3)
    starts, sizes, scale_starts = params["expert_offsets"], params["problem_sizes"], params["blockscale_offsets"]
    if shape_of(names, "problem_sizes", sizes) != (experts, 3):
        refuse(names, "problem_sizes", f"have shape [{experts}, 3] for {experts} experts", list(sizes.shape))
    if shape_of(names, "expert_offsets", starts) != (experts,):
        refuse(names, "expert_offsets", f"have shape [{experts}] for {experts} experts", list(starts.shape))
    if sizes.is_cpu and not is_recorded() and any(size[1:] != [n, 2 * half_k] for size in sizes.tolist()):
        refuse(names, "problem_sizes", f"have an N of {n} and a K of {2 * half_k}, as b_fp4 does", sizes.tolist())
    # The library wants room for one expert to have every row. What is added is NaN.
    least = ceil_div(rows, TILE_ROWS) * TILE_ROWS * _scale_columns(names, "a_fp4", 2 * half_k)
    if (missing := least - a_blockscale.numel()) > 0:
        a_blockscale = torch.nn.functional.pad(a_blockscale.view(BYTE).flatten(), (0, missing), value=0xFF)

    shape_of(names, "alphas", alphas)
    out, alphas = a_fp4.new_empty(rows, n, dtype=out_dtype), alphas.reshape(-1, 1, 1)
    placement = scale_starts, sizes.select(1, 0)
    multiply(names, _GROUPED, a_fp4, a_blockscale, b_fp4, b_blockscale, out, alphas, starts, (), (), placement)
    return out


def scaled_fp4_quant(input: Tensor, input_global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of `[..., K]` as `[M, K/2]`, and swizzled scales. A value is code * scale / `input_global_scale`."""
    names = "scaled_fp4_quant x=input q.tensor_scale=input_global_scale tensor_scale=input_global_scale"
    shape = shape_of(names, "input", input, 1)
    x = input if len(shape) == 2 else input.reshape(shape[:-1].numel(), shape[-1])
    rows, k = x.shape
    scales = x.new_empty((ceil_div(rows, TILE_ROWS) * TILE_ROWS, _scale_columns(names, "input", k)), dtype=BYTE)
    data = x.new_empty((rows, k // 2), dtype=BYTE)
    scale = _tensor_scale(names, input_global_scale, 1)
    quantize(names, x, None, data, scales, _NVFP4, SWIZZLED, "default", scale, None, None, None, None)
    return data, scales.view(E4M3)


def scaled_fp4_experts_quant(
    input_tensor: Tensor,
    input_global_scale: Tensor,
    expert_offsets: Tensor,
    blockscale_offsets: Tensor,
    topk: int,
    expert_map: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantizes `[T, K]`, or its rows `expert_map`, for `cutlass_fp4_group_mm`. Both offsets are `[E + 1]`."""
    names = "scaled_fp4_experts_quant" + _QUANTIZER
    shape_of(names, "input_tensor", input_tensor, 2, 2)
    return _quantize_packed(
        names, input_tensor, None, input_global_scale, expert_offsets, blockscale_offsets, topk, expert_map
    )


def silu_and_mul_scaled_fp4_experts_quant_packed(
    input_tensor: Tensor,
    input_global_scale: Tensor,
    expert_offsets: Tensor,
    blockscale_offsets: Tensor,
    topk: int,
    expert_map: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`scaled_fp4_experts_quant` of `silu(gate) * up`, from `[T, 2K]` with the gate first."""
    names = "silu_and_mul_scaled_fp4_experts_quant_packed" + _QUANTIZER
    gate, up = _halves(names, input_tensor, 2)
    return _quantize_packed(names, gate, up, input_global_scale, expert_offsets, blockscale_offsets, topk, expert_map)


def scaled_fp4_grouped_quant(input_tensor: Tensor, input_global_scale: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes the first `mask[l]` rows of each matrix of `[L, M, K]`.

    Returns codes viewed as `[M, K/2, L]`, and swizzled scales viewed as `[32, 4, M/128, 4, K/64, L]`.
    """
    names = "scaled_fp4_grouped_quant" + _QUANTIZER
    shape_of(names, "input_tensor", input_tensor, 3, 3)
    return _quantize_masked(names, input_tensor, None, input_global_scale, mask)


def silu_and_mul_scaled_fp4_grouped_quant(
    input_tensor: Tensor, input_global_scale: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    """`scaled_fp4_grouped_quant` of `silu(gate) * up`, from `[L, M, 2K]` with the gate first."""
    names = "silu_and_mul_scaled_fp4_grouped_quant" + _QUANTIZER
    gate, up = _halves(names, input_tensor, 3)
    return _quantize_masked(names, gate, up, input_global_scale, mask)


def _quantize_packed(
    names: str,
    x: Tensor,
    up: Tensor | None,
    global_scale: Tensor,
    offsets: Tensor,
    scale_offsets: Tensor,
    topk: int,
    gather: Tensor | None,
) -> tuple[Tensor, Tensor]:
    rows, k = x.shape
    if gather is not None:
        rows = rows * topk
        if shape_of(names, "expert_map", gather) != (rows,):
            refuse(names, "expert_map", f"have shape [{rows}], topk for each row", list(gather.shape))
    experts = shape_of(names, "expert_offsets", offsets, 1, 1)[0] - 1
    shape_of(names, "blockscale_offsets", scale_offsets)
    capacity = max(int(os.environ.get("MODELOPT_MAX_TOKENS_PER_EXPERT", 65536)) * topk, _packed_rows(rows, experts))
    scales = x.new_empty((capacity, _scale_columns(names, "input_tensor", k)), dtype=BYTE)
    data = x.new_empty((rows, k // 2), dtype=BYTE)
    scale = _tensor_scale(names, global_scale, experts)
    quantize(names, x, up, data, scales, _NVFP4, PACKED, "default", scale, offsets, None, gather, scale_offsets)
    return data, scales.view(E4M3)


def _quantize_masked(
    names: str, x: Tensor, up: Tensor | None, global_scale: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor]:
    batch, rows, k = x.shape
    shape_of(names, "mask", mask)
    tiles = ceil_div(rows, TILE_ROWS), _scale_columns(names, "input_tensor", k) // TILE_COLUMNS
    scales = x.new_empty((batch, *tiles, 32, 4, 4), dtype=BYTE)
    data = x.new_empty((batch, rows, k // 2), dtype=BYTE)
    scale = _tensor_scale(names, global_scale, batch)
    quantize(names, x, up, data, scales, _NVFP4, SWIZZLED, "default", scale, None, mask, None, None)
    return data.permute(1, 2, 0), scales.view(E4M3).permute(3, 4, 1, 5, 2, 0)


def _fp32_scales(names: str, name: str, scales: Tensor) -> Tensor:
    if getattr(scales, "dtype", None) is not torch.float32:
        refuse_type(names.split()[0], name, "float32", getattr(scales, "dtype", scales))
    if scales.ndim != 2:
        refuse(names, name, "have 2 axes", f"shape {list(scales.shape)}")
    return scales.resolve_neg()


def _halves(names: str, x: Tensor, axes: int) -> tuple[Tensor, ...]:
    if shape_of(names, "input_tensor", x, axes, axes)[-1] % (2 * _BLOCK):
        refuse(names, "input_tensor", f"have a last axis that is a multiple of {2 * _BLOCK}", f"shape {list(x.shape)}")
    return x.chunk(2, -1)


def _tensor_scale(names: str, global_scale: Tensor, groups: int) -> Tensor:
    """A global scale divides, and the library's multiplies."""
    shape = shape_of(names, "input_global_scale", global_scale)
    if shape.numel() == 1:
        return global_scale.reciprocal()
    if shape.numel() != groups:
        refuse(names, "input_global_scale", f"hold {groups} value{'s' * (groups != 1)}", f"shape {list(shape)}")
    return global_scale.reciprocal().reshape(-1, 1, 1)


def _scale_columns(names: str, name: str, k: int) -> int:
    if k % _BLOCK:
        refuse(names, name, f"have a K that is a multiple of {_BLOCK}", k)
    return ceil_div(k, _BLOCK * TILE_COLUMNS) * TILE_COLUMNS


def _packed_rows(rows: int, experts: int) -> int:
    """The most rows of scales that any routing can fill."""
    return TILE_ROWS * min(ceil_div(rows, TILE_ROWS) + experts - 1, rows)
