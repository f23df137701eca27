"""The gradients of `linear` and `grouped_linear`.

The gradient of x sums over the rows of w, across its blocks, which no block-scaled kernel can do. So a panel of w is
dequantized at a time, for torch's matmul. Nothing here reads a value on the host.
"""

from typing import Any

import torch
from torch import Tensor

from ._checks import for_each_expert
from ._formats import BLOCKS, ceil_div
from ._ops import Derivative, Operator, is_traced
from ._prepared import PreparedWeight
from ._quantized import QuantizedTensor

PANEL_ELEMENTS = 2**26


def _multiply(grad: Tensor, q: QuantizedTensor, alpha: float | Tensor, matrices: Tensor | None = None) -> Tensor:
    """`grad[i] @ (alpha * q)[i]` for a grad of `[L, M, N]`, or with `matrices[i]` as the index into q."""
    (n, k), block = q.shape[-2:], BLOCKS[q.format]
    data, scales = (part if part.dim() == 3 else part[None] for part in q._parts[1:3])
    scale = torch.ones((len(data), 1, 1), dtype=torch.float32, device=q.device)
    for factor in (alpha, q.tensor_scale):
        if factor is not None:
            scale = scale * (factor.reshape(()) if isinstance(factor, Tensor) and factor.numel() == 1 else factor)

    result = grad.new_empty(*grad.shape[:2], k)
    width = max(PANEL_ELEMENTS // max(n, 1) // 128, 1) * 128
    depth = max(PANEL_ELEMENTS // max(n * k, 1), 1)
    for first in range(0, len(grad), depth):
        batch = slice(first, first + depth)
        chosen = batch if matrices is None else matrices[batch]
        for start in range(0, k, width):
            codes = slice(start // block.codes_per_byte, (start + width) // block.codes_per_byte)
            blocks = slice(start // block.columns, (start + width) // block.columns)
            panel = QuantizedTensor(
                data[chosen, :, codes], scales[chosen, :, blocks], q.format, tensor_scale=scale[chosen]
            )
            torch.bmm(grad[batch], panel.dequantize(grad.dtype), out=result[batch, :, start : start + width])
    return result


def _safe(offsets: Tensor, rows: int) -> Tensor:
    """On the GPU nothing has checked them."""
    return offsets.long().clamp(0, rows).cummax(0).values


def _multiply_groups(grad: Tensor, q: QuantizedTensor, alpha: float | Tensor, offsets: Tensor) -> Tensor:
    """Pads each group to whole tiles of the average group's height. There are at most twice as many as experts."""
    rows, experts = len(grad), len(offsets) - 1
    if rows == 0:
        return grad.new_empty(0, q.shape[-1])
    height = ceil_div(rows, experts)
    tiles = (rows + min(experts, rows) * (height - 1)) // height
    offsets = _safe(offsets, rows)
    tiles_of_group = (offsets.diff() + height - 1) // height
    ends = tiles_of_group.cumsum(0)
    shifts = (ends - tiles_of_group) * height - offsets[:-1]  # from a row to its place in the tiles

    def group_of(bounds: Tensor, indices: Tensor) -> Tensor:
        return torch.searchsorted(bounds, indices, right=True).clamp(max=experts - 1)

    row, place = (torch.arange(count, device=grad.device) for count in (rows, tiles * height))
    matrices = group_of(ends, place[:tiles])
    # The padding repeats other rows. Its results are not used.
    sources = (place.view(tiles, height) - shifts[matrices, None]).clamp(0, rows - 1)
    products = _multiply(grad[sources], q, alpha, matrices).flatten(0, 1)
    places = (row + shifts[group_of(offsets[1:], row)]).clamp(0, tiles * height - 1)
    return products[places].masked_fill_((row >= offsets[-1])[:, None], 0)


def _is_padding(grad: Tensor, counts: Tensor) -> Tensor:
    return (torch.arange(grad.shape[1], device=grad.device) >= counts[:, None])[..., None]


def input_gradient(
    grad: Tensor,
    w: QuantizedTensor | PreparedWeight,
    alpha: float | Tensor = 1.0,
    offsets: Tensor | None = None,
    counts: Tensor | None = None,
) -> Tensor:
    """`alpha * grad @ w`, and zero for rows that are in no group."""
    if is_traced():
        return _INPUT_GRADIENT(grad=grad, w=w, alpha=alpha, offsets=offsets, counts=counts)[0]
    q = w.unpack() if isinstance(w, PreparedWeight) else w.with_scale_layout("linear")
    alpha = for_each_expert(alpha)
    if offsets is not None:
        return _multiply_groups(grad, q, alpha, offsets)
    if len(q.shape) == 2:
        rows = grad.reshape(1, grad.shape[:-1].numel(), grad.shape[-1])
        return _multiply(rows, q, alpha).view(*grad.shape[:-1], q.shape[-1])
    result = _multiply(grad, q, alpha)
    return result if counts is None else result.masked_fill_(_is_padding(grad, counts), 0)


def bias_gradient(grad: Tensor, offsets: Tensor | None = None, counts: Tensor | None = None) -> Tensor:
    """`[E, N]`: the sum of each group's rows, in a fixed order."""
    if is_traced():
        return _BIAS_GRADIENT(grad=grad, offsets=offsets, counts=counts)[0]
    if counts is not None:
        return grad.masked_fill(_is_padding(grad, counts), 0).sum(1, dtype=torch.float32)
    assert offsets is not None
    if grad.numel() == 0:
        return _new_bias_gradient(grad, offsets).zero_()
    return torch.segment_reduce(grad.float(), "sum", offsets=_safe(offsets, len(grad)), unsafe=True)


def _new_bias_gradient(grad: Tensor, offsets: Tensor | None = None, counts: Tensor | None = None) -> Tensor:
    experts = grad.shape[0] if offsets is None else offsets.shape[0] - 1
    return grad.new_empty(experts, grad.shape[-1], dtype=torch.float32)


def _gradients(
    grad: Tensor,
    wanted: list[str],
    x: Tensor | QuantizedTensor,
    w: QuantizedTensor | PreparedWeight,
    alpha: float | Tensor = 1.0,
    offsets: Tensor | None = None,
    counts: Tensor | None = None,
    **_: Any,
) -> dict[str, Tensor]:
    """Autograd sums each over the axes that its tensor was broadcast along, and gives it that tensor's dtype."""
    gradients = {}
    if isinstance(x, QuantizedTensor):
        offsets = x.offsets if offsets is None else offsets
    elif "x" in wanted:
        # fp16 lacks the range of a scaled weight.
        dtype = torch.float32 if x.dtype == torch.float32 else torch.bfloat16
        gradients["x"] = input_gradient(grad.to(dtype), w, alpha, offsets, counts)
    if "bias" in wanted:
        if offsets is not None or counts is not None:
            gradients["bias"] = bias_gradient(grad, offsets, counts)
        else:
            gradients["bias"] = grad.sum(-2, dtype=torch.float32) if grad.dim() > 1 else grad
    return gradients


_INPUT_GRADIENT = Operator(
    "input_gradient", input_gradient, lambda grad, w, **_: grad.new_empty(*grad.shape[:-1], w.shape[-1])
)
_BIAS_GRADIENT = Operator("bias_gradient", bias_gradient, _new_bias_gradient)

LINEAR_DERIVATIVE = Derivative(
    _gradients,
    gives=("x", "bias"),
    allows=(
        *("w", "alpha", "offsets", "counts", "expected_rows"),
        *("activations", "activation_scale", "out_dtype", "algorithm", "approximate", "batch_invariant"),
    ),
    forgets=("x", "bias"),
)
