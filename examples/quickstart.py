"""The least that uses blockscale, for a package installed from a wheel or from git."""

import torch

import blockscale as bs
from blockscale.cli import default_device

device = default_device()
weight = torch.randn(512, 1024, device=device)
x = torch.randn(4, 1024, device=device, dtype=torch.bfloat16)

q = bs.quantize(weight, "nvfp4")
y = bs.linear(x, bs.prepare(q), out_dtype=torch.float32)

torch.testing.assert_close(y.double(), x.double() @ q.dequantize().double().T, rtol=0, atol=1e-2)
print(f"blockscale {bs.__version__} multiplied {list(x.shape)} by {q}")
