"""Random operands in quack's layouts, each with its values in fp32. `device` is by default the GPU, if there is one."""

# The arguments have quack's names.
# ruff: noqa: E741

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ..._formats import DTYPES, ceil_div, layout_id
from ..._quantized import empty
from .._calls import BYTE, E2M1, E4M3, E8M0, FORMAT, quantize, refuse
from ._dtypes import FP4_E2M1FN_VALUES, Numeric, format_of, torch_dtype_for_cutlass
from ._scales import pack_scale_2d_to_blocked_contig, tiled_shape

Device = torch.device | str | None


def _device(device: Device) -> torch.device:
    return torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")


def _batch_last(tensor: Tensor, is_row_major: bool = True) -> Tensor:
    """`[L, rows, K]` as `[rows, K, L]`, with a stride of one along K or else along the rows."""
    return (tensor if is_row_major else tensor.mT.contiguous().mT).permute(1, 2, 0)


def _require_k_major(call: str, name: str, is_k_major: bool, dtype: torch.dtype) -> None:
    if dtype == E2M1 and not is_k_major:
        refuse(call, name, "leave FP4 codes contiguous along K", "the other order")


def _quantized(
    call: str, x: Tensor, format: str, layout: str = "swizzled", offsets: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The values, the codes and the tiles of scales. Tiles that no group uses are zeros."""
    q = empty(x.shape, format, x.device, None, layout, offsets)
    data, scales = q.data.view(BYTE), q.scales.view(BYTE).zero_()
    rounding = "torchao" if format == "nvfp4" else "floor"
    quantize(call, x, None, data, scales, FORMAT[format], layout_id(layout), rounding, None, offsets, None, None, None)
    tiles = tiled_shape(len(x) if x.dim() == 3 else 1, *scales.shape[-2:])
    return q.dequantize(), data.view(DTYPES[format].data), q.scales.view(tiles)


def _uniform(shape: tuple[int, ...], bound: float, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).uniform_(-bound, bound)


def _lengths(call: str, name: str, lengths: Sequence[int] | None, each: int, groups: int, step: int) -> list[int]:
    lengths = [each] * groups if lengths is None else list(lengths)
    if groups < 1 or len(lengths) != groups or any(length < 0 or length % step for length in lengths):
        refuse(call, name, f"hold a multiple of {step}, not negative, for each of the {groups} experts", lengths)
    return lengths


def _offsets(lengths: list[int], device: torch.device) -> Tensor:
    return torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32, device=device)


def create_blockscaled_operand_tensor(
    l: int, mode0: int, mode1: int, is_mode0_major: bool, dtype: Numeric, *, init: str = "normal", device: Device = None
) -> tuple[Tensor | None, Tensor]:
    """The values and codes of an operand of `[mode0, mode1, l]`, with no scales. `init="empty"` gives no values."""
    call, dtype, device = "create_blockscaled_operand_tensor", torch_dtype_for_cutlass(dtype), _device(device)
    if init not in ("normal", "empty"):
        refuse(call, "init", "be 'normal' or 'empty'", repr(init))
    _require_k_major(call, "is_mode0_major", not is_mode0_major, dtype)
    if dtype == E2M1:
        codes = torch.zeros(l, mode0, 2 * ceil_div(mode1, 2), dtype=BYTE, device=device)
        if init == "normal":
            codes[..., :mode1].random_(16).masked_fill_(codes[..., :mode1] == 8, 0)  # 8 is minus zero.
        values = _batch_last(torch.tensor(FP4_E2M1FN_VALUES, device=device)[codes[..., :mode1].long()])
        tensor = _batch_last(codes[..., ::2] | codes[..., 1::2] << 4).view(E2M1)
    else:
        floats = _batch_last(torch.empty(l, mode0, mode1, device=device), not is_mode0_major)
        if init == "normal":
            floats.normal_(std=mode1**-0.5)
        tensor = floats.to(dtype)
        values = tensor.to(torch.float32, copy=True)
    return values if init == "normal" else None, tensor


def create_blockscaled_scale_tensor(
    l: int, mn: int, k: int, sf_vec_size: int, dtype: Numeric, *, device: Device = None
) -> tuple[Tensor, Tensor]:
    """Each element's scale as `[mn, k, l]`, and the tiles. Scales are 1 or 2 in E8M0, and else 1, 2 or 3."""
    dtype = torch_dtype_for_cutlass(dtype)
    blocks = torch.randint(1, 3 if dtype == E8M0 else 4, (l, mn, ceil_div(k, sf_vec_size)), device=_device(device))
    values = blocks.float().repeat_interleave(sf_vec_size, -1)[..., :k]
    return _batch_last(values), pack_scale_2d_to_blocked_contig(blocks.float().to(dtype))


def create_blockscaled_operand_quantized(
    l: int,
    mn: int,
    k: int,
    is_mn_major: bool,
    sf_vec_size: int = 32,
    ab_dtype: Numeric = E4M3,
    sf_dtype: Numeric = E8M0,
    *,
    randn_std: float | None = None,
    device: Device = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Quantizes Gaussian data. Returns its values and its codes, with the batch last, and its tiles of scales."""
    call = "create_blockscaled_operand_quantized"
    format = format_of(call, ab_dtype, sf_dtype, sf_vec_size)
    _require_k_major(call, "is_mn_major", not is_mn_major, DTYPES[format].data)
    x = torch.randn(l, mn, k, dtype=torch.bfloat16, device=_device(device))
    values, data, scales = _quantized(call, x * (k**-0.5 if randn_std is None else randn_std), format)
    return _batch_last(values).contiguous(), _batch_last(data, not is_mn_major), scales


def create_blockscaled_varlen_m_operands(
    num_experts: int,
    m_per: int,
    n: int,
    k: int,
    sf_vec_size: int,
    ab_dtype: Numeric = E4M3,
    sf_dtype: Numeric = E8M0,
    *,
    randn_std: float | None = None,
    seqlens_m: Sequence[int] | None = None,
    b_major: str = "k",
    device: Device = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Groups of rows: the values `[T, k]` and `[E, n, k]`, codes `[T, k]` and `[n, k, E]`, scales and `cu_seqlens`."""
    call, device = "create_blockscaled_varlen_m_operands", _device(device)
    format = format_of(call, ab_dtype, sf_dtype, sf_vec_size)
    if b_major not in ("k", "n"):
        refuse(call, "b_major", "be 'k' or 'n'", repr(b_major))
    _require_k_major(call, "b_major", b_major == "k", DTYPES[format].data)
    lengths = _lengths(call, "seqlens_m", seqlens_m, m_per, num_experts, 1)
    offsets, bound = _offsets(lengths, device), k**-0.5 if randn_std is None else randn_std
    x, w = _uniform((sum(lengths), k), bound, device), _uniform((num_experts, n, k), bound, device)
    a_values, a, a_scales = _quantized(call, x, format, "swizzled_spaced", offsets)
    b_values, b, b_scales = _quantized(call, w, format)
    return a_values, b_values, a, _batch_last(b, b_major == "k"), a_scales, b_scales, offsets


def create_blockscaled_varlen_k_operands(
    num_experts: int,
    k_per: int,
    m: int,
    n: int,
    sf_vec_size: int,
    ab_dtype: Numeric = E4M3,
    sf_dtype: Numeric = E8M0,
    *,
    randn_std: float | None = None,
    seqlens_k: Sequence[int] | None = None,
    device: Device = None,
) -> tuple[list[Tensor], list[Tensor], Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Groups along K: each group's values, column-major codes `[m, T]` and `[n, T]`, scales and `cu_seqlens`."""
    call, device = "create_blockscaled_varlen_k_operands", _device(device)
    format = format_of(call, ab_dtype, sf_dtype, sf_vec_size, along_k=True)
    lengths = _lengths(call, "seqlens_k", seqlens_k, k_per, num_experts, sf_vec_size)
    offsets, bound = _offsets(lengths, device), max(*lengths, 1) ** -0.5 if randn_std is None else randn_std

    def operand(rows: int) -> tuple[list[Tensor], Tensor, Tensor]:
        x = _uniform((rows, sum(lengths)), bound, device)
        values, data, scales = _quantized(call, x, format, "swizzled_spaced_k", offsets)
        return [group.contiguous() for group in values.split(lengths, 1)], data.T.contiguous().T, scales

    (a_values, a, a_scales), (b_values, b, b_scales) = operand(m), operand(n)
    return a_values, b_values, a, b, a_scales, b_scales, offsets


def blockscaled_gemm_reference(a_ref: Tensor, b_ref: Tensor, sfa_ref: Tensor, sfb_ref: Tensor) -> Tensor:
    """`[M, N, L]` from torch, given the values of the codes and each element's scale."""
    return _batch_last((a_ref * sfa_ref).permute(2, 0, 1) @ (b_ref * sfb_ref).permute(2, 1, 0))
