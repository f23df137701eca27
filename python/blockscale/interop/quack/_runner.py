"""quack's compile hook. Its operands have the batch last: `[M, K, L]` and `[N, K, L]` give `[M, N, L]`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._checks import refuse_type, require_float_dtype
from ..._formats import DTYPES
from ..._native import BATCH_LAST
from .._calls import (
    BYTE,
    E2M1,
    FORMAT,
    SPACED,
    SPACED_K,
    SWIZZLED,
    TILE_COLUMNS,
    multiply,
    refuse,
    require_codes,
    shape_of,
)
from ._dtypes import Numeric, format_of, torch_dtype_for_cutlass
from ._epilogue import Epilogue

_CALL = "compile_blockscaled_gemm_tvm_ffi"
_RUN = "run x=a x.scales=sfa w=b w.scales=sfb a.scales=sfa b.scales=sfb out=d " + " ".join(
    f"{word}=cu_seqlens" for word in ("offsets", "x.offsets", "a.offsets")
)


def _tiles(name: str, scales: Tensor, across: int) -> Tensor:
    """quack follows the strides between tiles, and the library wants none."""
    shape = shape_of(_RUN, name, scales, 4, 4)
    if shape[2] < across or shape[3] != 512:
        refuse(_RUN, name, f"have shape [L, row tiles, {across}, 512]", list(shape))
    return scales.view(BYTE)[:, :, :across].contiguous()


def compile_blockscaled_gemm_tvm_ffi(
    ab_dtype: Numeric,
    sf_dtype: Numeric,
    sf_vec_size: int,
    d_dtype: Numeric,
    mma_tiler_mn: tuple[int, int],
    cluster_shape_mn: tuple[int, int],
    mA: Tensor,
    mB: Tensor,
    mD: Tensor,
    mSFA: Tensor,
    mSFB: Tensor,
    *,
    use_clc_persistence: bool = True,
    varlen_m: bool = False,
    varlen_k: bool = False,
    tensor_epilogue_fn: Callable[..., Tensor] | None = None,
    tensor_epilogue_key: str | None = None,
    tensor_epilogue_uses_c: bool = False,
    tensor_epilogue_arg_kinds: tuple[int, ...] = (),
    tensor_epilogue_rowvec_biases: tuple[Tensor, ...] = (),
    tensor_epilogue_colvec_biases: tuple[Tensor, ...] = (),
    tensor_epilogue_tile_biases: tuple[Tensor, ...] = (),
) -> Callable[..., None]:
    """Returns `run(a, b, d, sfa, sfb)`, which also takes `cu_seqlens` with `varlen_m` or `varlen_k`.

    Nothing is compiled. So the sample tensors and the tuning arguments are not read, and `run` serves every shape.
    With an epilogue it is `run(a, b, d, sfa, sfb, row_auxes=(), col_auxes=(), tile_auxes=(), cu_seqlens=None)`.
    """
    if varlen_m and varlen_k:
        refuse(_CALL, "varlen_m", "not come with varlen_k", "both")
    format = format_of(_CALL, ab_dtype, sf_dtype, sf_vec_size, along_k=varlen_k)
    (data_dtype, scale_dtype), out_dtype = DTYPES[format], torch_dtype_for_cutlass(d_dtype)
    require_float_dtype(_CALL, "d_dtype", out_dtype)
    a_layout = SPACED if varlen_m else SPACED_K if varlen_k else SWIZZLED
    kinds = (BATCH_LAST, FORMAT[format], a_layout, BATCH_LAST, FORMAT[format], SPACED_K if varlen_k else SWIZZLED)
    is_grouped = varlen_m or varlen_k
    a_axes, b_axes, d_axes = 2 if is_grouped else 3, 2 if varlen_k else 3, 2 if varlen_m else 3
    bytes_across_tile = TILE_COLUMNS * sf_vec_size // (2 if data_dtype == E2M1 else 1)

    def check(a: Tensor, b: Tensor, d: Tensor, sfa: Tensor, sfb: Tensor) -> None:
        for name, tensor, axes in (("a", a, a_axes), ("b", b, b_axes), ("sfa", sfa, 4), ("sfb", sfb, 4)):
            require_codes(_RUN, name, tensor, scale_dtype if axes == 4 else data_dtype)
            shape_of(_RUN, name, tensor, axes, axes)
        shape_of(_RUN, "d", d, d_axes, d_axes)
        if d.dtype is not out_dtype:
            refuse_type("run", "d", f"{out_dtype}, as d_dtype says", d.dtype)

    def checked_scales(
        a: Tensor, b: Tensor, d: Tensor, sfa: Tensor, sfb: Tensor, cu_seqlens: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Checks every operand, and returns `sfa` and `sfb` as the library takes them."""
        try:
            (_, _, a_across, a_tile), (_, _, b_across, b_tile) = sfa.shape, sfb.shape
            is_usual = a.dtype is b.dtype is data_dtype and sfa.dtype is sfb.dtype is scale_dtype
            is_usual = is_usual and d.dtype is out_dtype and a.ndim == a_axes and b.ndim == b_axes and d.ndim == d_axes
        except (AttributeError, ValueError):
            is_usual = False
        if not is_usual:
            check(a, b, d, sfa, sfb)
        if (cu_seqlens is None) == is_grouped:
            refuse(_RUN, "cu_seqlens", "come with varlen_m or varlen_k, and only then", type(cu_seqlens).__name__)
        across = (a.shape[1] + bytes_across_tile - 1) // bytes_across_tile
        if cu_seqlens is not None:
            groups = shape_of(_RUN, "cu_seqlens", cu_seqlens, 1, 1)[0] - 1
            across += groups - 1 if varlen_k else 0
        return (
            sfa if a_across == across and a_tile == 512 and sfa.is_contiguous() else _tiles("sfa", sfa, across),
            sfb if b_across == across and b_tile == 512 and sfb.is_contiguous() else _tiles("sfb", sfb, across),
        )

    def run(a: Tensor, b: Tensor, d: Tensor, sfa: Tensor, sfb: Tensor, cu_seqlens: Tensor | None = None) -> None:
        sfa, sfb = checked_scales(a, b, d, sfa, sfb, cu_seqlens)
        multiply(_RUN, kinds, a, sfa, b, sfb, d, None, cu_seqlens, (), (), ())

    if tensor_epilogue_fn is None:
        return run
    epilogue = Epilogue(tensor_epilogue_fn, tensor_epilogue_arg_kinds if tensor_epilogue_uses_c else ())

    def run_with_epilogue(
        a: Tensor,
        b: Tensor,
        d: Tensor,
        sfa: Tensor,
        sfb: Tensor,
        row_auxes: Sequence[Tensor] = (),
        col_auxes: Sequence[Tensor] = (),
        tile_auxes: Sequence[Tensor] = (),
        cu_seqlens: Tensor | None = None,
    ) -> None:
        sfa, sfb = checked_scales(a, b, d, sfa, sfb, cu_seqlens)
        out = d if varlen_m else d.permute(2, 0, 1)
        aux = epilogue.arguments(out, row_auxes, col_auxes, tile_auxes, cu_seqlens)
        if not varlen_k and (code := epilogue.code(aux)):
            multiply(_RUN, kinds, a, sfa, b, sfb, d, None, cu_seqlens, code, aux, ())
        else:
            sums = out.new_empty(out.shape, dtype=torch.float32)
            multiply(
                _RUN, kinds, a, sfa, b, sfb, sums if varlen_m else sums.permute(1, 2, 0), None, cu_seqlens, (), (), ()
            )
            epilogue.apply(sums, aux, out, cu_seqlens)

    return run_with_epilogue
