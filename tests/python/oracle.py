"""The formats again, from ml_dtypes and plain torch, and the numerical contract, with none of the library's code."""

from functools import cache

import ml_dtypes
import numpy as np
import pytest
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
FP8_FORMATS = ("mxfp8", "mxfp4", *BLOCKWISE)  # Any two of them multiply on the FP8 tensor cores.
# The formats of x and w, so that each way of reading x meets each way of reading w.
FP8_PAIRS = [
    ("mxfp8", "mxfp8"),
    ("mxfp4", "mxfp4"),
    ("mxfp8", "mxfp4"),
    ("mxfp8", "fp8_128x128"),
    ("fp8_1x128", "mxfp8"),
    ("fp8_1x128", "mxfp4"),
    ("fp8_1x128", "fp8_1x128"),
    ("fp8_1x128", "fp8_128x128"),
]
HALF_TYPES = (torch.bfloat16, torch.float16)
FLOAT_TYPES = (*HALF_TYPES, torch.float32)

formats = pytest.mark.parametrize("format", bs.FORMATS)
half_types = pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)


def element_type(format):
    if format in FP4:
        return ml_dtypes.float4_e2m1fn
    return ml_dtypes.float8_e5m2 if format == "mxfp8_e5m2" else ml_dtypes.float8_e4m3fn


def upload(tensor, device):
    """`tensor.to(device)` that does not wait for the GPU."""
    is_crossing = tensor.is_cpu and torch.device(device).type != "cpu"
    return tensor.contiguous().pin_memory().to(device, non_blocking=True) if is_crossing else tensor.to(device)


@cache
def _table(dtype, device):
    table = np.arange(16 if dtype == ml_dtypes.float4_e2m1fn else 256, dtype=np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(table.astype(np.float64)).to(device)


def _look_up(codes, dtype):
    return _table(dtype, codes.device)[codes.long()]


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


def per_element(blocks, shape, format):
    block_rows, block_cols = BLOCKS[format]
    return blocks.repeat_interleave(block_rows, -2).repeat_interleave(block_cols, -1)[..., : shape[-2], : shape[-1]]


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
    factor = torch.as_tensor(1 if q.tensor_scale is None else q.tensor_scale, dtype=torch.float32).double()
    return _look_up(codes, element_type(q.format)) * per_element(scales, q.shape, q.format) * factor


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


def from_codes(codes, format):
    """Unit scales, and codes with these values. FP4 must hold them exactly."""
    if format in FP4:
        magnitudes = _table(element_type(format), codes.device)[:8].float()
        nibbles = torch.bucketize(codes.abs().float(), magnitudes) + 8 * codes.float().signbit()
        data = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).to(torch.uint8)
    else:
        data = codes.float().to(torch.float8_e5m2 if format == "mxfp8_e5m2" else torch.float8_e4m3fn)
    return like(ones(codes.shape, format, codes.device), data=data)


def shifted(q, exponents):
    """Multiplies each block's scale by 2^exponent."""
    step = 1 << 23 if q.format in BLOCKWISE else 8 if q.format == "nvfp4" else 1
    bits = raw(q.scales)
    return like(q, scales=(bits.int() + exponents * step).to(bits.dtype).view(q.scales.dtype))


def small_integers(shape, format, device, most=2, steps=2, zero_columns=slice(0)):
    """By default no element passes 4, so 128 products stay under 2^12 and FP8 tensor cores add them exactly."""
    codes = torch.randint(-most, most + 1, shape, device=device)
    codes[..., zero_columns] = 0
    q = from_codes(codes, format)
    return shifted(q, torch.randint(0, steps, q.scales.shape, device=device))


def integers_for_every_route(pair, m, n, k, device):
    """x and w with an exact product. Some rows are tiny, and some have a huge MX block that meets only zeros.

    `m` and `n` may be tuples, for operands of three axes.
    """
    operands = []
    for format, rows, huge, zero in zip(pair, (m, n), (1, 6), (6, 1), strict=True):
        shape = (*rows, k) if isinstance(rows, tuple) else (rows, k)
        q = small_integers(shape, format, device, zero_columns=slice(32 * zero, 32 * zero + 32))
        exponents = torch.zeros_like(q.scales, dtype=torch.int32).flatten(0, -2)
        exponents[1::53] = -5 if format == "nvfp4" else -16
        if format in MX:
            exponents[20::301, huge] += 30
        operands.append(shifted(q, exponents.view(q.scales.shape)))
    return operands


