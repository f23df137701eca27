"""`QuantizedTensor` and prepared weights as containers."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from oracle import BLOCKWISE, FP8_FORMATS, formats, like, linear_scales, ones, random_weight, raw

import blockscale as bs

hints = pytest.mark.parametrize("hint", [None, "mxfp8"])


def save_and_load(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


CLONES = (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), save_and_load)


def assert_same(a, b):
    assert (a.format, a.shape) == (b.format, b.shape)
    assert torch.equal(raw(a.data).cpu(), raw(b.data).cpu())
    assert torch.equal(linear_scales(a).cpu(), linear_scales(b).cpu())
    torch.testing.assert_close(a.tensor_scale, b.tensor_scale, rtol=0, atol=0, check_device=False)


@formats
@pytest.mark.parametrize("layout", ["linear", "swizzled"])
@pytest.mark.parametrize("shape", [(1, 32), (77, 416), (3, 130, 2880), (0, 64)])
@hints
def test_unpack_returns_any_bytes_that_were_prepared(format, layout, shape, hint, device):
    shape = (*shape[:-1], shape[-1] + (5 if format in BLOCKWISE else 16 if format == "nvfp4" else 0))
    q = random_weight(shape, format, device, scale_layout=layout)
    raw(q.data).random_(0, 256)
    q.scales.view(torch.uint8).random_(0, 256)
    w = bs.prepare(q, activations=hint)
    assert (w.format, w.shape, w.device) == (q.format, q.shape, q.device)
    if q.shape[0]:
        assert_same(w.unpack(), q)
    assert w.unpack().shape == q.shape


@pytest.mark.parametrize("span", [1, 3, 5])
def test_unpack_returns_mxfp8_codes_that_were_lowered(span, device):
    """With scales this close, the layout for the FP8 tensor cores changes the codes. Every code is among them."""
    q = ones((80, 1056), "mxfp8", device)
    raw(q.data).random_(0, 256)[:, ::32] = 0x7E
    raw(q.scales).random_(120, 121 + span)
    raw(q.data)[::3, 32:64] &= 0x80
    raw(q.scales)[::3, 1] = 0
    assert_same(bs.prepare(q, activations="mxfp8").unpack(), q)


@formats
@pytest.mark.parametrize("k", [256, 4096])
@hints
def test_a_prepared_weight_keeps_its_size(format, k, hint):
    q = bs.quantize(torch.randn(256, k), format)
    assert q.nbytes <= bs.prepare(q, activations=hint).nbytes <= 1.02 * q.nbytes


def test_a_prepared_weight_is_a_snapshot(device):
    q = random_weight((20, 64), "nvfp4", device)
    before, w = q.to(device, copy=True), bs.prepare(q)
    for part in (raw(q.data), raw(q.scales), q.tensor_scale, w.unpack().tensor_scale):
        part.zero_()
    assert_same(w.unpack(), before)


@formats
def test_wrapping_copies_nothing_and_takes_bytes(format, device):
    q = random_weight((20, 256), format, device)
    as_bytes = like(q, data=q.data.view(torch.uint8), scales=q.scales.view(torch.uint8))
    assert as_bytes.data.data_ptr() == q.data.data_ptr()
    assert as_bytes.nbytes == q.nbytes
    assert torch.equal(as_bytes.dequantize(), q.dequantize())
    raw(q.data).zero_()
    assert not as_bytes.dequantize().any()


def test_fp4_data_may_have_the_torch_dtype(device):
    q = random_weight((4, 64), "mxfp4", "cpu")
    native = like(q, data=q.data.view(torch.float4_e2m1fn_x2)).to(device)
    assert native.data.dtype == torch.float4_e2m1fn_x2
    assert torch.equal(native.dequantize().cpu(), q.dequantize())


@formats
def test_moving_copying_and_pickling(format, device):
    q = random_weight((20, 256), format, "cpu", scale_layout="swizzled")
    w = bs.prepare(q).to(device)
    for clone in CLONES:
        assert (clone(q).data.dtype, clone(q).scales.dtype) == (q.data.dtype, q.scales.dtype)
        assert_same(clone(q.to(device)), q)
        assert_same(clone(w).unpack(), q)
        assert clone(w).device.type == clone(q.to(device)).device.type == device
    assert b"PreparedWeight" not in pickle.dumps(w)


@pytest.mark.parametrize("format", FP8_FORMATS)
@pytest.mark.parametrize("hint", [None, *FP8_FORMATS])
def test_moving_copying_and_pickling_keep_the_hint(format, hint, device):
    q = random_weight((20, 256), format, "cpu")
    w = bs.prepare(q, activations=hint).to(device)
    for other in (w, *(clone(w) for clone in CLONES)):
        assert other.activations == hint
        assert_same(other.unpack(), q)


def test_a_weight_saved_by_release_0_1_loads():
    w = torch.load(Path(__file__).with_name("prepared_by_0_1.pt"), weights_only=True)
    assert w.activations is None
    assert_same(w.unpack(), like(ones((2, 64), "mxfp4", "cpu"), tensor_scale=0.5))


def test_tensor_scale_broadcasts_over_many_axes(device):
    q = random_weight((2, 3, 4, 32), "mxfp8", device)
    for shape in [(2, 1, 1, 1), (3, 1, 1), (4, 1), (2, 1, 4, 1)]:
        scale = torch.rand(shape, device=device)
        assert torch.equal(like(q, tensor_scale=scale).dequantize(), q.dequantize() * scale)
