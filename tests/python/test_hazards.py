"""Faults that users of other libraries have met, with the inputs that showed them, on every kernel family."""

import pytest
import torch
from grouped_oracle import (
    GroupedExpected,
    Groups,
    all_ones,
    check_grouped,
    each_kind,
    integers,
    main_pairs,
    pair_id,
)
from oracle import (
    BLOCKS,
    FLOAT_TYPES,
    FP4,
    FP8_PAIRS,
    MX,
    check_all,
    check_equal,
    check_exactly,
    every_fp8_way,
    formats,
    from_codes,
    inside_poison,
    layouts,
    like,
    one_of_each_kernel,
    ones,
    raw,
    small_integers,
    swizzle,
    values,
)

import blockscale as bs
from blockscale.interop import cublaslt

# The format or dtype of x, and the format of w.
PAIRS = [(torch.bfloat16, format) for format in bs.FORMATS]
PAIRS += [(torch.float16, "nvfp4"), (torch.float32, "mxfp4"), ("nvfp4", "nvfp4"), *FP8_PAIRS]
few_and_many = pytest.mark.parametrize("m", [1, 136])


def pairs_where(condition=lambda kind, format: True):
    return pytest.mark.parametrize("pair", [pair for pair in PAIRS if condition(*pair)], ids=pair_id)


pairs = pairs_where()


def check(x, q, answer, **keywords):
    for name, y in every_fp8_way(x, q, **keywords):
        check_equal(y, answer, name)


def check_groups(x, q, groups, bias=None, alpha=None):
    """Returns the first column of the rows that experts have."""
    expected = GroupedExpected(x, q, groups, bias, alpha, exact=True)
    check_grouped(expected, groups.operand(x), q, bias, each_kind, alpha=alpha)
    return expected.answer[groups.owner >= 0][:, 0].tolist()


def with_poisoned_padding(operand):
    """Swizzled scales, and then slices of larger buffers."""
    if isinstance(operand, torch.Tensor):
        return operand, inside_poison(operand, 0, 16)
    return (
        like(operand, scales=swizzle(operand.scales, padding=-1), scale_layout="swizzled"),
        like(operand, data=inside_poison(operand.data, 0, 16), scales=inside_poison(operand.scales, 0, 6)),
    )


def check_padding(pair, m, n, k, device):
    operands = all_ones(pair[0], (m, k), device), ones((n, k), pair[1], device)
    for x, q in zip(*map(with_poisoned_padding, operands), strict=True):
        check_exactly(x, q, k)


@pytest.mark.gpu
def test_the_pairs_reach_every_family():
    """Otherwise the other tests would pass and say nothing of it."""
    families = set()
    for kind, format in PAIRS:
        x, q = all_ones(kind, (1, 64), "cuda"), ones((128, 64), format, "cuda")
        families |= {name.split("_")[0] for name in one_of_each_kernel(x, q, out_dtype=torch.float32)}
    wanted = {"mma"} | ({"stream", "wgmma", "wgmma8"} if torch.cuda.get_device_capability() == (9, 0) else set())
    if torch.cuda.get_device_capability() >= (9, 0) and cublaslt.build_info()["cublas_version"]:
        wanted.add("cublaslt")
    assert wanted <= families


@pairs
@pytest.mark.parametrize("m", [1, 5, 33, 129])
def test_scales_of_padding_rows_reach_no_real_row(pair, m, device):
    for n in (128, 130):
        check_padding(pair, m, n, 64, device)


@pairs
@pytest.mark.parametrize("k", [16, 80, 464, 2880])
def test_scales_past_the_end_of_k_are_not_used(pair, k, device):
    step = max(BLOCKS[kind][1] if kind in (*FP4, *MX) else 1 for kind in pair)
    for m in (4, 33):
        check_padding(pair, m, 128, max(k - k % step, step), device)


@main_pairs
@pytest.mark.parametrize("masked", [False, True], ids=["offsets", "counts"])
def test_empty_experts(pair, masked, device):
    groups = Groups([0, 3, 0, 129, 0], device, masked)
    q = like(ones((5, 128, 128), pair[1], device), tensor_scale=2.0 ** torch.arange(5, device=device)[:, None, None])
    assert check_groups(all_ones(pair[0], (*groups.shape, 128), device), q, groups) == [256] * 3 + [1024] * 129


