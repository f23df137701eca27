"""Routings, formats, layouts and options of `grouped_linear`."""

import random

import pytest
import torch
from grouped_oracle import (
    EVERY_WIDTH,
    FEW_PAIRS,
    GROUP_FORMATS,
    MAIN_PAIRS,
    ROW_LAYOUTS,
    GroupedExpected,
    Groups,
    PoisonedAllocations,
    all_ones,
    best_layout,
    bits,
    check_grouped,
    each_ending,
    each_kind,
    each_loop,
    every_layout,
    exact_operands,
    few_bits,
    gaussian,
    grouped_calls,
    integers,
    main_pairs,
    n_major,
    pair_id,
    poison,
    ragged,
)
from oracle import (
    BLOCKS,
    BLOCKWISE,
    FLOAT_TYPES,
    FP4,
    FP8_FORMATS,
    FP8_PAIRS,
    HALF_TYPES,
    MX,
    aligned_inside_poison,
    check_all,
    check_equal,
    formats,
    from_codes,
    inside_poison,
    is_fp8,
    layouts,
    like,
    ones,
    random_weight,
    raw,
    small_integers,
    swizzle,
    values,
)

import blockscale as bs

few_pairs = pytest.mark.parametrize("pair", FEW_PAIRS, ids=pair_id)
arrangements = pytest.mark.parametrize("masked", [False, True], ids=["offsets", "counts"])
# Each way of decoding w meets each way of reading x.
KERNEL_PAIRS = [(dtype, format) for dtype in HALF_TYPES for format in bs.FORMATS] + FP8_PAIRS


def check_exactly(x, q, groups, bias=None, alpha=None, **keywords):
    expected = GroupedExpected(x, q, groups, bias, alpha, exact=True)
    check_grouped(expected, groups.operand(x), q, bias, alpha=alpha, **keywords)
    return expected.answer


@formats
@pytest.mark.parametrize("kind", [*FLOAT_TYPES, *bs.FORMATS], ids=str)
@arrangements
def test_every_pairing_sums_small_integers_exactly(kind, format, masked, device):
    groups = ragged(device, masked)
    x, q = exact_operands((kind, format), groups, 136 if device == "cuda" else 24, 288)
    check_exactly(x, q, groups, dtypes=(torch.float16 if masked else torch.float32,))


