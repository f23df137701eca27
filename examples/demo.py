"""Quantizes one weight to each format, multiplies by it, and prints the error and the speed."""

from functools import partial

import torch

import blockscale as bs
from blockscale.bench.run import relative_error
from blockscale.bench.timing import measure
from blockscale.cli import default_device, describe

device = default_device()
m, n, k = (16, 8192, 8192) if device.type == "cuda" else (16, 1024, 1024)
copies = 6 if device.type == "cuda" else 1  # So that the weight comes from memory and not from the GPU's cache.

torch.manual_seed(0)
weight = torch.randn(n, k, device=device, dtype=torch.bfloat16) * 0.02
x = torch.randn(m, k, device=device, dtype=torch.bfloat16)


def error(y: torch.Tensor, w: torch.Tensor) -> float:
    return relative_error(y, x.double() @ w.double().T)


print(f"x [{m}, {k}] in bf16 times w [{n}, {k}], on {describe(device)}\n")
print(f"{'format':<12} {'MB':>6} {'error of the format':>20} {'error of linear':>16} {'microseconds':>13}")
dense = measure([partial(torch.nn.functional.linear, x, weight.clone()) for _ in range(copies)], device)
print(f"{'torch bf16':<12} {weight.nbytes / 1e6:6.1f} {'':>20} {'':>16} {dense:13.1f}")

for format in bs.FORMATS:
    q = bs.quantize(weight, format)
    w = bs.prepare(q)
    y = bs.linear(x, w, out_dtype=torch.float32)

    time = measure([partial(bs.linear, x, bs.prepare(q)) for _ in range(copies)], device)
    print(f"{format:<12} {w.nbytes / 1e6:6.1f} {error(y, weight):20.1%} {error(y, q.dequantize()):16.1e} {time:13.1f}")
