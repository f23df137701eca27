"""Operands past 2^31 elements, and those that are converted in several panels."""

import pytest
import torch
from oracle import Expected, every_way, is_fp8, like, ones, quantized_activations, random_weight, raw

import blockscale as bs

pytestmark = [pytest.mark.gpu, pytest.mark.large]
MOST_WORKSPACE = 2 * 128 * 2**20


@pytest.fixture(autouse=True)
def _free_memory():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("m", [1, 40])
def test_a_weight_past_4_gigabytes(format, m):
    n, k = 540_000, 16384
    q, tail = ones((n, k), format, "cuda"), random_weight((50, k), format, "cuda", tensor_scale=1.0)
    q.data[-50:], q.scales[-50:] = raw(tail.data), raw(tail.scales)
    x = torch.randint(0, 3, (m, k), device="cuda").bfloat16()
    assert bs.workspace_bytes(x, q) <= MOST_WORKSPACE
    for w in (q, bs.prepare(q)):
        y = bs.linear(x, w, out_dtype=torch.float32)
        assert (y[:, :-50] == x.float().sum(1, keepdim=True)).all()
        Expected(x, tail).check(y[:, -50:])
    assert torch.equal(raw(w.unpack().data)[-50:], raw(tail.data))


@pytest.mark.parametrize("m", [1, 40])
def test_a_batch_past_2_to_the_31_elements(m):
    q = ones((130, 4096, 4096), "fp8_128x128", "cuda")
    q = like(q, tensor_scale=torch.arange(130.0, device="cuda")[:, None, None])
    q.data[128] = 0
    expected = 4096 * q.tensor_scale * (q.tensor_scale != 128)
    for w in (q, bs.prepare(q)):
        y = bs.linear(torch.ones(130, m, 4096, device="cuda", dtype=torch.bfloat16), w, out_dtype=torch.float32)
        assert (y == expected).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_x_and_out_past_2_to_the_31_elements(dtype):
    m, k = 2**21 + 77, 1056
    q = random_weight((k, k), "mxfp4", "cuda")
    x = torch.randn(m, k, device="cuda", dtype=dtype)
    assert bs.workspace_bytes(x, q) <= MOST_WORKSPACE
    y = bs.linear(x, q)
    picked = torch.cat([torch.arange(0, m, 997), torch.arange(m - 100, m)]).cuda()
    Expected(x[picked], q).check(y[picked])


def test_quantizing_past_2_to_the_31_elements():
    x = torch.zeros(61682, 34848, device="cuda", dtype=torch.bfloat16)
    x[-1].normal_()
    for format in ("nvfp4", "fp8_1x128"):
        q = bs.quantize(x, format, scale_layout="swizzled")
        assert torch.equal(q.dequantize(torch.bfloat16)[-1], bs.quantize(x[-1], format).dequantize(torch.bfloat16))


def first_of_each_family(x, w, bias, **keywords):
    return {(is_fp8(name), "swapped" in name): name for name in bs.algorithms(x, w, bias, **keywords)[::-1]}.values()


@pytest.mark.parametrize(
    "pair", [("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("fp8_1x128", "fp8_128x128"), ("nvfp4", "nvfp4")], ids="-".join
)
@pytest.mark.parametrize(("m", "n"), [(70_003, 136), (136, 70_008)])
def test_quantized_operands_of_several_panels(pair, m, n):
    k = 4128
    x_scale, w_scale = (torch.rand(rows, 1, device="cuda") + 0.5 for rows in (m, n))
    source, bias = torch.randn(m, k, device="cuda", dtype=torch.bfloat16), torch.randn(n, device="cuda")
    q = random_weight((n, k), pair[1], "cuda", tensor_scale=w_scale, scale_layout="swizzled")
    x_scale = None if pair[0] == "nvfp4" else x_scale
    quantized = quantized_activations(source, pair[0], x_scale)
    expected = Expected(quantized, q, bias)
    for x, keywords in ((quantized, {}), (source, {"activations": pair[0], "activation_scale": x_scale})):
        assert bs.workspace_bytes(x, q, **keywords) <= MOST_WORKSPACE
        for name, y in every_way(x, q, bias, first_of_each_family, **keywords):
            expected.check(y, f"{name} with {list(keywords)}")