@formats
def test_no_tokens_at_any_entry_point(format, device):
    x, q = torch.ones(0, 128, device=device, dtype=torch.bfloat16), ones((256, 128), format, device)
    gate_up, down = ones((2, 256, 128), format, device), ones((2, 128, 128), format, device)
    offsets, ids = (torch.zeros(shape, device=device, dtype=torch.int32) for shape in (3, (0, 2)))
    results = [
        bs.quantize(x, format, scale_layout="swizzled").with_scale_layout("linear").dequantize(),
        bs.quantize(x.repeat(1, 2), format, gate="silu").dequantize(),
        bs.quantize(x, format, rows=ids[:, 0]).dequantize(),
        bs.quantize(x, "nvfp4", offsets=offsets, scale_layout="swizzled_packed").dequantize(),
        bs.quantize(x.expand(2, 0, 128), "nvfp4", counts=offsets[:2]).dequantize()[0],
        bs.prepare(bs.quantize(x, format)).unpack().dequantize(),
        bs.linear(x, q, gate="silu", epilogue=torch.add, aux=(x,), out_format="mxfp8").dequantize(),
        bs.linear(x, down, activations=format)[0],
        bs.grouped_linear(x, down, offsets=offsets, activations=format),
        bs.grouped_linear(x.expand(2, 0, 128), down, counts=offsets[:2])[0],
        bs.moe(x, gate_up, down, ids, ids.float()),
        bs.nn.Linear.from_quantized(ones((128, 128), format, device))(x),
        bs.nn.Experts.from_quantized(gate_up, down)(x, ids, ids.float()),
    ]
    assert [y.shape for y in results] == [x.shape] * len(results)
    assert bs.workspace_bytes(x, q) == bs.moe_workspace_bytes(x, gate_up, down, ids, ids.float()) == 0
    check_equal(bs.linear(x.new_ones(1, 128), q), 128, "the next call")


@pytest.mark.parametrize("n", [2880, 5760])
@pytest.mark.parametrize("kind", [torch.bfloat16, "mxfp8"], ids=str)
def test_the_sizes_of_gpt_oss(n, kind, device):
    q = ones((2, n, 2880), "mxfp4", device)
    q.scales[1] += 1
    for counts in ([1, 1], [17, 17]) if device == "cuda" else ([17, 1],):
        groups = Groups(counts, device, rows=sum(counts))
        x, call = all_ones(kind, (sum(counts), 2880), device), groups.keywords | {"out_dtype": torch.float32}
        for label, w in layouts(q).items():
            for name in set(each_kind(bs.algorithms(x, w, **call))) - {"reference"}:
                y = bs.grouped_linear(x, w, algorithm=name, **call)
                check_equal(y, 2880 * (groups.owner[:, None] + 1), f"{label} {name}")
                y.fill_(torch.nan)


