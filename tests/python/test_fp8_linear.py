"""Shapes, layouts and options of `linear` where both operands suit the FP8 tensor cores."""

import re

import pytest
import torch
from oracle import (
    BLOCKWISE,
    FLOAT_TYPES,
    FP8_FORMATS,
    FP8_PAIRS,
    Expected,
    aligned_inside_poison,
    check_equal,
    check_poison_around,
    every_fp8_way,
    every_way,
    inside_poison,
    integers_for_every_route,
    is_fp8,
    layouts,
    like,
    ones,
    random_weight,
    small_integers,
    swizzle,
    values,
)

import blockscale as bs

pairs = pytest.mark.parametrize("pair", FP8_PAIRS, ids="-".join)
sizes = pytest.mark.parametrize(
    ("device", "m"), [("cpu", 5), *(pytest.param("cuda", m, marks=pytest.mark.gpu) for m in (5, 139))]
)


def fp8_algorithms(x, w, bias=None, **keywords):
    return [name for name in bs.algorithms(x, w, bias, **keywords) if is_fp8(name)]


@pytest.mark.gpu
@pytest.mark.parametrize("x_format", bs.FORMATS)
@pytest.mark.parametrize("format", bs.FORMATS)
def test_which_pairings_have_fp8_kernels(x_format, format):
    for label, w in layouts(ones((200, 288), format, "cuda")).items():
        for m in (1, 300):
            source = torch.ones(m, 288, device="cuda", dtype=torch.bfloat16)
            assert not fp8_algorithms(source, w), label
            for x in (source, ones((m, 288), x_format, "cuda")):
                names = bs.algorithms(x, w, activations=x_format)
                assert any(map(is_fp8, names)) == ({x_format, format} <= set(FP8_FORMATS)), (label, m, names)
                assert not all(map(is_fp8, names)), (label, m, names)
                assert len(set(names)) == len(names), (label, m, names)
                for name in (name for name in names if name.startswith("wgmma8_")):
                    assert re.fullmatch(
                        r"wgmma8_\d+x\d+(_ways\d+)?(_split\d+)?(_half)?(_pair)?(_swapped)?(_folded)?", name
                    )


@pytest.mark.gpu
def test_paired_swapped_and_folded_kernels_are_on_offer():
    """Without them, the other tests would pass and say nothing of them."""
    x = ones((1100, 1184), "fp8_1x128", "cuda")
    for label, w in layouts(ones((4360, 1184), "fp8_128x128", "cuda")).items():
        for word in ("_pair", "_swapped"):
            assert any(word in name for name in bs.algorithms(x, w)), (label, word)
    for label, w in layouts(ones((4360, 1184), "mxfp4", "cuda")).items():
        for x_format, ending in (("fp8_1x128", "_pair_swapped_folded"), ("mxfp8", "_pair_folded")):
            names = bs.algorithms(ones((1100, 1184), x_format, "cuda"), w)
            assert any(name.endswith(ending) for name in names), (label, ending)


@pytest.mark.parametrize("x_format", FP8_FORMATS)
@pytest.mark.parametrize("format", FP8_FORMATS)
@sizes
def test_every_pairing_sums_small_integers_exactly(x_format, format, device, m):
    x, q = integers_for_every_route((x_format, format), m, 152, 800, device)
    answer = values(x) @ values(q).T
    for name, y in every_fp8_way(x, q):
        check_equal(y, answer, name)


@pytest.mark.gpu
@pairs
@pytest.mark.parametrize(("m", "n", "k"), [(7, 34_600, 1312), (77, 696, 3616), (300, 328, 2336), (1100, 4360, 1184)])
def test_every_algorithm(pair, m, n, k):
    """Between them: more tiles than SMs, odd numbers of tiles, and rings that go round more than once."""
    x, q = integers_for_every_route(pair, m, n, k, "cuda")
    answer = (values(x) @ values(q).T).float()
    for name, y in every_fp8_way(x, q, choose=fp8_algorithms):
        check_equal(y, answer, name)


PLACEMENTS = {
    "sliced": lambda q: like(q, data=aligned_inside_poison(q.data), scales=inside_poison(q.scales, 1, 2)),
    "scales transposed": lambda q: like(
        q, data=aligned_inside_poison(q.data), scales=aligned_inside_poison(q.scales, True)
    ),
    "swizzled": lambda q: like(
        q, data=aligned_inside_poison(q.data), scales=swizzle(q.scales, padding=-1), scale_layout="swizzled"
    ),
    "unaligned": lambda q: like(q, data=inside_poison(q.data, 1, 3)),
    "data transposed": lambda q: like(q, data=aligned_inside_poison(q.data, True)),
}


@pairs
@pytest.mark.parametrize("placement", PLACEMENTS)
@sizes
def test_ragged_operands_inside_poison(pair, placement, device, m):
    k = 333 if set(pair) <= set(BLOCKWISE) else 352
    x, q = (random_weight((rows, k), format, device) for rows, format in zip((m, 136), pair, strict=True))
    # Blockwise scales may be any fp32 number, so make every third one negative.
    for operand in (x, q):
        if operand.format in BLOCKWISE:
            operand.scales.view(-1)[::3] *= -1
    expected = Expected(x, q)
    for name, y in every_fp8_way(PLACEMENTS[placement](x), PLACEMENTS[placement](q)):
        expected.check(y, name)


@pairs
@pytest.mark.parametrize(
    ("x_batch", "w_batch"), [((3,), (3,)), ((), (3,)), ((3,), ())], ids=["both", "shared x", "shared w"]
)
@sizes
def test_strided_batches(pair, x_batch, w_batch, device, m):
    x, q = small_integers((*x_batch, m, 288), pair[0], device), small_integers((*w_batch, 136, 288), pair[1], device)
    bias = torch.randint(-9, 10, (*w_batch, 1, 136), device=device).float()
    answer = values(x) @ values(q).mT + bias
    for name, y in every_fp8_way(PLACEMENTS["sliced"](x), PLACEMENTS["sliced"](q), bias[..., 0, :]):
        check_equal(y, answer, name)


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [("mxfp8", "mxfp4"), ("fp8_1x128", "fp8_128x128")], ids="-".join)
@pytest.mark.parametrize("out_dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize("option", ["none", "x scales", "w scales", "bias", "alpha", "all"])
def test_outputs_and_what_is_applied_to_them(pair, out_dtype, column_major, option):
    """The factors have few bits, so the answer is exact in whichever order they are applied."""
    m, n = 203, 333

    def draw(name, *shape):
        return torch.randint(1, 8, shape, device="cuda") / 4 if option in (name, "all") else None

    x = like(small_integers((2, m, 288), pair[0], "cuda"), tensor_scale=draw("x scales", 2, m, 1))
    q = like(small_integers((2, n, 288), pair[1], "cuda"), tensor_scale=draw("w scales", 2, n, 1))
    bias, alpha = draw("bias", 2, n), {"alpha": -0.75, "all": torch.tensor(-0.75, device="cuda")}.get(option)
    answer = Expected(x, q, bias, 1 if alpha is None else alpha).answer
    out = aligned_inside_poison(torch.full((2, m, n), torch.nan, device="cuda", dtype=out_dtype), column_major)
    for name, y in every_way(x, q, bias if bias is None else bias.to(out_dtype), alpha=alpha, out=out):
        check_equal(y, answer, name)
        check_poison_around(y, name)
