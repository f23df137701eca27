"""`quantize` and `dequantize`, against ml_dtypes, torchao and published values."""

import ml_dtypes
import numpy as np
import pytest
import torch
from oracle import (
    BLOCKS,
    BLOCKWISE,
    FLOAT_TYPES,
    FP4,
    MX,
    element_type,
    formats,
    like,
    linear_scales,
    random_weight,
    raw,
    swizzle,
    values,
)

import blockscale as bs
from blockscale._native import native

RECIPES = [
    *[(format, None) for format in bs.FORMATS],
    *[(format, rounding) for format in MX for rounding in ("floor", "ceil", "even", "rceil")],
    *[(format, "search") for format in FP4],
    ("nvfp4", "torchao"),
]


def assert_same_bytes(a, b):
    assert torch.equal(raw(a.data).cpu(), raw(b.data).cpu())
    assert torch.equal(raw(a.scales).cpu(), raw(b.scales).cpu())


def every_finite_bf16():
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).float()
    return x[x.isfinite()]


@pytest.mark.parametrize("format", MX)
def test_elements_round_to_nearest_even(format, device):
    dtype = element_type(format)
    largest = float(ml_dtypes.finfo(dtype).max)
    candidates = every_finite_bf16()
    candidates = candidates[candidates.abs() <= largest]
    candidates = torch.cat([candidates, candidates.nextafter(torch.tensor(0.0)), candidates * (1 + 2**-23)])
    x = torch.zeros(len(candidates), 32)
    x[:, 0], x[:, 1] = largest, candidates
    q = bs.quantize(x.to(device), format, rounding="floor")
    assert (raw(q.scales) == 127).all()
    expected = candidates.clamp(-largest, largest).numpy().astype(dtype).astype(np.float64)
    assert np.array_equal(values(q)[:, 1].cpu().numpy(), expected)


@pytest.mark.parametrize(
    ("format", "peak", "expected"),
    [
        ("mxfp8", 256, [127, 127, 127, 127]),
        ("mxfp8", 448, [127, 127, 127, 128]),
        ("mxfp8", 480, [127, 127, 128, 128]),
        ("mxfp8", 496, [127, 128, 128, 128]),
        ("mxfp4", 6, [127, 127, 127, 128]),
        ("mxfp4", 6.5, [127, 127, 128, 128]),
        ("mxfp4", 7, [127, 128, 128, 128]),
        ("mxfp4", 0, [0, 0, 0, 0]),
    ],
)
def test_mx_scale_of_each_rounding(format, peak, expected, device):
    x = torch.full((1, 32), float(peak), device=device)
    scale = lambda rounding: int(raw(bs.quantize(x, format, rounding=rounding).scales))  # noqa: E731
    assert [scale(rounding) for rounding in ("floor", "even", "rceil", "ceil")] == expected
    assert scale(None) == scale("even" if format == "mxfp4" else "rceil")


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize("rounding", ["floor", "ceil", "even", "rceil"])
def test_mx_matches_torchao(format, rounding):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    dtype = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8": torch.float8_e4m3fn, "mxfp8_e5m2": torch.float8_e5m2}[format]
    x = (torch.randn(64, 256) * torch.logspace(-6, 6, 64)[:, None]).bfloat16()
    scales, data = mx.to_mx(x, dtype, 32, mx.ScaleCalculationMode(rounding))
    assert_same_bytes(bs.quantize(x, format, rounding=rounding), bs.QuantizedTensor(data, scales, format))


def test_nvfp4_matches_torchao():
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = (torch.randn(64, 256) * torch.logspace(-6, 0, 64)[:, None]).bfloat16()
    q = bs.quantize(x, "nvfp4", rounding="torchao")
    scales, data = nvfp4.nvfp4_quantize(x, 16, q.tensor_scale)
    assert_same_bytes(q, bs.QuantizedTensor(data, scales, "nvfp4"))