@pairs_where(lambda kind, format: format == "fp8_128x128")
@few_and_many
def test_rows_past_the_last_whole_block_have_their_own_scale(pair, m, device):
    q = like(ones((576, 128), "fp8_128x128", device), scales=torch.arange(1.0, 6, device=device)[:, None])
    check(all_ones(pair[0], (m, 128), device), q, 128 * (torch.arange(576) // 128 + 1))


@pairs
def test_a_batch_that_is_a_slice(pair, device):
    """The sums are exact, so these are the bits of a contiguous copy in any kernel."""
    whole, q = integers(pair[0], (4, 16, 128), device), small_integers((40, 128), pair[1], device)
    if isinstance(whole, torch.Tensor):
        check(whole[:, :8], q, whole[:, :8].double() @ values(q).T)
    else:
        check(like(whole, data=whole.data[:, :8], scales=whole.scales[:, :8]), q, values(whole)[:, :8] @ values(q).T)


@pairs
@few_and_many
def test_fused_shards_keep_their_tensor_scales(pair, m, device):
    scale = torch.tensor([1.0] * 128 + [0.5] * 32 + [0.3] * 32, device=device)
    q = like(ones((192, 64), pair[1], device), tensor_scale=scale[:, None])
    check(all_ones(pair[0], (m, 64), device), q, 64 * scale)


@pairs
@few_and_many
def test_a_tensor_scale_is_neither_dropped_nor_inverted(pair, m, device):
    q = from_codes(torch.full((128, 64), 6.0, device=device), pair[1])
    if pair[1] == "nvfp4":
        raw(q.scales).fill_(0x7E)
    x, scale = all_ones(pair[0], (m, 64), device), 1 / float(values(q)[0, 0])
    for given in (scale, torch.tensor(scale, device=device)):
        cases = [(x, like(q, tensor_scale=given))] + ([(like(x, tensor_scale=given), q)] if pair[0] in BLOCKS else [])
        for operands in cases:
            for name, y in every_fp8_way(*operands):
                check_all((y - 64).abs() <= 64 * 2**-23, y, 64, name)


@formats
def test_an_input_of_zeros_gives_zeros_with_a_derived_scale(format, device):
    x, q = torch.zeros(4, 64, device=device, dtype=torch.bfloat16), ones((128, 64), format, device)
    check(x, q, 0, activations=format)
    check(bs.quantize(x, format), q, 0)
    check(x + 1, bs.quantize(x, format), 0)
    groups = Groups([2, 0, 2], device, rows=4)
    x[2:] = 2688
    y = bs.grouped_linear(bs.quantize(x, "nvfp4", **groups.keywords), ones((3, 8, 64), format, device))
    check_equal(y, x[:, :1] * 64, "an expert that has only zeros, and one that has nothing")


@few_and_many
def test_fused_quantizers_saturate_the_nvfp4_scale(m, device):
    x, q = torch.full((m, 64), 3000.0, device=device, dtype=torch.float16), ones((128, 64), "nvfp4", device)
    check_exactly(x, q, 64 * 2688, activations="nvfp4", activation_scale=1.0)
    keywords = {"alpha": 1 / 64, "out_format": "nvfp4", "out_scale": 1.0}
    for name in one_of_each_kernel(x, q, **keywords):
        y = bs.linear(x, q, algorithm=name, **keywords)
        check_equal(raw(y.scales), 0x7E, name)
        check_equal(values(y), 2688, name)


@formats
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_the_largest_floats_get_no_nan_byte(format, dtype, device):
    x = torch.full((4, 128), torch.finfo(dtype).max, device=device, dtype=dtype)
    roundings = ["floor", "ceil", "even", "rceil"] * (format in MX) + ["search"] * (format in FP4)
    for rounding in (None, *roundings):
        for scale in (None, 1.0):
            found = values(bs.quantize(x, format, rounding=rounding, tensor_scale=scale))
            assert ((found > 0) & found.isfinite()).all(), (rounding, scale)


@pairs_where(lambda kind, format: format in FP4)
@few_and_many
def test_the_even_element_is_the_low_nibble(pair, m, device):
    q, x = ones((16, 64), pair[1], device), torch.eye(2, 64, device=device).repeat(m, 1)
    raw(q.data).fill_(0x21)
    check(from_codes(x, pair[0]) if pair[0] in BLOCKS else x.to(pair[0]), q, [[0.5], [1.0]] * m)
    check(q, from_codes(x, "mxfp8"), [0.5, 1.0] * m)


@pairs_where(lambda kind, format: kind in BLOCKS)
def test_nan_stays_in_its_row_when_x_is_quantized(pair, device):
    x, q = torch.ones(2, 64, device=device), ones((128, 64), pair[1], device)
    x[0, 5] = torch.nan
    quantized = bs.quantize(x, pair[0])
    assert pair[0] not in MX or raw(quantized.scales)[0, 0] == 255
    for operand in (x, quantized):
        for name, y in every_fp8_way(operand, q, activations=pair[0]):
            assert y[0].isnan().all(), name
            # Scales that are not powers of two are rounded.
            check_all((y[1] - 64).abs() <= (0 if pair[0] in MX else 64 * 2**-21), y[1], 64, name)


@pairs
@pytest.mark.parametrize("m", [1, 40])
def test_alpha_and_bias_are_applied(pair, m, device):
    x, q = all_ones(pair[0], (m, 64), device), ones((20, 64), pair[1], device)
    for out_dtype in FLOAT_TYPES:
        bias = torch.full((20,), 3.0, device=device, dtype=out_dtype)
        for alpha in (0.5, torch.tensor(0.5, device=device)):
            check_exactly(x, q, 35, bias, out_dtype, alpha=alpha)
    assert bs.linear(x, q).dtype == (torch.bfloat16 if pair[0] in BLOCKS else pair[0])


@main_pairs
def test_alpha_and_bias_are_applied_to_groups(pair, device):
    groups, bias = Groups([1, 0, 40], device), torch.full((24,), 3.0, device=device)
    x, q = all_ones(pair[0], (*groups.shape, 64), device), ones((3, 24, 64), pair[1], device)
    assert check_groups(x, q, groups, bias, 0.5) == [35] * 41