@formats
@pytest.mark.parametrize("kind", [*FLOAT_TYPES, *bs.FORMATS], ids=str)
def test_every_pairing_on_gaussian_data(kind, format, device):
    groups = ragged(device)
    k = 333 if format in BLOCKWISE and kind in (*FLOAT_TYPES, *BLOCKWISE) else 352
    x, q = gaussian(kind, (*groups.shape, k), device), random_weight((groups.experts, 77, k), format, device)
    expected, w = GroupedExpected(x, q, groups), best_layout(x, q)
    check_grouped(expected, groups.operand(x), w, dtypes=(torch.float32,))
    y = bs.grouped_linear(x, q, **groups.keywords)
    assert y.dtype == (torch.bfloat16 if kind in BLOCKS else kind)
    expected.check(y, bs.algorithms(x, q, **groups.keywords)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("pair", KERNEL_PAIRS, ids=pair_id)
@arrangements
def test_each_kind_of_algorithm_at_every_width(pair, masked):
    """There are more tiles than SMs, and the rings go round more than once."""
    groups = Groups(EVERY_WIDTH, "cuda", masked)
    x, q = exact_operands(pair, groups, 328, 1184)
    bias = torch.randint(-9, 10, (groups.experts, 328), device="cuda").float()
    expected = GroupedExpected(x, q, groups, bias, exact=True)
    check_grouped(expected, groups.operand(x), best_layout(x, q), bias, each_kind)


@pytest.mark.gpu
@main_pairs
@pytest.mark.parametrize("counts", [(0, 5, 0, 1), (37, 0, 300, 9)], ids=str)
@arrangements
def test_few_tiles_with_a_long_k(pair, counts, masked):
    """Tiles are shared along K only while there are idle SMs."""
    groups = Groups(counts, "cuda", masked)
    x, q = exact_operands(pair, groups, 136, 3616)
    expected = GroupedExpected(x, q, groups, exact=True)
    check_grouped(expected, groups.operand(x), best_layout(x, q), choose=each_kind)


@pytest.mark.gpu
@few_pairs
def test_every_algorithm(pair):
    groups = Groups(EVERY_WIDTH, "cuda")
    x, q = exact_operands(pair, groups, 584, 416)
    expected = GroupedExpected(x, q, groups, exact=True)
    check_grouped(expected, groups.operand(x), best_layout(x, q), choose=list, dtypes=(torch.bfloat16,))


@pytest.mark.gpu
@arrangements
def test_which_kernels_are_on_offer(masked):
    """Without them, the other tests would pass and say nothing of them."""
    groups = Groups(EVERY_WIDTH, "cuda", masked)
    for format in bs.FORMATS:
        q = ones((groups.experts, 328, 288), format, "cuda")
        for kind in (torch.bfloat16, *bs.FORMATS):
            names = bs.algorithms(all_ones(kind, (*groups.shape, 288), "cuda"), q, **groups.keywords)
            assert len(set(names)) == len(names), (kind, format, names)
            assert any(map(is_fp8, names)) == ({kind, format} <= set(FP8_FORMATS)), (kind, format, names)
            for prefix in ("wgmma_16x", "wgmma_128x", *["wgmma8_16x", "wgmma8_128x"] * any(map(is_fp8, names))):
                assert any(name.startswith(prefix) for name in names), (kind, format, prefix, names)
    groups = Groups((37, 0, 300, 9), "cuda", masked)
    x, q = ones((*groups.shape, 3616), "fp8_1x128", "cuda"), ones((4, 136, 3616), "fp8_128x128", "cuda")
    names = bs.algorithms(x, q, **groups.keywords)
    for word in ("_ways", "_split", "_half", "_swapped"):
        assert any(word in name for name in names), (word, names)


@pytest.mark.gpu
@few_pairs
def test_more_tiles_than_the_blocks_list_at_once(pair):
    """264 blocks list 128 tiles each, and 3000 experts have at least 12 tiles each. They share seven matrices."""
    experts, n, k = 3000, 3072, 128
    groups = Groups([130 if expert % 700 == 3 else 1 + expert % 3 for expert in range(experts)], "cuda")
    x, bank = integers(pair[0], (*groups.shape, k), "cuda"), small_integers((7, n, k), pair[1], "cuda")
    picks, scale = torch.arange(experts, device="cuda") % 7, few_bits(experts, 1, 1, device="cuda")
    q = like(bank, data=raw(bank.data)[picks], scales=bank.scales[picks], tensor_scale=scale)
    a = values(x) if pair[0] in BLOCKS else x.double()
    answer = sum((a * (groups.by_row(picks) == pick)) @ b.T for pick, b in enumerate(values(bank)))
    answer = (answer * groups.by_row(scale)).bfloat16()
    out = groups.output(n, torch.bfloat16)
    for note, w, name in grouped_calls(x, best_layout(x, q), None, each_ending, out=out, **groups.keywords):
        bs.grouped_linear(x, w, out=out, algorithm=name, **groups.keywords)
        groups.check(out == answer, out, answer, note)
        groups.check_unwritten(out, note)


ROUTINGS = {
    "one expert": [37],
    "one token": [0, 0, 1, 0],
    "all on the first": [300, 0, 0, 0, 0],
    "all on the last of 1025": [0] * 1024 + [300],
    "1024 experts": [expert % 3 for expert in range(1024)],
    "3001 experts": [70 if expert % 997 == 2 else expert % 7 // 5 * (1 + expert % 4) for expert in range(3001)],
}


@few_pairs
@pytest.mark.parametrize("routing", ROUTINGS)
@arrangements
def test_extreme_routings(pair, routing, masked, device):
    """No row is left over, so the last tile ends where x does."""
    counts = ROUTINGS[routing]
    if masked and len(counts) > 1000:
        counts = [min(count, 4) for count in counts]
    groups = Groups(counts, device, masked, rows=max(counts) if masked else sum(counts))
    x, q = integers(pair[0], (*groups.shape, 64), device), small_integers((len(counts), 8, 64), pair[1], device)
    check_exactly(x, q, groups, few_bits(len(counts), 8, device=device), dtypes=(torch.bfloat16,))


@formats
@pytest.mark.parametrize(
    ("counts", "rows", "n", "k"),
    [([0, 0, 0], 0, 8, 128), ([0, 0, 0], 5, 8, 128), ([2, 0, 1], 5, 0, 128), ([2, 0, 1], 5, 24, 0)],
    ids=["no rows", "no row is routed", "n of 0", "k of 0"],
)
@arrangements
def test_empty_problems(format, counts, rows, n, k, masked, device):
    groups, bias = Groups(counts, device, masked, rows), torch.randn(3, n, device=device)
    q, x = bs.quantize(torch.ones(3, n, k, device=device), format), torch.ones(*groups.shape, k, device=device).half()
    for operand, activations in ((x, None), (x, format), (bs.quantize(x, format), None)):
        for label, w in layouts(q).items():
            with PoisonedAllocations(label):
                y = bs.grouped_linear(operand, w, bias, activations=activations, **groups.keywords)
            assert y.shape == (*groups.shape, n)
            check_equal(y, groups.by_row(bias).where(groups.live, torch.nan) if n else 0, label)
            groups.check_unwritten(y, label)


@pytest.mark.parametrize("pair", [MAIN_PAIRS[1], *MAIN_PAIRS[3:]], ids=pair_id)
@pytest.mark.parametrize(
    "option", ["expert scales", "row scales", "bias", "shared bias", "alphas", "alphas of three axes", "all"]
)
@arrangements
def test_what_is_applied_to_each_expert(pair, option, masked, device):
    groups, n = ragged(device, masked), 133 if device == "cuda" else 13
    experts, (x, q) = groups.experts, exact_operands(pair, groups, n, 256)
    factors = lambda *shape: few_bits(*shape, device=device)  # noqa: E731
    w_scale = {"expert scales": factors(experts, 1, 1), "row scales": factors(experts, n, 1), "all": factors(n, 1)}
    bias = {"bias": factors(experts, n).bfloat16(), "shared bias": factors(n), "all": factors(experts, n)}.get(option)
    alphas = -factors(experts, 2)[:, 0]
    alpha = {"alphas": alphas, "alphas of three axes": alphas[:, None, None], "all": alphas, "bias": 0.75}.get(option)
    q, expert_scale = like(q, tensor_scale=w_scale.get(option)), None
    if pair[0] in BLOCKS and option in ("expert scales", "all"):
        expert_scale = factors(experts, 1, 1)
        x = like(x, tensor_scale=groups.by_row(expert_scale))
    elif pair[0] in BLOCKS and option == "row scales":
        x = like(x, tensor_scale=factors(*groups.shape, 1).where(groups.live, torch.nan))
    expected = GroupedExpected(x, q, groups, bias, alpha, exact=True)
    check_grouped(expected, groups.operand(x, expert_scale=expert_scale), best_layout(x, q), bias, alpha=alpha)


@pytest.mark.parametrize("format", [format for format in bs.FORMATS if format not in FP4])
@pytest.mark.parametrize("kind", [torch.bfloat16, "mxfp8", "fp8_1x128"], ids=str)
@arrangements
def test_n_major_weights(kind, format, masked, device):
    groups = ragged(device, masked)
    x, q = exact_operands((kind, format), groups, 144, 288)
    turned = like(q, data=n_major(q.data), scales=n_major(q.scales))
    weights = {"N-major": turned, **best_layout(x, turned)}
    check_grouped(GroupedExpected(x, q, groups, exact=True), groups.operand(x), weights, dtypes=(torch.bfloat16,))


@pytest.mark.parametrize("x_format", GROUP_FORMATS)
@pytest.mark.parametrize("format", ["mxfp4", "fp8_128x128"])
@pytest.mark.parametrize("layout", ["swizzled", *ROW_LAYOUTS, "swizzled and masked"])
def test_swizzled_scales_with_poison_in_their_padding(x_format, format, layout, device):
    """The two rules for padding start these groups at different rows."""
    groups = Groups([3, 0, 130, 128, 0, 0, 1, 257], device, masked="masked" in layout)
    x, q = exact_operands((x_format, format), groups, 40, 544)
    w = like(q, scales=swizzle(q.scales, -1), scale_layout="swizzled")
    operand = groups.operand(x, layout.split()[0])
    check_grouped(GroupedExpected(x, q, groups, exact=True), operand, {"swizzled": w}, dtypes=(torch.bfloat16,))


@pytest.mark.parametrize("format", GROUP_FORMATS)
@pytest.mark.parametrize("layout", ["linear", *ROW_LAYOUTS])
def test_x_brings_its_own_offsets(format, layout, device):
    groups = ragged(device)
    source, scales = torch.randn(*groups.shape, 160, device=device), torch.rand(groups.experts, device=device) + 0.5
    q = random_weight((groups.experts, 24, 160), "mxfp4", device)
    expected = GroupedExpected(groups.quantized(source, format, groups.by_row(scales)), q, groups)
    with PoisonedAllocations():
        x = bs.quantize(source, format, tensor_scale=scales, scale_layout=layout, offsets=groups.index)
    expected.check(bs.grouped_linear(x, q), bs.algorithms(x, q)[0])


@pytest.mark.parametrize("layout", ROW_LAYOUTS)
def test_a_scale_buffer_may_be_larger_than_needed(layout, device):
    groups = ragged(device)
    x, q = exact_operands(("nvfp4", "nvfp4"), groups, 24, 288)
    scales = groups.swizzle(x.scales, layout, -1)
    scales = torch.cat([scales, poison((640, scales.shape[1]), scales.dtype, device)])
    operand = like(x, scales=scales, scale_layout=layout, offsets=groups.index)
    check_grouped(GroupedExpected(x, q, groups, exact=True), operand, q)


def shuffles(experts, k, format, device):
    """Weights that show each element of x, so that one rounded the wrong way is not lost in a sum."""
    return from_codes(torch.stack([torch.eye(k, device=device).roll(expert, 0) for expert in range(experts)]), format)


@pytest.mark.parametrize("activations", bs.FORMATS)
@pytest.mark.parametrize("kind", ["none", "number", "one value", "rows", "experts", "experts of three axes"])
@arrangements
def test_x_is_rounded_as_quantize_rounds_it(activations, kind, masked, device):
    """Rows differ in size, so NVFP4 with a scale for each expert would fail, and its given scales saturate."""
    groups = ragged(device, masked)
    spans_groups = activations == "fp8_128x128" and not masked
    x = torch.randn(*groups.shape, 160, device=device) * torch.exp2(torch.rand(*groups.shape, 1, device=device) * 8 - 6)
    x = groups.filled(x.to(torch.float32 if kind == "number" else torch.bfloat16))
    rows, experts = (
        (torch.rand(*shape, 1, device=device) + 0.5) / 2000 for shape in (groups.shape, (groups.experts, 1))
    )
    given, by_row = {
        "none": (None, None),
        "number": (0.0007, 0.0007),
        "one value": (experts[0, 0, 0], experts[0, 0, 0]),
        "rows": (rows, rows),
        "experts": (experts.flatten(), groups.by_row(experts)),
        "experts of three axes": (experts, groups.by_row(experts)),
    }[kind]
    q, keywords = (
        shuffles(groups.experts, 160, "mxfp4", device),
        {"activations": activations, "activation_scale": given},
    )
    if spans_groups and "experts" in kind:
        with pytest.raises(ValueError, match="grouped_linear: activation_scale must"):
            bs.grouped_linear(x, q, **groups.keywords, **keywords)
        return
    expected = GroupedExpected(groups.quantized(x, activations, by_row), q, groups)
    weights = {"hinted": bs.prepare(q, activations=activations)}
    check_grouped(expected, x, weights, dtypes=(torch.float32,), **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [*MAIN_PAIRS[3:], ("mxfp4", "mxfp4"), ("fp8_1x128", "mxfp4")], ids=pair_id)
def test_x_is_quantized_for_every_tile_capacity(pair):
    groups = Groups(EVERY_WIDTH, "cuda")
    x = groups.filled(torch.randn(*groups.shape, 416, device="cuda", dtype=torch.bfloat16))
    q = random_weight((groups.experts, 136, 416), pair[1], "cuda")
    expected = GroupedExpected(groups.quantized(x, pair[0]), q, groups)
    weights = {"hinted": bs.prepare(q, activations=pair[0])}
    check_grouped(expected, x, weights, choose=each_kind, dtypes=(torch.bfloat16,), activations=pair[0])


@arrangements
def test_approximate_is_exact_on_what_e4m3_holds(masked, device):
    groups = ragged(device, masked)
    x = torch.randint(-7, 8, (*groups.shape, 288), device=device).bfloat16()
    x[..., ::32] = 7  # 448 over a power of two, so any recipe scales by a power of two.
    q = small_integers((groups.experts, 72, 288), "nvfp4", device, most=1)
    assert any(map(is_fp8, bs.algorithms(x, q, approximate=True, **groups.keywords))) == (device == "cuda")
    check_exactly(x, q, groups, approximate=True)


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize("kind", [*HALF_TYPES, "mxfp8"], ids=str)
@arrangements
def test_experts_whose_scales_span_any_range(kind, format, masked, device):
    """Each row of x picks one block, so a small block is not hidden by the bound that a large one allows."""
    groups, k = ragged(device, masked), 640
    q = random_weight((groups.experts, 72, k), format, device)
    spans = torch.tensor([0, 100, 0, 200, 12, 0, 200, 40, 200], device=device)[: groups.experts, None, None]
    exponents = spans // 2 - (torch.rand(q.scales.shape, device=device) * spans).long()
    q = like(q, scales=(exponents + 120).to(torch.uint8))
    blocks = torch.randint(0, k // 32, (*groups.shape, 1), device=device)
    x = torch.randn(*groups.shape, k, device=device) * (torch.arange(k, device=device) // 32 == blocks)
    x = bs.quantize(x, kind) if kind in BLOCKS else x.to(kind)
    check_grouped(GroupedExpected(x, q, groups), groups.operand(x), best_layout(x, q))


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
@pytest.mark.parametrize("fused", [False, True])
@arrangements
def test_outliers_in_x_lose_no_block_of_any_row(format, fused, masked, device):
    """Whole rows, and single blocks, are far from their neighbours in the same expert and the next."""
    groups = ragged(device, masked)
    source = torch.randn(*groups.shape, 256, device=device, dtype=torch.bfloat16)
    source[..., ::5, 40] *= 2.0**30
    source[..., 2::7, :] *= 2.0**-40
    source[..., 3::64, 130:] *= 2.0**70
    x, q = groups.quantized(source, format), shuffles(groups.experts, 256, format, device)
    operand = groups.operand(source if fused else x)
    check_grouped(GroupedExpected(x, q, groups), operand, best_layout(x, q), choose=each_ending, activations=format)


@main_pairs
@arrangements
def test_nan_reaches_only_what_depends_on_it(pair, masked, device):
    """It is in the first and last rows of an expert, in a busy expert's weight, and in all of the empty ones."""
    groups = ragged(device, masked)
    x, q = gaussian(pair[0], (*groups.shape, 288), device), random_weight((groups.experts, 136, 288), pair[1], device)
    bias, alpha = torch.randn(groups.experts, 136, device=device), torch.ones(groups.experts, device=device)
    rows = bits(x.scales if pair[0] in BLOCKS else x)[groups.slices[3]]
    rows[0, 0], rows[-1, -1], bits(q.scales)[4, -1, 1] = -1, -1, -1
    for expert in (0, 2, 6):
        bits(q.data)[expert], bits(q.scales)[expert], bias[expert], alpha[expert] = -1, -1, torch.nan, torch.nan
    expected = GroupedExpected(x, q, groups, bias, alpha)
    assert expected.answer[groups.slices[3]].isnan().sum() == 2 * 136
    check_grouped(expected, groups.operand(x), q, bias, each_ending, alpha=alpha)


@few_pairs
def test_positive_data_with_a_long_k(pair, device):
    """The tensor cores' own sums would lose too much of it."""
    groups, k = Groups([70, 0, 3] if device == "cuda" else [2, 0, 3], device), 32768
    x, w = torch.randn(*groups.shape, k, device=device).abs(), torch.randn(3, 16, k, device=device).abs()
    x, q = bs.quantize(x, pair[0]) if pair[0] in BLOCKS else x.to(pair[0]), bs.quantize(w, pair[1])
    check_grouped(GroupedExpected(x, q, groups), groups.operand(x), best_layout(x, q), choose=each_ending)


@few_pairs
@pytest.mark.parametrize("expected_rows", [1, 100_000])
@arrangements
def test_expected_rows_is_only_a_hint(pair, expected_rows, masked, device):
    groups = ragged(device, masked)
    x, q = exact_operands(pair, groups, 72, 1056)
    expected = GroupedExpected(x, q, groups, exact=True)
    keywords = {"expected_rows": expected_rows, "dtypes": (torch.bfloat16,)}
    check_grouped(expected, groups.operand(x), best_layout(x, q), choose=each_ending, **keywords)


def check_any_strides_and_options(pick, format, kind, device):
    def place(tensor):
        transposed = pick(False, False, False, True)
        if pick(False, True):
            return aligned_inside_poison(tensor, transposed)
        return inside_poison(tensor, pick(0, 0, 1, 16), pick(0, 0, 3, 16), transposed)

    def scale(*shapes):
        shape = pick(None, 0.3, (), *shapes)
        return torch.rand(shape, device=device) + 0.5 if isinstance(shape, tuple) else shape

    experts, masked, n = pick(1, 3, 5), pick(False, True), pick(1, 16, 63, 136)
    groups = Groups([pick(0, 1, 5, 16, 17, 50, 139) for _ in range(experts)], device, masked)
    k = pick(32, 96, 128, 640) + (pick(0, 5, 16) if {format, kind} <= {*BLOCKWISE, None} else 0)
    layout, w_scale = pick("linear", "linear", "swizzled"), scale((n, 1), (experts, 1, 1), (experts, n, 1))
    q = random_weight((experts, n, k), format, device, scale_layout=layout, tensor_scale=w_scale)
    q = like(q, data=place(q.data), scales=place(q.scales) if layout == "linear" else q.scales)

    activations = kind and pick(None, None, kind)
    if kind and not activations:
        plain = random_weight((*groups.shape, k), kind, device, tensor_scale=scale((*groups.shape, 1)))
        x = like(plain, data=place(plain.data), scales=place(plain.scales))
    else:
        x = place(torch.randn(*groups.shape, k, device=device).to(pick(*FLOAT_TYPES)))
        plain = groups.quantized(x, activations) if activations else x
    bias_shape = pick(None, (n,), (experts, n))
    bias = bias_shape and torch.randn(*bias_shape, 2, device=device).to(pick(*FLOAT_TYPES))[..., 0]
    alpha = scale((experts,), (experts, 1, 1))
    expected = GroupedExpected(plain, q, groups, bias, alpha)

    out = place(poison(expected.answer.shape, pick(*FLOAT_TYPES), device))
    index = groups.index.to(pick(torch.int32, torch.int64))
    index = pick(index, torch.stack([~index, index, ~index], 1)[:, 1])
    label, w = pick(*every_layout(x, q).items())
    keywords = {"counts" if masked else "offsets": index, "alpha": alpha, "out": out, "activations": activations}
    case = f"x {list(x.shape)}, {activations=}, {label} {q}, out strides {out.stride()}, index {index.dtype}"
    for name in each_loop(bs.algorithms(x, w, bias, **keywords)):
        bs.grouped_linear(x, w, bias, algorithm=name, **keywords)
        expected.check(out, note := f"{name}, {case}")
        groups.check_unwritten(out, note)


@formats
@pytest.mark.parametrize("kind", [None, "nvfp4", "mxfp4", "mxfp8", "fp8_1x128"])
def test_any_strides_and_options(format, kind, device):
    choice = random.Random(f"{kind} {format}").choice
    for _ in range(6):
        check_any_strides_and_options(lambda *options: choice(options), format, kind, device)


def test_one_count_may_stand_for_every_expert(device):
    groups = Groups([5] * 4, device, masked=True)
    x, q = exact_operands(MAIN_PAIRS[0], groups, 24, 256)
    expected = GroupedExpected(x, q, groups, exact=True)
    check_grouped(expected, groups.operand(x), q, counts=groups.index[:1].expand(4))


@pytest.mark.parametrize("pair", [(torch.float32, "nvfp4"), ("nvfp4", "nvfp4"), *MAIN_PAIRS[3:]], ids=pair_id)
@pytest.mark.parametrize("fused", [False, True])
@arrangements
def test_a_workspace_of_exactly_the_size_asked_for(pair, fused, masked, device):
    """It starts as NaN, and has no more than the alignment that is promised to be enough."""
    groups, activations = ragged(device, masked), pair[0] if pair[0] in BLOCKS else None
    source = torch.randn(*groups.shape, 288, device=device)
    plain = groups.quantized(source, activations) if activations else source
    q = random_weight((groups.experts, 40, 288), pair[1], device)
    x, expected = groups.operand(source if fused else plain), GroupedExpected(plain, q, groups)
    call = groups.keywords | {"activations": activations, "out_dtype": torch.bfloat16}
    for note, w, name in grouped_calls(x, best_layout(plain, q) if fused else {"standard": q}, **call):
        needed = bs.workspace_bytes(x, w, algorithm=name, **call)
        buffer = poison((16 + needed + 4096,), torch.uint8, device)
        workspace = buffer[16 : 16 + needed]
        expected.check(bs.grouped_linear(x, w, workspace=workspace, algorithm=name, **call), note)
        workspace.fill_(255)
        check_all(buffer == 255, buffer, 255, f"{note}: around a workspace of {needed} bytes from byte 16")


def test_autograd_sees_that_out_was_overwritten(device):
    out = torch.ones(1, 16, device=device)
    loss = (torch.ones(1, 16, device=device, requires_grad=True) * out).sum()
    q = ones((1, 16, 32), "mxfp4", device)
    bs.grouped_linear(torch.ones(1, 32, device=device), q, out=out, **Groups([1], device).keywords)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
