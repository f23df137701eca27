"""Runs each kernel family once on small ragged problems. Usage, for each tool of compute-sanitizer:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python tests/python/sanitize.py

Outputs are filled beforehand, because initcheck does not see what TMA stores.
"""

import re

import torch
from oracle import (
    Expected,
    check_equal,
    every_way,
    integers_for_every_route,
    is_fp8,
    like,
    quantized_activations,
    random_weight,
    values,
)

import blockscale as bs

CASES = [
    ("nvfp4", torch.bfloat16, "swizzled", 3, 77, 1216),
    ("nvfp4", torch.float16, "linear", 2, 40, 80),
    ("mxfp8", torch.bfloat16, "linear", 1, 16, 36864),  # Every ring goes round more than once.
    ("mxfp4", torch.bfloat16, "linear", 13, 72, 2880),
    ("mxfp8", torch.float16, "linear", 40, 136, 544),
    ("mxfp8_e5m2", torch.float32, "swizzled", 5, 24, 160),
    ("fp8_1x128", torch.bfloat16, "linear", 7, 33, 1040),
    ("fp8_128x128", torch.bfloat16, "linear", 250, 200, 333),
]

runs = 0
for format, dtype, layout, m, n, k in CASES:
    q = random_weight((n, k), format, "cuda", scale_layout=layout)
    if format == "mxfp8":
        scales = q.scales.view(torch.uint8).clone()
        scales[5, 3] = 1  # Takes the exact route.
        q = like(q, scales=scales)
    assert torch.equal(bs.prepare(q).unpack().dequantize(), q.dequantize())
    x, bias = torch.randn(m, k, device="cuda", dtype=dtype), torch.randn(n, device="cuda")
    expected = Expected(x, q, bias)
    for name, y in every_way(x, q, bias, out=torch.full((m, n), torch.nan, device="cuda", dtype=dtype)):
        expected.check(y, name)
        runs += 1

# More tiles than SMs, so that blocks store one tile while they multiply the next.
q, x = random_weight((2104, 256), "fp8_128x128", "cuda"), torch.randn(1400, 256, device="cuda", dtype=torch.bfloat16)
Expected(x, q).check(bs.linear(x, bs.prepare(q), out=x.new_zeros(1400, 2104), algorithm="wgmma_160x128"))
runs += 1

# The FP8 kernels, with operands that take each route. The second shape has paired, swapped and folded ones.
PAIRS = [
    ("fp8_1x128", "fp8_128x128"),
    ("fp8_1x128", "mxfp4"),
    ("mxfp8", "mxfp8"),
    ("mxfp4", "mxfp4"),
    ("mxfp8", "fp8_1x128"),
]
for pair in PAIRS:
    for m, n, k, dtype in [(37, 77, 2336, torch.float32), (264, 200, 800, torch.bfloat16)]:
        x, q = integers_for_every_route(pair, m, n, k, "cuda")
        answer, w = values(x) @ values(q).T, bs.prepare(q, activations=pair[0])
        out = torch.empty(m, n, device="cuda", dtype=dtype)
        # The best of each way of finishing, and of the widest tile.
        kinds = {
            (re.sub(r"[\dx]", "", name), "_256x" in name): name
            for name in reversed(bs.algorithms(x, w, out=out))
            if is_fp8(name)
        }
        for name in kinds.values():
            check_equal(bs.linear(x, w, out=out.fill_(torch.nan), algorithm=name), answer, f"{pair} {name}")
            runs += 1

# A transposed and a gated input to the quantizers, and the conversion of scales.
x = torch.randn(352, 200, device="cuda", dtype=torch.bfloat16).T
for format in bs.FORMATS:
    for floats, gate in ((x, None), (x[:, :320].contiguous(), "silu")):
        q = bs.quantize(floats, format, gate=gate).with_scale_layout("swizzled")
        assert torch.equal(q.dequantize().cpu(), bs.quantize(floats.cpu(), format, gate=gate).dequantize())

# An x that is quantized on the way, and NVFP4 weights on the FP8 kernels.
x = torch.randn(21, 544, device="cuda", dtype=torch.bfloat16)
for format in ("mxfp8", "mxfp4", "fp8_1x128", "nvfp4"):
    q = random_weight((72, 544), format, "cuda")
    expected = Expected(quantized_activations(x, format), q, gaussian=format != "nvfp4")
    for name, y in every_way(x, q, activations=format, approximate=True, out=x.new_zeros(21, 72)):
        expected.check(y, f"{format} {name}")
        runs += 1
print(f"{runs} multiplications were right")