def scale_samples(format, device):
    if format not in BLOCKWISE:
        return torch.arange(256, dtype=torch.uint8, device=device)
    # Every exponent, both signs, and significands that keep the products exact.
    exponents = torch.arange(256, dtype=torch.int32, device=device)
    return (exponents << 23 | exponents * 37 % 64 << 17 | exponents % 3 // 2 << 31).view(torch.float32)


def every_code(format, scales):
    """A row of 32 equal elements for each code with each of `scales`."""
    codes = torch.arange(16 if format in FP4 else 256, dtype=torch.uint8, device=scales.device)
    data = (codes * 17 if format in FP4 else codes).repeat(len(scales))[:, None].repeat(1, 16 if format in FP4 else 32)
    block_rows, block_cols = BLOCKS[format]
    scales = scales.repeat_interleave(len(codes) // block_rows)[:, None].repeat(1, -(-32 // block_cols))
    return bs.QuantizedTensor(data, scales, format)


def quantized_activations(x, format, activation_scale=None):
    """What `activations=` stands for."""
    if format == "nvfp4" and activation_scale is None:
        peak = x.float().abs().nan_to_num(0, 0).amax(-1, keepdim=True)
        activation_scale = (peak.double() / 2688).float().clamp(min=2.0**-126)
    return bs.quantize(x, format, tensor_scale=activation_scale)


def inside_poison(tensor, before, after, transposed=False):
    """The same values as a slice of a larger buffer of 0xFF bytes, which are NaN in every type."""
    if transposed:
        return inside_poison(tensor.mT, before, after).mT
    bits = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    rows, cols = tensor.shape[-2:]
    buffer = bits.new_empty((*tensor.shape[:-2], rows + 1, before + cols + after))
    buffer.view(-1).view(torch.uint8).fill_(255)
    return buffer[..., :rows, before : before + cols].copy_(bits).view(tensor.dtype)


def aligned_inside_poison(tensor, transposed=False):
    return inside_poison(tensor, 16, 16 + -tensor.shape[-2 if transposed else -1] % 16, transposed)


def check_poison_around(out, note):
    """Also poisons `out` again."""
    out.view(torch.int32 if out.element_size() == 4 else torch.int16).fill_(-1)
    buffer = out.new_empty(0, dtype=torch.uint8).set_(out.untyped_storage())
    where = f"{note}: bytes around an output with strides {out.stride()} from element {out.storage_offset()}"
    check_all(buffer == 255, buffer, 255, where)


def check_all(good, got, wanted, note):
    if not good.all():
        wrong = (~good).nonzero()
        at, wanted = tuple(wrong[0].tolist()), torch.as_tensor(wanted).expand(got.shape)
        raise AssertionError(
            f"{note}: {len(wrong)} of {list(good.shape)} wrong, from {wrong.amin(0).tolist()} to "
            f"{wrong.amax(0).tolist()}; first at {at} got {got[at]} in {got.dtype}, expected {wanted[at]}"
        )


def is_equal(y, wanted):
    """Where NaN is wanted, anything that is not finite will do."""
    return (y == wanted) | (wanted.isnan() & ~y.isfinite())


def check_equal(y, answer, note):
    wanted = torch.as_tensor(answer, device=y.device).to(y.dtype).expand_as(y)
    check_all(is_equal(y, wanted), y, wanted, note)


def is_fp8(name):
    return any(family in name for family in ("wgmma8_", "cublaslt_", "cutlass_"))


def _allowance(operand, magnitudes):
    """How far the FP8 route may move each element."""
    if getattr(operand, "format", None) != "mxfp8":
        return None
    peaks = magnitudes.unflatten(-1, (-1, 32)).amax(-1).repeat_interleave(32, -1)
    return peaks * (magnitudes != 0) * 2**-10


class Expected:
    """The float64 answer, and how far from it each element may be."""

    def __init__(self, x, q, bias=None, alpha=1.0, gaussian=True):
        a, b = values(x) if isinstance(x, bs.QuantizedTensor) else x.double(), values(q)
        b = b * (alpha.double() if isinstance(alpha, torch.Tensor) else float(alpha))
        self.answer = self.product(a, b)
        if bias is not None:
            self.answer = self.answer + (bias[:, None] if bias.dim() == 2 else bias)
        a, b = a.abs(), b.abs()
        magnitude = self.product(a, b)
        self._bound, self._fp8_bound = magnitude * 2**-13, magnitude * (2**-9 if gaussian else 2**-5)
        if (moved := _allowance(x, a)) is not None:
            self._fp8_bound += self.product(moved, b)
        if isinstance(x, bs.QuantizedTensor) and (moved := _allowance(q, b)) is not None:
            self._fp8_bound += self.product(a, moved)

    def product(self, a, b):
        return a @ b.mT

    def bound(self, on_fp8_cores):
        return self._fp8_bound if on_fp8_cores else self._bound

    def is_close(self, y, on_fp8_cores):
        bound, kind = self.bound(on_fp8_cores), torch.finfo(y.dtype)
        # Half a unit in the last place of the output, which may be subnormal.
        allowed = bound + (self.answer.abs() + bound).clamp(min=kind.tiny) * kind.eps / 2
        return torch.where(self.answer.isfinite(), (y.double() - self.answer).abs() <= allowed, ~y.isfinite())

    def check(self, y, name=""):
        """`name` chooses the bound, so it must hold the algorithm's name if that may be an FP8 one."""
        assert y.shape == self.answer.shape, name
        check_all(self.is_close(y, is_fp8(name)), y, self.answer, name)

    def relative_error(self, y):
        """In the Frobenius norm, over the finite answers."""
        finite = self.answer.isfinite()
        return float((y - self.answer).where(finite, 0).norm() / self.answer.where(finite, 0).norm())


def one_of_each_kernel(x, w, bias=None, **keywords):
    """The best algorithm of each kernel, tile width and way of finishing. Beside FP8 ones, of each other family."""
    names, kinds = bs.algorithms(x, w, bias, **keywords), {}
    if names and w.device.type == "cpu":
        return names
    has_fp8 = any(map(is_fp8, names))
    for name in names:
        kind = (
            name.split("x")[0],
            *(word in name for word in ("split", "ways", "pair", "swapped", "folded")),
        )
        family = name.split("_")[0]
        kinds.setdefault(family if has_fp8 and family != "wgmma8" else kind, name)
    return list(kinds.values()) or [None]


def layouts(q):
    """Each layout that the weight can have, by name."""
    hinted = {"hinted": bs.prepare(q, activations="mxfp8")} if q.format in FP8_FORMATS else {}
    return {"standard": q, "prepared": bs.prepare(q), **hinted}


def every_way(x, q, bias=None, choose=one_of_each_kernel, **keywords):
    """Yields a name and the result, for each layout of the weight and each algorithm that `choose` lists."""
    for label, w in layouts(q).items():
        for algorithm in choose(x, w, bias, **keywords):
            try:
                y = bs.linear(x, w, bias, algorithm=algorithm, **keywords)
                if y.is_cuda:
                    torch.cuda.synchronize()
            except RuntimeError as error:
                raise AssertionError(f"{label} {algorithm}: {error}") from error
            yield f"{label} {algorithm}", y
            y.fill_(torch.nan)  # The next result is likely to get the same memory.


def check_every_way(x, q, bias=None, alpha=None, out_dtype=torch.float32):
    expected = Expected(x, q, bias, 1 if alpha is None else alpha)
    for name, y in every_way(x, q, bias, alpha=alpha, out_dtype=out_dtype):
        expected.check(y, name)


def check_exactly(x, q, answer, bias=None, out_dtype=torch.float32, **keywords):
    for name, y in every_way(x, q, bias, out_dtype=out_dtype, **keywords):
        check_equal(y, answer, name)


def every_fp8_way(x, q, bias=None, **keywords):
    """Some FP8 kernels write only 16-bit outputs, and only fp32 shows every bit of the others."""
    for out_dtype in (torch.float32, torch.bfloat16) if q.device.type == "cuda" else (torch.float32,):
        yield from every_way(x, q, bias, out_dtype=out_dtype, **keywords)
