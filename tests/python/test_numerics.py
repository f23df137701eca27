"""The numerical contract of `linear`."""

import pytest
import torch
from oracle import (
    BLOCKWISE,
    FP4,
    HALF_TYPES,
    MX,
    Expected,
    check_equal,
    check_every_way,
    check_exactly,
    every_code,
    every_way,
    formats,
    from_codes,
    half_types,
    like,
    ones,
    random_weight,
    raw,
    scale_samples,
    small_integers,
    values,
)

import blockscale as bs

few_and_many = pytest.mark.parametrize("m", [3, 12, 40])


@formats
@half_types
@pytest.mark.parametrize("m", [8, 32])
def test_every_code_with_every_scale(format, dtype, m, device):
    """Each row holds one code and one scale, and x picks one element, so each output is a single exact product."""
    q = every_code(format, scale_samples(format, device))
    exact = values(q)[:, 0].float()
    for name, y in every_way(torch.eye(m, 32, device=device, dtype=dtype), q, out_dtype=torch.float32):
        check_equal(y, exact.where(exact.isfinite(), torch.nan), name)


@formats
@half_types
@few_and_many
def test_small_integers_sum_exactly(format, dtype, m, device):
    """One dropped, repeated or misplaced term changes the answer, which a tolerance could hide."""
    n, k = 150, 2336
    q = small_integers((n, k), format, device, most=4, steps=3)
    x = torch.randint(-8, 9, (m, k), device=device).to(dtype)
    check_exactly(x, q, x.double() @ values(q).T)


@formats
@pytest.mark.parametrize("dtype", [*HALF_TYPES, torch.float32], ids=str)
def test_x_keeps_all_its_bits(format, dtype, device):
    x = torch.randn(9, 128, device=device, dtype=dtype) * torch.logspace(-7, 4, 128, device=device).to(dtype)
    check_exactly(x, from_codes(torch.eye(128, device=device), format), x)


@formats
@half_types
@few_and_many
def test_frobenius_error_on_gaussian_data(format, dtype, m, device):
    q = bs.quantize(torch.randn(96, 4096, device=device), format)
    x = torch.randn(m, 4096, device=device, dtype=dtype)
    expected = Expected(x, q)
    for name, y in every_way(x, q, out_dtype=torch.float32):
        assert expected.relative_error(y) < 1e-4, name


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8_1x128"])
@half_types
@pytest.mark.parametrize("m", [2, 20])
@pytest.mark.parametrize("k", [16384, 32768, 131072, 1048576])
def test_long_sums_of_positive_terms(format, dtype, m, k, device):
    q = bs.quantize(torch.randn(4, k, device=device).abs(), format)
    x = torch.randn(m, k, device=device, dtype=dtype).abs()
    expected, w = Expected(x, q), bs.prepare(q)
    for name in bs.algorithms(x, w, out_dtype=torch.float32):
        expected.check(bs.linear(x, w, algorithm=name, out_dtype=torch.float32), name)


@half_types
@few_and_many
@pytest.mark.parametrize("k", [4096, 8192, 40960])
def test_small_terms_after_a_large_one(dtype, m, k, device):
    """Each is just too small for the tensor cores to add to the first, so together they must not be left to them."""
    x = torch.full((m, k), 0.95 * 2**-15, device=device, dtype=dtype)
    x[:, 0] = 2**10
    check_every_way(x, ones((70, k), "mxfp4", device))


@formats
@few_and_many
@pytest.mark.parametrize("size", [100, 2.0**20, 2.0**60])
def test_outlier_channels(format, m, size, device):
    x, w = torch.randn(m, 1024, device=device), torch.randn(80, 1024, device=device)
    x[:, 256:384] *= size
    w[:, 256:384] /= size
    w[3, 700] *= size
    check_every_way(x.bfloat16(), bs.quantize(w, format))


@pytest.mark.parametrize("format", [*MX, *BLOCKWISE])
@half_types
@few_and_many
@pytest.mark.parametrize("span", [8, 22, 24, 30, 200])
def test_scales_of_any_span_in_one_row(format, dtype, m, span, device):
    """Each row of x picks one block, so a small block is not hidden by the bound that a large one allows."""
    k = 1280
    q = random_weight((140, k), format, device)
    highest = 100 if span == 200 else 5
    exponents = highest - torch.randint(0, span + 1, q.scales.shape, device=device)
    scales = (exponents + 127).to(torch.uint8) if format in MX else torch.exp2(exponents.float()) * 1.37
    picked = torch.arange(k, device=device) // 32 == torch.arange(m, device=device)[:, None] * 7 % (k // 32)
    check_every_way(torch.randn(m, k, device=device, dtype=dtype) * picked, like(q, scales=scales))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8_1x128", "mxfp4"])
def test_warpgroups_of_one_block_may_take_different_routes(format):
    q = random_weight((4096, 512), format, "cuda")
    wide = torch.randperm(64, device="cuda")[:32] * 64
    raw(q.scales)[wide, 1] += 20 << (23 if format in BLOCKWISE else 0)
    x = torch.randn(4096, 512, device="cuda", dtype=torch.bfloat16)
    expected, w = Expected(x, q), bs.prepare(q)
    for name in ("wgmma_160x128", "wgmma_256x128", "wgmma_128x256") * 3:
        expected.check(bs.linear(x, w, algorithm=name), name)


@formats
@half_types
@few_and_many
def test_zero_blocks_and_zero_scales(format, dtype, m, device):
    w = torch.randn(140, 1024, device=device)
    w[:, :128] = w[5] = w[20:60, 512:640] = 0
    q = bs.quantize(w, format)
    if format not in MX:
        raw(q.scales)[:, -2] = 0
    check_every_way(torch.randn(m, 1024, device=device, dtype=dtype), q)


@formats
@half_types
@few_and_many
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_non_finite_values_spoil_only_what_depends_on_them(format, dtype, m, bad, device):
    x, w = torch.randn(m, 640, device=device, dtype=dtype), torch.randn(300, 640, device=device)
    x[1, 333] = w[137, 500] = bad
    q = bs.quantize(w, format)
    if format not in FP4:
        raw(q.data)[9, 77] = 0xFF
    spoiled_columns = (128 if format == "fp8_128x128" else 1) + (format not in FP4)
    assert int((~Expected(x, q).answer[0].isfinite()).sum()) == spoiled_columns
    check_every_way(x, q)


@formats
@few_and_many
def test_fp16_output_overflows_only_if_the_answer_does(format, m, device):
    q = like(ones((32, 1024), format, device), tensor_scale=2.0**-12)
    x = torch.full((m, 1024), 32768.0, device=device, dtype=torch.float16)
    check_exactly(x, q, 8192, out_dtype=torch.float16)
    check_exactly(x, q, torch.inf, out_dtype=torch.float16, alpha=8)


@formats
@few_and_many
@pytest.mark.parametrize(("x_size", "w_size"), [(2.0**90, 2.0**-90), (2.0**-90, 2.0**90), (2.0**-40, 2.0**-40)])
def test_very_large_and_small_operands(format, m, x_size, w_size, device):
    q = bs.quantize(torch.randn(40, 512, device=device) * w_size, format)
    check_every_way((torch.randn(m, 512, device=device) * x_size).bfloat16(), q)


@formats
def test_the_same_call_gives_the_same_bits(format, device):
    w = bs.prepare(random_weight((200, 2048), format, device))
    for m in (1, 16, 64):
        x = torch.randn(m, 2048, device=device, dtype=torch.bfloat16)
        first, *others = (bs.linear(x, w, out_dtype=torch.float32) for _ in range(4))
        assert all(torch.equal(first, other) for other in others)