@pytest.mark.parametrize("format", BLOCKWISE)
def test_blockwise_matches_its_definition(format, device):
    x = torch.randn(200, 300)
    rows = BLOCKS[format][0]
    scales = torch.nn.functional.max_pool2d(x.abs()[None], (rows, 128), ceil_mode=True)[0] / 448
    multipliers = (1 / scales).repeat_interleave(rows, 0).repeat_interleave(128, 1)[:200, :300]
    data = (x * multipliers).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert_same_bytes(bs.quantize(x.to(device), format), bs.QuantizedTensor(data, scales, format))


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "rounding"), RECIPES)
@pytest.mark.parametrize("layout", ["linear", "swizzled"])
def test_the_gpu_gives_the_bytes_of_the_cpu(format, rounding, layout):
    x = torch.randn(2, 133, 333 if format in BLOCKWISE else 608) * torch.logspace(-44, 36, 133)[:, None]
    x[0, 3], x[0, 5, 40], x[1, 130, 7], x[1, 70] = 0, torch.nan, -torch.inf, torch.randn(x.shape[-1])
    for dtype in FLOAT_TYPES:
        for tensor_scale in (None, 0.37):
            options = {"rounding": rounding, "scale_layout": layout, "tensor_scale": tensor_scale}
            on_cpu = bs.quantize(x.to(dtype), format, **options)
            on_gpu = bs.quantize(x.to(dtype).cuda(), format, **options)
            assert_same_bytes(on_gpu, on_cpu)
            torch.testing.assert_close(
                on_gpu.dequantize(dtype).cpu(), on_cpu.dequantize(dtype), rtol=0, atol=0, equal_nan=True
            )


@formats
@pytest.mark.parametrize("shape", [(96,), (5, 64), (2, 130, 160), (2, 3, 4, 32)])
def test_swizzled_scales_are_the_linear_ones_padded_with_zeros(format, shape, device):
    x = torch.randn(shape, device=device)
    linear = bs.quantize(x, format)
    torch.full((1 << 16,), 255, dtype=torch.uint8, device=device)  # Leaves NaN bytes in the allocator.
    swizzled = bs.quantize(x, format, scale_layout="swizzled")
    assert torch.equal(raw(swizzled.scales), raw(swizzle(torch.atleast_2d(linear.scales))))
    assert torch.equal(swizzled.dequantize(), linear.dequantize())
    assert swizzled.shape == linear.shape == x.shape


@formats
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_dequantize_any_bytes(format, dtype, device):
    q = random_weight((2, 150, 288), format, device)
    raw(q.data).random_(0, 256)
    if format not in BLOCKWISE:
        raw(q.scales).random_(0, 256)
    expected = values(like(q, tensor_scale=None)).float().to(dtype)
    torch.testing.assert_close(like(q, tensor_scale=None).dequantize(dtype), expected, rtol=0, atol=0, equal_nan=True)
    q = like(q, tensor_scale=torch.rand(2, 150, 1, device=device) / 2**20)
    torch.testing.assert_close(q.dequantize(), values(q).float(), rtol=2**-22, atol=2**-148, equal_nan=True)


@formats
def test_strided_input_gives_the_same_bytes(format, device):
    for x in (torch.randn(64, 40, device=device).T, torch.randn(3, 2, 9, 65, device=device).transpose(0, 1)[..., 1:]):
        assert_same_bytes(bs.quantize(x, format), bs.quantize(x.contiguous(), format))


def arrangements(x):
    """The values of `x` with rows or columns contiguous, aligned to 16 bytes or not, and with neither."""
    for is_transposed, offset, step in [(False, 0, 1), (True, 0, 1), (False, 1, 1), (True, 1, 1), (False, 0, 2)]:
        lines = x.mT if is_transposed else x
        length = lines.shape[-1] * step
        buffer = lines.new_full(
            (*lines.shape[:-1], length // 16 * 16 + 32), 255 if x.dtype == torch.uint8 else torch.nan
        )
        view = buffer[..., offset : offset + length : step].copy_(lines)
        yield view.mT if is_transposed else view


def assert_gpu_matches_cpu(x, format, **options):
    on_cpu = bs.quantize(x, format, **options)
    if isinstance(options.get("tensor_scale"), torch.Tensor):
        options["tensor_scale"] = options["tensor_scale"].cuda()
    for view in arrangements(x.cuda()):
        on_gpu = bs.quantize(view, format, **options)
        assert_same_bytes(on_gpu, on_cpu)
        assert format != "nvfp4" or torch.equal(on_gpu.tensor_scale.cpu(), on_cpu.tensor_scale)
    expected = on_cpu.dequantize(x.dtype)
    for data in arrangements(raw(on_gpu.data)):
        assert torch.equal(like(on_gpu, data=data).dequantize(x.dtype).cpu(), expected)


@pytest.mark.gpu
@formats
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize(
    # Tiles 128, 256 and 512 wide, of one, two and four passes.
    "shape",
    [(1, 32), (2, 37, 96), (3, 131, 224), (13, 992), (2, 1101, 992), (2, 2203, 992), (3, 6001, 224)],
    ids=str,
)
def test_every_tile_and_arrangement_gives_the_bytes_of_the_cpu(format, dtype, shape):
    ragged = shape[-2] % 4 * 4 - 1 if format in BLOCKWISE and len(shape) == 3 else 0
    x = (torch.randn(*shape[:-1], shape[-1] + ragged) * torch.rand(*shape[:-1], 1)).to(dtype)
    tensor_scale = torch.rand(*shape[:-1], 1) + 0.5 if dtype == torch.float16 else None
    assert_gpu_matches_cpu(x, format, tensor_scale=tensor_scale, scale_layout="swizzled")


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(66000, 1, 32), (66000 * 128, 16)], ids=str)
def test_more_tiles_than_one_grid_holds(shape):
    x = torch.randn(shape, dtype=torch.bfloat16)
    assert_same_bytes(bs.quantize(x.cuda(), "nvfp4"), bs.quantize(x, "nvfp4"))


