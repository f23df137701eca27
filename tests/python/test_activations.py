"""`activations=`, which quantizes x on the way."""

import pytest
import torch
from oracle import FLOAT_TYPES, Expected, check_equal, every_way, from_codes, quantized_activations, random_weight

import blockscale as bs

formats = pytest.mark.parametrize("activations", bs.FORMATS)


def check(x, q, activations, activation_scale=None, out_dtype=torch.float32):
    expected = Expected(quantized_activations(x, activations, activation_scale), q)
    for name, y in every_way(x, q, activations=activations, activation_scale=activation_scale, out_dtype=out_dtype):
        assert y.dtype == (out_dtype or x.dtype), name
        expected.check(y, name)


def identity(format, device):
    """A weight that shows each element of x, so that one rounded the wrong way is not lost in a sum."""
    return from_codes(torch.eye(160, device=device), format)


@formats
@pytest.mark.parametrize("format", bs.FORMATS)
def test_every_pairing_keeps_the_dtype_of_x(activations, format, device):
    q = random_weight((72, 288), format, device)
    for m, dtype in zip((139 if device == "cuda" else 9, 3, 20), FLOAT_TYPES, strict=True):
        check(torch.randn(m, 288, device=device, dtype=dtype), q, activations, out_dtype=None)


@formats
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("shape", [(160,), (9, 160), (2, 37, 160)], ids=str)
def test_x_is_rounded_as_quantize_rounds_it(activations, format, dtype, shape, device):
    """Rows differ in size, so NVFP4 with one tensor scale for them all would fail."""
    x = torch.randn(shape, device=device) * torch.exp2(torch.rand(*shape[:-1], 1, device=device) * 20 - 10)
    if len(shape) > 1:
        x[..., 1, :] = 0
        x[..., 2, 64:96] /= 2**12
    check(x.to(dtype), identity(format, device), activations)


@formats
@pytest.mark.parametrize("kind", ["number", "tensor", "one for each row"])
def test_activation_scale_is_the_tensor_scale(activations, kind, device):
    """It is small enough that NVFP4 saturates."""
    scales = (torch.rand(21, 1, device=device) + 0.5) / 2000
    scale = {"number": 0.0007, "tensor": scales[0, 0], "one for each row": scales}[kind]
    check(torch.randn(21, 160, device=device, dtype=torch.bfloat16), identity("mxfp4", device), activations, scale)


@formats
@pytest.mark.parametrize("m", [5, 139])
def test_non_finite_values_spoil_only_their_blocks_rows(activations, m, device):
    x = torch.randn(m, 288, device=device, dtype=torch.bfloat16)
    x[1, 33], x[3, 287] = torch.nan, -torch.inf
    check(x, random_weight((24, 288), "mxfp8", device), activations)


@formats
def test_a_quantized_x_may_name_its_own_format(activations, device):
    x, q = random_weight((9, 288), activations, device), random_weight((24, 288), "mxfp4", device)
    check_equal(bs.linear(x, q, activations=activations), bs.linear(x, q), bs.algorithms(x, q)[0])
