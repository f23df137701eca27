"""The same values with other scales, for layouts that have fewer kinds of them than a QuantizedTensor."""

import torch
from torch import Tensor

from .._formats import DTYPES
from .._quantized import QuantizedTensor
from ._layer import multiplier

_ROUNDING = 2.0**-24


def for_each_row(q: QuantizedTensor) -> QuantizedTensor:
    """fp8_128x128 with linear scales as fp8_1x128, and any other format as it is."""
    if q.format != "fp8_128x128":
        return q
    scales = q.scales.view(torch.float32).repeat_interleave(128, -2)[..., : q.shape[-2], :]
    return QuantizedTensor(q.data, scales, "fp8_1x128", tensor_scale=q.tensor_scale)


def in_blocks(q: QuantizedTensor) -> QuantizedTensor:
    """fp8_1x128 with linear scales as fp8_128x128 if it is that, and otherwise as it is."""
    scales = q.scales.view(torch.float32)
    blocks = QuantizedTensor(q.data, scales[..., ::128, :], "fp8_128x128", tensor_scale=q.tensor_scale)
    return blocks if torch.equal(for_each_row(blocks).scales, scales) else q


def _refuse(name: str, q: QuantizedTensor, by_row: Tensor) -> ValueError:
    if q.format != "nvfp4":
        needed = "whose products with its block scales fit " + ("fp32" if q.format.startswith("fp8") else "E8M0")
        return ValueError(
            f"save: {name} must have tensor scales {needed}, as only nvfp4 stores one; "
            f"quantize(q.dequantize(), '{q.format}') has none, and rounds again"
        )
    counts = by_row.unique_consecutive(return_counts=True)[1]
    starts = ", ".join(map(str, counts.cumsum(0)[:-1][:4].tolist())) + (", ..." if len(counts) > 5 else "")
    return ValueError(
        f"save: {name} must have one tensor scale, got a new one at row {starts}; save each run of rows as a module "
        "of its own, or quantize(q.dequantize(), 'nvfp4'), which rounds again"
    )


def fold_tensor_scale(name: str, q: QuantizedTensor) -> QuantizedTensor:
    """On the CPU with linear scales, and with one tensor scale for NVFP4 and none for the others.

    What the rows' tensor scales have beyond that goes into their block scales. It refuses unless those hold the
    products exactly, or in fp32 to its rounding.
    """
    if q.offsets is not None:
        raise ValueError(f"save: {name} must not have offsets")
    q, dtype = q.with_scale_layout("linear").to("cpu"), DTYPES[q.format].scales
    given = torch.as_tensor(1.0 if q.tensor_scale is None else q.tensor_scale, dtype=torch.float32)
    kept = None
    if q.format == "nvfp4":
        kept = multiplier("save", f"the tensor scale of {name}", given.max() if given.numel() else torch.ones(()))
    by_row = given.double().expand(*q.shape[:-1], 1) / (1 if kept is None else kept.double())
    if (by_row == 1).all():
        return QuantizedTensor(q.data, q.scales.view(dtype), q.format, tensor_scale=kept)

    rows = for_each_row(q)
    exact = rows.scales.view(dtype).double() * by_row
    scales = exact.float().to(dtype)
    if not torch.allclose(scales.double(), exact, rtol=_ROUNDING if dtype == torch.float32 else 0, atol=0):
        raise _refuse(name, q, by_row)
    folded = QuantizedTensor(q.data, scales, rows.format, tensor_scale=kept)
    return in_blocks(folded) if q.format == "fp8_128x128" else folded
