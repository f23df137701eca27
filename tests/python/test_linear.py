"""Shapes, layouts and options of `linear`."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import (
    BLOCKS,
    BLOCKWISE,
    FLOAT_TYPES,
    FP8_FORMATS,
    Expected,
    aligned_inside_poison,
    check_every_way,
    check_exactly,
    check_poison_around,
    formats,
    half_types,
    inside_poison,
    is_fp8,
    layouts,
    like,
    one_of_each_kernel,
    ones,
    quantized_activations,
    random_weight,
)

import blockscale as bs


def fitted(k, format):
    return k if format in BLOCKWISE else k - k % BLOCKS[format][1]


@formats
@half_types
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 32), (3, 130, 80), (8, 200, 464), (13, 77, 2880), (16, 64, 1024), (70, 257, 333)]
)
def test_ragged_shapes(format, dtype, m, n, k, device):
    q = random_weight((n, fitted(k, format)), format, device)
    check_every_way(torch.randn(m, q.shape[1], device=device, dtype=dtype), q, torch.randn(n, device=device), 0.75)


@pytest.mark.gpu
@formats
@half_types
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(2, 9000, 1280), (7, 1500, 3616), (11, 700, 3616), (15, 40000, 384), (300, 328, 1152), (2100, 4360, 384)],
)
def test_every_algorithm(format, dtype, m, n, k):
    q = random_weight((n, k), format, "cuda")
    x, bias = torch.randn(m, k, device="cuda", dtype=dtype), torch.randn(n, device="cuda", dtype=dtype)
    expected = Expected(x, q, bias)
    runs = [
        (label, w, name)
        for label, w in layouts(q).items()
        for name in bs.algorithms(x, w)
        if w is not q or "stream" in name
    ]
    for index, (label, w, name) in enumerate(runs):
        out = torch.full((m, n), torch.nan, device="cuda", dtype=dtype if index % 3 != 0 else torch.float32)
        expected.check(bs.linear(x, w, bias, out=out, algorithm=name), f"{label} {name}")


def check_any_strides_and_options(pick, format, x_format, device):
    """`pick` returns one of its arguments. x is a float tensor if `x_format` is None."""

    def place(tensor):
        transposed = pick(False, False, False, True)
        if pick(False, True):
            return aligned_inside_poison(tensor, transposed)
        return inside_poison(tensor, pick(0, 0, 1, 16), pick(0, 0, 3, 16), transposed)

    def operand(shape, format):
        layout = pick("linear", "linear", "swizzled")
        tensor_scale = pick(None, 0.3, (), (shape[-2], 1), (*shape[:-2], 1, 1), (*shape[:-1], 1))
        if isinstance(tensor_scale, tuple):
            tensor_scale = torch.rand(tensor_scale, device=device) + 0.5
        q = random_weight(shape, format, device, scale_layout=layout, tensor_scale=tensor_scale)
        return like(q, data=place(q.data), scales=place(q.scales) if layout == "linear" else q.scales)

    batch, m, n = pick((), (), (3,)), pick(1, 5, 16, 17, 50, 50 if device == "cpu" else 139), pick(1, 16, 63, 136)
    k = pick(32, 96, 128, 640) + (pick(0, 5, 16) if {format, x_format} <= {*BLOCKWISE, None} else 0)
    q = operand((*batch, n, k), format)

    leading = pick(batch, (), (1,)) if batch else pick((), (2,), (2, 3))
    activations = x_format and pick(None, None, x_format)
    if x_format and not activations:
        x = operand((*leading, m, k), x_format)
    else:
        x = place(torch.randn(*leading, m, k, device=device).to(pick(*FLOAT_TYPES)))
    bias_shape = pick(None, (n,), (*batch, n))
    bias = bias_shape and torch.randn(*bias_shape, 2, device=device).to(pick(*FLOAT_TYPES))[..., 0]
    alpha = pick(None, -2.5, torch.tensor(0.7, device=device))
    expected = Expected(
        quantized_activations(x, activations) if activations else x, q, bias, 1 if alpha is None else alpha
    )

    out = place(torch.full(expected.answer.shape, torch.nan, device=device, dtype=pick(*FLOAT_TYPES)))
    label, w = pick(*layouts(q).items())
    keywords = {"alpha": alpha, "out": out, "activations": activations}
    case = f"x {list(x.shape)}, {activations=}, {label} {q}, out strides {out.stride()}"
    default, *others = one_of_each_kernel(x, w, bias, **keywords)
    for algorithm in (None, *filter(is_fp8, others)):
        assert bs.linear(x, w, bias, algorithm=algorithm, **keywords) is out
        expected.check(out, note := f"{algorithm or default}, {case}")
        check_poison_around(out, note)


@given(data=st.data())
@formats
def test_any_strides_and_options(format, device, data):
    check_any_strides_and_options(lambda *options: data.draw(st.sampled_from(options)), format, None, device)


@pytest.mark.parametrize("format", FP8_FORMATS)
@pytest.mark.parametrize("x_format", [*FP8_FORMATS, "nvfp4"])
def test_any_strides_and_options_with_quantized_x(format, x_format, device):
    choice = random.Random(f"{x_format} {format}").choice
    for _ in range(5 if device == "cpu" else 25):
        check_any_strides_and_options(lambda *options: choice(options), format, x_format, device)


@formats
@pytest.mark.parametrize("x_format", bs.FORMATS)
@pytest.mark.parametrize("layout", ["linear", "swizzled"])
def test_quantized_x(format, x_format, layout, device):
    q = random_weight((70, 288), format, device)
    for shape in [(5, 288), (2, 20, 288)]:
        row_scales = torch.rand(*shape[:-1], 1, device=device) + 0.5
        x = random_weight(shape, x_format, device, scale_layout=layout, tensor_scale=row_scales)
        check_every_way(x, q)
        assert bs.linear(x, q).dtype == torch.bfloat16


@formats
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 128), (4, 0, 128), (4, 24, 0), (0, 0, 0)])
def test_empty_problems(format, m, n, k, device):
    q = bs.quantize(torch.zeros(n, k, device=device), format)
    bias = torch.randn(n, device=device)
    x = torch.ones(m, k, device=device, dtype=torch.bfloat16)
    check_exactly(x, q, bias, bias)
    check_exactly(x, q, bias, bias, activations=format)
    check_exactly(bs.quantize(x, format), q, bias, bias)


def test_a_vector_gives_a_vector(device):
    check_every_way(torch.randn(64, device=device, dtype=torch.bfloat16), random_weight((9, 64), "nvfp4", device))


@pytest.mark.parametrize("m", [4, 24])
def test_sliced_and_repeated_x_give_the_bits_of_a_copy(m, device):
    w = bs.prepare(random_weight((40, 128), "mxfp4", device))
    whole = torch.randn(4, 2 * m, 128, device=device, dtype=torch.bfloat16)
    for x in (whole[:, :m], whole[0, :1].expand(m, 128), whole[:1].expand(3, -1, -1), whole.transpose(0, 1)):
        assert torch.equal(bs.linear(x, w), bs.linear(x.contiguous(), w))


def test_more_than_three_axes_with_any_strides(device):
    q = random_weight((24, 64), "mxfp8", device)
    x = torch.randn(3, 2, 5, 64, device=device).transpose(0, 1)
    out = torch.empty(3, 2, 5, 24, device=device).transpose(0, 1)
    Expected(x, q).check(bs.linear(x, q, out=out))


def test_out_may_be_other_columns_of_the_buffer_that_holds_x(device):
    q = random_weight((32, 64), "nvfp4", device)
    buffer = torch.randn(5, 96, device=device).bfloat16()
    expected = Expected(buffer[:, :64], q)
    expected.check(bs.linear(buffer[:, :64], q, out=buffer[:, 64:]))


def test_autograd_sees_that_out_was_overwritten(device):
    out = torch.ones(1, 16, device=device)
    loss = (torch.ones(1, 16, device=device, requires_grad=True) * out).sum()
    bs.linear(torch.ones(1, 32, device=device), ones((16, 32), "mxfp4", device), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_lazily_negated_views_keep_their_sign(device):
    negated = lambda tensor: torch.complex(tensor, -tensor).conj().imag  # noqa: E731
    x, w, bias = (torch.randn(shape, device=device) for shape in [(3, 64), (8, 64), (8,)])
    out = negated(torch.zeros(3, 8, device=device))
    assert out.is_neg()
    bs.linear(negated(x), bs.quantize(negated(w), "mxfp8"), negated(bias), alpha=negated(bias[0]), out=out)
    Expected(x, bs.quantize(w, "mxfp8"), bias, bias[0]).check(out)


@pytest.mark.parametrize("alpha", [2, np.float64(2), np.int64(2), np.float16(2)])
def test_alpha_may_be_any_real_number(alpha):
    assert (bs.linear(torch.ones(1, 32), ones((4, 32), "mxfp4", "cpu"), alpha=alpha) == 64).all()
