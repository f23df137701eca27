"""Operands past 2^31 elements, and those that are converted in several panels."""

import pytest
import torch
from oracle import Expected, like, ones, random_weight, raw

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
