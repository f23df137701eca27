"""Faults of memory and of start-up that users of other libraries have met, with the inputs that showed them."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from grouped_oracle import (
    MAIN_PAIRS,
    Groups,
    PoisonedAllocations,
    all_ones,
    check_bits,
    pair_id,
)
from oracle import (
    check_equal,
    check_exactly,
    formats,
    layouts,
    like,
    one_of_each_kernel,
    ones,
    raw,
    swizzle,
)

import blockscale as bs
from blockscale.interop import cublaslt, sglang


@pytest.fixture
def _dirty_memory():
    """In this mode torch fills each new tensor with NaN, or with 0xFF if it holds bytes."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("_dirty_memory")
def test_padding_is_not_read_from_dirty_memory_eager_or_compiled(device):
    assert (torch.empty(512, dtype=torch.uint8, device=device) == 255).all()
    recipes = [("nvfp4", "nvfp4", k) for k in (16, 80, 464)]
    recipes += [("mxfp8", "mxfp4", 96), ("fp8_1x128", "fp8_128x128", 80)]
    cases = []
    for x_format, format, k in recipes:
        exact = 1.5 if format == "nvfp4" else 1.75  # The largest code, times a power of two.
        x, q = torch.full((3, k), exact, device=device, dtype=torch.bfloat16), ones((8, k), format, device)
        for w in (q, bs.prepare(q, activations=x_format)):
            operand = bs.quantize(x, x_format, tensor_scale=1.0, scale_layout="swizzled")
            names = {name.split("_")[0]: str(name) for name in bs.algorithms(operand, w, out_dtype=torch.float32)}
            cases.append((x, x_format, w, list(names.values())))

    def run():
        results = []
        for x, format, w, names in cases:
            q = bs.quantize(x, format, tensor_scale=1.0, scale_layout="swizzled")
            results.append([bs.linear(q, w, algorithm=name, out_dtype=torch.float32) for name in names])
        return results

    for function in (run, torch.compile(run, fullgraph=True)):
        for (x, _, w, names), results in zip(cases, function(), strict=True):
            for name, y in zip(names, results, strict=True):
                check_equal(y, x[0].float().sum(), f"{name} with {w}")


@formats
@pytest.mark.parametrize("m", [1, 5, 33, 129])
def test_a_quantizer_zeroes_its_padding_and_writes_nothing_beyond(format, m, device):
    x = torch.randn(m, 64, device=device)
    linear = bs.quantize(x, format)
    with PoisonedAllocations():
        results = bs.quantize(x, format, scale_layout="swizzled"), linear.with_scale_layout("swizzled")
    for q in results:
        check_bits(q.scales, swizzle(linear.scales), "scales")


def test_swizzled_scales_of_less_than_a_tile_are_refused(device):
    x, w = (ones((rows, 64), "nvfp4", device) for rows in (5, 128))
    short, whole, alpha = x.scales.flatten(), swizzle(w.scales), torch.ones(1, device=device)
    for call in (
        lambda: like(x, scales=short, scale_layout="swizzled"),
        lambda: cublaslt.enumerate(x.data, short, w.data, whole, 1 << 20, 1),
        lambda: sglang.cutlass_scaled_fp4_mm(x.data, w.data, short, whole, alpha, torch.bfloat16),
    ):
        with pytest.raises(ValueError, match="512"):
            call()


def untouched_zeros(*shape):
    """Bytes that take no memory until they are written."""
    return torch.from_numpy(np.zeros(shape, np.uint8))


@formats
def test_the_cpu_quantizes_a_row_past_2_to_the_31_elements(format):
    x = untouched_zeros(61682, 2 * 34816).view(torch.bfloat16)
    x[-1].normal_()
    alone = bs.quantize(x[-1:].clone(), format, gate="silu").dequantize()
    for source, rows in ((x[::61681], None), (x, torch.tensor([0, 61681]))):
        check_bits(bs.quantize(source, format, gate="silu", rows=rows).dequantize()[1:], alone, f"{rows=}")


@pytest.mark.gpu
@pytest.mark.large
def test_the_gpu_quantizes_a_gated_row_past_2_to_the_31_elements():
    x = torch.zeros(61682, 34816, device="cuda", dtype=torch.bfloat16)
    x[-1].normal_()
    for format in bs.FORMATS:
        q, alone = (bs.quantize(rows, format, gate="silu") for rows in (x, x[-1:].clone()))
        check_bits(q.data[-1:], alone.data, f"{format} codes")
        check_bits(q.scales[-1:], alone.scales, f"{format} scales")
    del x, q
    torch.cuda.empty_cache()


def test_the_cpu_finds_an_expert_past_2_to_the_31_elements():
    q = bs.QuantizedTensor(untouched_zeros(130, 4096, 4096), torch.ones(130, 32, 32), "fp8_128x128")
    raw(q.data)[129] = 0x38
    x, keywords = torch.ones(1, 4096, dtype=torch.bfloat16), Groups([0] * 129 + [1], "cpu").keywords
    for name in bs.algorithms(x, q, **keywords):
        check_equal(bs.grouped_linear(x, q, algorithm=name, **keywords), 4096, name)


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [*MAIN_PAIRS, (torch.float32, "nvfp4")], ids=pair_id)
def test_a_graph_keeps_its_workspace(pair):
    x, q, graph = all_ones(pair[0], (1, 8192), "cuda"), ones((128, 8192), pair[1], "cuda"), torch.cuda.CUDAGraph()
    calls = [(w, name) for w in layouts(q).values() for name in one_of_each_kernel(x, w)]
    with torch.cuda.graph(graph):
        results = [bs.linear(x, w, algorithm=name) for w, name in calls]
    check_exactly(all_ones(pair[0], (512, 8192), "cuda"), ones((4096, 8192), pair[1], "cuda"), 8192)
    guards = [torch.full((1 << size,), 7, device="cuda") for size in range(7, 24)]
    graph.replay()
    for (w, name), y in zip(calls, results, strict=True):
        check_equal(y, 8192, f"{name} with {w}")
    assert all((guard == 7).all() for guard in guards)


FIRST_USE = """
import sys, torch

def note(event, arguments):
    if event in ("subprocess.Popen", "os.system", "os.exec", "os.fork", "os.posix_spawn"):
        started.append((event, arguments[:2]))

started = []
sys.addaudithook(note)
import blockscale as bs

floats = torch.full((512, 128), 1.5, dtype=torch.bfloat16).to(sys.argv[1])
for format, activations in (("nvfp4", None), ("mxfp4", "mxfp8")):
    w = bs.prepare(bs.quantize(floats[:64], format, tensor_scale=1.0), activations=activations)
    calls = [(m, None) for m in range(1, 513)] + [(8, name) for name in bs.algorithms(floats[:8], w)]
    for m, name in calls:
        y = bs.linear(floats[:m], w, activations=None if name else activations, algorithm=name)
        assert (y.cpu() == 288).all(), (m, name)
assert not started, started
"""


def test_first_use_compiles_nothing_and_writes_nothing(device, tmp_path):
    """With no compiler in reach, a read-only home, and on Hopper no compiling in the driver either."""
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(("BLOCKSCALE", "CUDA_HOME", "XDG"))
    }
    environment = kept | dict.fromkeys(("HOME", "PATH", "TMPDIR"), str(tmp_path)) | {"CUDA_CACHE_DISABLE": "1"}
    if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        environment["CUDA_DISABLE_PTX_JIT"] = "1"
    tmp_path.chmod(0o555)
    done = subprocess.run([sys.executable, "-c", FIRST_USE, device], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
