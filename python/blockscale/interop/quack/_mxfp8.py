"""quack's MXFP8 interface, in which A is `[M, K]` and B is `[K, N]`, each with or without a batch axis.

`mma_tiler_mn` and `cluster_shape_mn` tune a Blackwell kernel and change no result. The planner chooses in their place.
"""

import torch
from torch import Tensor

from ..._native import QUANTIZED
from ..._operands import GradientWanted
from ..._quantized import QuantizedTensor
from .._calls import BYTE, E4M3, E8M0, FORMAT, LINEAR, multiply, quantize, refuse, require_codes, shape_of

Pair = tuple[int, int] | None
Operands = tuple[Tensor, Tensor, Tensor, Tensor]

_MXFP8, _BLOCK = FORMAT["mxfp8"], 32
_KINDS = (QUANTIZED, _MXFP8, LINEAR, QUANTIZED, _MXFP8, LINEAR)
_WORDS = " x=A x.scales=A_scale w=B.mT w.scales=B_scale.mT"


def _operands(names: str, A: Tensor, B: Tensor, A_scale: Tensor, B_scale: Tensor) -> Operands:
    try:
        is_usual = A.dtype is B.dtype is E4M3 and A_scale.dtype is B_scale.dtype is E8M0
        is_usual = is_usual and 2 <= A.ndim == B.ndim == B_scale.ndim <= 3
    except AttributeError:
        is_usual = False
    if not is_usual:
        given = {"A": A, "B": B, "A_scale": A_scale, "B_scale": B_scale}
        for name, tensor in given.items():
            shape_of(names, name, tensor, 2, 3)
            require_codes(names, name, tensor, E8M0 if name.endswith("scale") else E4M3)
    return A, A_scale, B.mT, B_scale.mT


def _multiply(names: str, operands: Operands, out: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    x, x_scales, w, w_scales = operands
    if out is None:
        x_shape, w_shape = x.shape, w.shape
        batch = (w_shape[0],) if len(w_shape) == 3 else (x_shape[0],) if len(x_shape) == 3 else ()
        out = x.new_empty(*batch, x_shape[-2], w_shape[-2], dtype=out_dtype)
    multiply(names, _KINDS, x, x_scales, w, w_scales, out, None, None, (), (), ())
    return out


def _quantize(names: str, name: str, x: Tensor, least_axes: int, most_axes: int) -> tuple[Tensor, Tensor]:
    *rows, k = shape = shape_of(names, name, x, least_axes, most_axes)
    if k % _BLOCK:
        refuse(names, name, f"have a last axis that is a multiple of {_BLOCK}", f"shape {list(shape)}")
    data, scales = x.new_empty(shape, dtype=BYTE), x.new_empty((*rows, k // _BLOCK), dtype=BYTE)
    x = x if len(rows) <= 2 else x.contiguous()
    quantize(names, x, None, data, scales, _MXFP8, LINEAR, "floor", None, None, None, None, None)
    return data, scales


def mxfp8_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and linear scales of `[..., K]`, with `floor` rounding."""
    data, scales = _quantize("mxfp8_quantize", "x", x, 1, 8)
    return data.view(E4M3), scales.view(E8M0)


def mxfp8_gemm(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    mma_tiler_mn: Pair = None,
    cluster_shape_mn: Pair = None,
) -> Tensor:
    """`A @ B`, with scales of `[M, K/32]` and `[K/32, N]`. `out_dtype` counts only if there is no `out`."""
    names = "mxfp8_gemm" + _WORDS
    return _multiply(names, _operands(names, A, B, A_scale, B_scale), out, out_dtype)


def mxfp8_gemm_out(
    A: Tensor,
    B: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    out: Tensor,
    *,
    mma_tiler_mn: Pair = None,
    cluster_shape_mn: Pair = None,
) -> None:
    names = "mxfp8_gemm_out" + _WORDS
    x, x_scales, w, w_scales = _operands(names, A, B, A_scale, B_scale)
    multiply(names, _KINDS, x, x_scales, w, w_scales, out, None, None, (), (), ())


def mxfp8_gemm_quantize(
    A: Tensor,
    B: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    *,
    mma_tiler_mn: Pair = None,
    cluster_shape_mn: Pair = None,
) -> Tensor:
    """`A @ B.mT` after `mxfp8_quantize` of both. Here alone B is `[N, K]`."""
    call = "mxfp8_gemm_quantize"
    operands = *_quantize(call + " x=A", "A", A, 2, 3), *_quantize(call + " x=B", "B", B, 2, 3)
    if A.requires_grad and torch.is_grad_enabled():
        raise GradientWanted.by(call, "A")
    return _multiply(call + " x=A w=B", operands, out, out_dtype)


def mxfp8_gemm_cublas(
    A: Tensor, B: Tensor, A_scale: Tensor, B_scale: Tensor, out_dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """The same as `mxfp8_gemm`, because cuBLAS has no MXFP8 before Blackwell."""
    names = "mxfp8_gemm_cublas" + _WORDS
    return _multiply(names, _operands(names, A, B, A_scale, B_scale), None, out_dtype)


def mxfp8_gemm_ref(
    A: Tensor, B: Tensor, A_scale: Tensor, B_scale: Tensor, out_dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """The same product from torch, of the operands dequantized to fp32."""
    x, x_scales, w, w_scales = _operands("mxfp8_gemm_ref", A, B, A_scale, B_scale)
    left = QuantizedTensor(x.view(BYTE), x_scales.view(BYTE), "mxfp8")
    right = QuantizedTensor(w.view(BYTE), w_scales.view(BYTE), "mxfp8")
    return (left.dequantize() @ right.dequantize().mT).to(out_dtype)