@pytest.mark.parametrize("scale_shape", [(), (3, 1, 1), (70, 1), (3, 70, 1)], ids=str)
@pytest.mark.parametrize("cols", [40, 9001])
def test_derived_tensor_scale_of_each_shape(scale_shape, cols, device):
    """Only C++ callers choose the shape."""
    x = torch.randn(3, 70, cols).bfloat16()
    x[1, 5, 7], x[2, 69] = torch.inf, 0
    axes = [axis for axis, size in enumerate((1, 1, 1, *scale_shape)[-3:]) if size == 1]
    expected = (x.float().abs().nan_to_num(posinf=0).amax(axes) / 2688).clamp(min=2**-126)
    for view in arrangements(x.to(device)):
        scale = torch.full(scale_shape, 1e9, device=device)
        q = bs.quantize(view, "fp8_1x128", tensor_scale=scale)
        native.quantize(view, None, "silu", None, None, None, *q._operand, "default", True)
        assert torch.equal(scale.cpu().flatten(), expected.flatten())


@pytest.mark.parametrize(("format", "rounding"), RECIPES)
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_gated_input_is_quantized_as_its_product(format, rounding, dtype, device):
    # SiLU leaves a gate of 20 or more as it is in fp32, so the product is known to the bit.
    gate = (torch.rand(2, 37, 160, device=device) * 20 + 20).to(dtype)
    up = torch.randn_like(gate)
    fused = bs.quantize(torch.cat([gate, up], -1), format, rounding=rounding, gate="silu")
    plain = bs.quantize(gate * up, format, rounding=rounding)
    assert_same_bytes(fused, plain)
    assert torch.equal(fused.dequantize(), plain.dequantize())


def test_silu_is_accurate(device):
    gate = torch.cat([torch.linspace(-87, 30, 20001), torch.randn(20000), -torch.logspace(-30, 0, 100)])
    x = torch.zeros(len(gate), 2)
    x[:, 0], x[:, 1] = gate, 448
    # The scale of a block of one value is its magnitude over 448.
    q = bs.quantize(x.to(device), "fp8_1x128", gate="silu")
    expected = torch.nn.functional.silu(gate.double())
    torch.testing.assert_close(values(q).cpu()[:, 0] / 448, expected, rtol=2**-21, atol=0)


def test_silu_of_extreme_gates(device):
    gate = torch.tensor([-100, -3e38, 2.0**127, torch.inf, -torch.inf, torch.nan], device=device)
    q = bs.quantize(torch.stack([gate, torch.ones_like(gate)], -1), "fp8_1x128", gate="silu")
    expected = torch.tensor([0, 0, 2.0**127, torch.nan, torch.nan, torch.nan])
    torch.testing.assert_close(q.dequantize().cpu()[:, 0], expected, atol=0, rtol=1e-6, equal_nan=True)


@pytest.mark.gpu
@formats
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("shape", [(2, 133, 160), (2203, 992)], ids=str)
def test_gated_input_gives_the_bytes_of_the_cpu(format, dtype, shape):
    cols = shape[-1] + (3 if format in BLOCKWISE and len(shape) == 3 else 0)
    assert_gpu_matches_cpu((torch.randn(*shape[:-1], 2 * cols) * 3).to(dtype), format, gate="silu")


