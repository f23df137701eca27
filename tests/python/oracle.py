"""The formats again, from ml_dtypes and plain torch, and the numerical contract, with none of the library's code."""

import ml_dtypes
import numpy as np
import torch

import blockscale as bs

BLOCKS = {
    "nvfp4": (1, 16),
    "mxfp4": (1, 32),
    "mxfp8": (1, 32),
    "mxfp8_e5m2": (1, 32),
    "fp8_1x128": (1, 128),
    "fp8_128x128": (128, 128),
}
FP4 = ("nvfp4", "mxfp4")
MX = ("mxfp4", "mxfp8", "mxfp8_e5m2")
BLOCKWISE = ("fp8_1x128", "fp8_128x128")
HALF_TYPES = (torch.bfloat16, torch.float16)


def element_type(format):
    if format in FP4:
        return ml_dtypes.float4_e2m1fn
    return ml_dtypes.float8_e5m2 if format == "mxfp8_e5m2" else ml_dtypes.float8_e4m3fn


def _look_up(codes, dtype):
    table = np.arange(16 if dtype == ml_dtypes.float4_e2m1fn else 256, dtype=np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(table.astype(np.float64)).to(codes.device)[codes.long()]


def raw(tensor):
    return tensor.view(torch.uint8 if tensor.element_size() == 1 else torch.int32)


def block_counts(shape, format):
    (rows, cols), (block_rows, block_cols) = shape[-2:], BLOCKS[format]
    return -(-rows // block_rows), -(-cols // block_cols)


def _swizzled_index(rows, cols, device):
    r, c = torch.arange(rows, device=device)[:, None], torch.arange(cols, device=device)
    return 512 * (r // 128 * -(-cols // 4) + c // 4) + 16 * (r % 32) + 4 * (r // 32 % 4) + c % 4


def swizzle(scales, padding=0):
    rows, cols = scales.shape[-2:]
    padded = (-(-rows // 128) * 128, -(-cols // 4) * 4)
    bits = raw(scales)
    flat = torch.full((*scales.shape[:-2], padded[0] * padded[1]), padding, device=scales.device).to(bits.dtype)
    flat[..., _swizzled_index(rows, cols, scales.device)] = bits
    return flat.unflatten(-1, padded).view(scales.dtype)


def linear_scales(q):
    bits = raw(q.scales)
    if q.scale_layout == "linear":
        return bits
    return bits.reshape(*q.shape[:-2], -1)[..., _swizzled_index(*block_counts(q.shape, q.format), q.device)]


def values(q):
    """The exact value of every element, in float64."""
    if len(q.shape) == 1:
        scales = q.scales[None] if q.scale_layout == "linear" else q.scales
        return values(like(q, data=q.data[None], scales=scales))[0]
    codes = raw(q.data)
    if q.format in FP4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    scales = linear_scales(q)
    if q.format in BLOCKWISE:
        scales = scales.view(torch.float32).double()
    else:
        scales = _look_up(scales, ml_dtypes.float8_e4m3fn if q.format == "nvfp4" else ml_dtypes.float8_e8m0fnu)
    block_rows, block_cols = BLOCKS[q.format]
    scales = scales.repeat_interleave(block_rows, -2)[..., : q.shape[-2], :]
    scales = scales.repeat_interleave(block_cols, -1)[..., : q.shape[-1]]
    factor = 1 if q.tensor_scale is None else torch.as_tensor(q.tensor_scale, dtype=torch.float32).to(q.device).double()
    return _look_up(codes, element_type(q.format)) * scales * factor


def like(q, **changes):
    parts = {"data": q.data, "scales": q.scales, "tensor_scale": q.tensor_scale, "scale_layout": q.scale_layout}
    return bs.QuantizedTensor(format=q.format, **(parts | changes))


def random_weight(shape, format, device, **options):
    """Gaussian, with block magnitudes that vary enough to show a scale read from the wrong place."""
    x = torch.randn(shape, device=device)
    spread = torch.exp2(torch.randint(-3, 3, (*shape[:-1], -(-shape[-1] // 16)), device=device).float())
    if format == "fp8_128x128":
        x *= 1.5 ** (torch.arange(shape[-2], device=device)[:, None] // 128 % 3)
    return bs.quantize(x * spread.repeat_interleave(16, -1)[..., : shape[-1]] / 16, format, **options)


def ones(shape, format, device):
    data_shape = (*shape[:-1], shape[-1] // (2 if format in FP4 else 1))
    one = 0x22 if format in FP4 else 0x3C if format == "mxfp8_e5m2" else 0x38
    scale = 1.0 if format in BLOCKWISE else 0x38 if format == "nvfp4" else 127
    dtype = torch.float32 if format in BLOCKWISE else torch.uint8
    data = torch.full(data_shape, one, dtype=torch.uint8, device=device)
    scales = torch.full((*shape[:-2], *block_counts(shape, format)), scale, dtype=dtype, device=device)
    return bs.QuantizedTensor(data, scales, format)


class Expected:
    """The float64 answer, and how far from it each element may be."""

    def __init__(self, x, q, bias=None, alpha=1.0):
        x = values(x) if isinstance(x, bs.QuantizedTensor) else x.double()
        w = values(q).mT
        self.answer = float(alpha) * (x @ w)
        self.bound = abs(float(alpha)) * (x.abs() @ w.abs()) * 2**-13
        if bias is not None:
            self.answer = self.answer + (bias[:, None] if bias.dim() == 2 else bias)

    def check(self, y, note=""):
        assert y.shape == self.answer.shape, note
        kind = torch.finfo(y.dtype)
        # Half a unit in the last place of the output, which may be subnormal.
        allowed = self.bound + (self.answer.abs() + self.bound).clamp(min=kind.tiny) * kind.eps / 2
        finite = self.answer.isfinite()
        good = torch.where(finite, (y.double() - self.answer).abs() <= allowed, ~y.isfinite())
        if not good.all():
            at = tuple((~good).nonzero()[0].tolist())
            raise AssertionError(
                f"{note}: {int((~good).sum())} of {good.numel()} wrong; at {at} got {y[at]}, expected {self.answer[at]}"
            )


def one_of_each_kernel(x, w, **keywords):
    """The best algorithm of each kernel, tile width and way of finishing."""
    kinds = {}
    for name in bs.algorithms(x, w, **keywords):
        kinds.setdefault((name.split("x")[0], "split" in name, "ways" in name), name)
    return list(kinds.values()) or [None]


def every_way(x, q, bias=None, **keywords):
    """Yields a name and the result, for both layouts of the weight and each kernel."""
    for label, w in (("standard", q), ("prepared", bs.prepare(q))):
        for algorithm in one_of_each_kernel(x, w, **keywords):
            y = bs.linear(x, w, bias, algorithm=algorithm, **keywords)
            yield f"{label} {algorithm}", y
            y.fill_(torch.nan)  # The next result is likely to get the same memory.


def check_every_way(x, q, bias=None, alpha=None, out_dtype=torch.float32):
    expected = Expected(x, q, bias, 1 if alpha is None else alpha)
    for name, y in every_way(x, q, bias, alpha=alpha, out_dtype=out_dtype):
        expected.check(y, name)


def check_exactly(x, q, answer, bias=None, out_dtype=torch.float32, **keywords):
    for name, y in every_way(x, q, bias, out_dtype=out_dtype, **keywords):
        wanted = torch.as_tensor(answer, device=y.device).to(y.dtype).expand_as(y)
        torch.testing.assert_close(y, wanted, rtol=0, atol=0, equal_nan=True, msg=lambda text, n=name: f"{n}: {text}")