def test_a_bad_gate_or_layout_is_refused():
    with pytest.raises(ValueError, match=r"quantize: x must have an even last axis.*got shape \[4, 65\]"):
        bs.quantize(torch.ones(4, 65), "fp8_1x128", gate="silu")
    with pytest.raises(ValueError, match=r"gate must be one of silu, .*got 'relu'"):
        bs.quantize(torch.ones(4, 64), "mxfp8", gate="relu")
    with pytest.raises(ValueError, match=r"scale_layout must be one of linear, swizzled, .*got 'tiled'"):
        bs.quantize(torch.ones(4, 64), "mxfp8").with_scale_layout("tiled")


@formats
@pytest.mark.parametrize("shape", [(96,), (0, 64), (256, 512), (2, 130, 4256), (2, 3, 4, 32)], ids=str)
def test_scales_change_layout(format, shape, device):
    x = torch.randn(shape, device=device)
    linear, swizzled = bs.quantize(x, format), bs.quantize(x, format, scale_layout="swizzled")
    assert_same_bytes(swizzled.with_scale_layout("linear"), linear)
    column_major = linear.scales if x.dim() == 1 else raw(linear.scales).mT.contiguous().mT.view(linear.scales.dtype)
    for source in (linear, like(linear, scales=column_major)):
        torch.full((swizzled.scales.nbytes,), 255, dtype=torch.uint8, device=device)  # Leaves NaN in the allocator.
        converted = source.with_scale_layout("swizzled")
        assert_same_bytes(converted, swizzled)
        assert converted.data.data_ptr() == linear.data.data_ptr()
        assert converted.scales.dtype == linear.scales.dtype
        assert torch.equal(converted.dequantize(), linear.dequantize())


@pytest.mark.parametrize(("format", "most"), [*zip(bs.FORMATS, [0.1, 0.12, 0.03, 0.06, 0.03, 0.03], strict=True)])
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_round_trip_error(format, most, size, device):
    x = torch.randn(128, 512, device=device) * size
    for tensor_scale in (None, torch.linspace(0.01, 0.02, 128, device=device)[:, None] * size):
        error = bs.quantize(x, format, tensor_scale=tensor_scale).dequantize().double() - x
        assert error.norm() / x.double().norm() < most


@pytest.mark.parametrize("format", FP4)
def test_search_finds_the_best_scale(format, device):
    x = torch.randn(50, 64, device=device)
    q = bs.quantize(x, format, rounding="search", tensor_scale=1.0)
    blocks = x.double().cpu().view(-1, BLOCKS[format][1])
    scale_type = ml_dtypes.float8_e4m3fn if format == "nvfp4" else ml_dtypes.float8_e8m0fnu
    scales = np.arange(1, 127 if format == "nvfp4" else 255, dtype=np.uint8).view(scale_type).astype(np.float64)
    scaled = blocks.numpy() / scales[:, None, None]
    rounded = scaled.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float64)
    least = (((rounded - scaled) * scales[:, None, None]) ** 2).sum(-1).min(0)
    found = (values(q).cpu().view_as(blocks) - blocks).square().sum(-1)
    np.testing.assert_allclose(found.numpy(), least, rtol=1e-5)


@formats
def test_zeros_get_finite_scales(format, device):
    q = bs.quantize(torch.zeros(4, 64, device=device), format)
    assert (values(q) == 0).all()


@pytest.mark.parametrize("tensor_scale", [1e-30, 2e-38])
def test_nvfp4_with_a_tiny_tensor_scale(tensor_scale, device):
    x = torch.randn(64, 64, device=device) * tensor_scale / 10
    q = bs.quantize(x, "nvfp4", tensor_scale=tensor_scale)
    assert (values(q) - x).norm() / x.double().norm() < 0.11


def test_nvfp4_scale_saturates(device):
    q = bs.quantize(torch.full((1, 16), 3000.0, device=device), "nvfp4", tensor_scale=1.0)
    assert int(raw(q.scales)) == 0x7E
    assert (q.dequantize() == 2688).all()


@formats
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_a_non_finite_value_spoils_its_own_block_only(format, bad, device):
    x = torch.ones(130, 256, device=device)
    x[0, 3] = bad
    q = bs.quantize(x, format)
    rows, cols = BLOCKS[format]
    x[:rows, :cols] = torch.nan
    torch.testing.assert_close(q.dequantize(), x, equal_nan=True)
    assert format not in MX or linear_scales(q)[0, 0] == 255
