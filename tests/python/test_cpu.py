"""What is particular to the CPU: its loops' edges, the range of fp32, threads and memory."""

import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from oracle import (
    FP4,
    MX,
    check_equal,
    check_every_way,
    check_exactly,
    every_way,
    formats,
    like,
    ones,
    random_weight,
    raw,
    shifted,
    small_integers,
    swizzle,
    values,
)

import blockscale as bs

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run_python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_the_portable_kernels_and_the_reference_come_last():
    x, w = torch.ones(1, 32), ones((1, 32), "mxfp4", "cpu")
    assert bs.algorithms(x, w)[-2:] == ["portable", "reference"]
    with pytest.raises(ValueError, match=r"linear: algorithm must be one of .*portable, reference.*got 'neon'"):
        bs.linear(x, w, algorithm="neon")


def test_the_environment_can_limit_the_instruction_set():
    code = "import blockscale as bs, torch; x = torch.ones(1, 32); print(*bs.algorithms(x, bs.quantize(x, 'mxfp4')))"
    assert run_python(code, BLOCKSCALE_CPU="portable").stdout == "portable reference\n"
    assert "BLOCKSCALE_CPU must be one of" in run_python(code, BLOCKSCALE_CPU="neon").stderr


@pytest.mark.parametrize(
    ("x_format", "format"),
    [
        *((None, format) for format in bs.FORMATS),
        *((x_format, format) for x_format in FP4 for format in FP4),
        ("fp8_1x128", "nvfp4"),
        ("fp8_128x128", "fp8_128x128"),
    ],
)
def test_each_row_count_sums_exactly(x_format, format):
    """These reach each size of each loop, folded scales and not, and a second slab."""
    q = small_integers((83, 288), format, "cpu")
    for m in (*range(1, 14), 31, 32, 63, 64, 530):
        x = small_integers((m, 288), x_format or "mxfp8", "cpu")
        check_exactly(x if x_format else values(x).bfloat16(), q, values(x) @ values(q).T)


@formats
@pytest.mark.parametrize("m", [2, 7])
@pytest.mark.parametrize("layout", ["linear", "swizzled", "transposed"])
def test_long_rows_sum_exactly(format, m, layout):
    """Scales are gathered for 16 chunks at a time, and sums are set aside after 128."""
    q = small_integers((35, 2 * 128 * 128 + 160), format, "cpu")
    x = small_integers((m, q.shape[1]), format, "cpu")
    answer = values(x) @ values(q).T
    if layout == "swizzled":
        q = like(q, scales=swizzle(q.scales), scale_layout=layout)
    if layout == "transposed":
        q = like(q, data=raw(q.data).T.contiguous().T, scales=q.scales.T.contiguous().T)
    check_exactly(x, q, answer)


def test_more_rows_and_matrices_than_are_packed_at_once():
    for batch, m, k in [(1, 500, 16384), (1100, 2, 32)]:
        q, x = small_integers((batch, 3, k), "mxfp4", "cpu"), torch.randint(-2, 3, (batch, m, k)).float()
        check_equal(bs.linear(x, q), x.double() @ values(q).mT, f"{batch} x {m}")


@pytest.mark.parametrize("m", [1, 6])
def test_small_terms_after_a_large_one_in_a_very_long_sum(m):
    """Each block's sum is just too small to change the first in fp32."""
    k = 2**20
    x = torch.full((m, k), 0.95 * 2**-28, dtype=torch.bfloat16)
    x[:, 0] = 1
    check_every_way(x, ones((2, k), "nvfp4", "cpu"))


@formats
@pytest.mark.parametrize("m", [2, 9, 70])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_sums_beyond_fp32_that_alpha_brings_back(format, m, dtype):
    q = random_weight((70, 256), format, "cpu")
    for x_exponent, w_exponent in [(-130, 0), (-100, -60), (-47, -31), (-20, -105), (0, 110), (47, 31), (124, 20)]:
        w = q if format == "nvfp4" else shifted(q, w_exponent)
        x = (torch.randn(m, 256).double() * 2.0**x_exponent).to(dtype)
        check_every_way(x, w, alpha=2.0 ** max(-120, min(120, -x_exponent - w_exponent)))


@pytest.mark.parametrize("format", MX)
@pytest.mark.parametrize("m", [2, 9, 70])
def test_a_tiny_term_counts_where_the_others_meet_zeros(format, m):
    q, x = ones((40, 256), format, "cpu"), torch.ones(m, 256, dtype=torch.bfloat16)
    raw(q.data)[3, 32:] = 0
    raw(q.scales)[5] = 0
    x[1, :32] = 2.0**-130
    check_exactly(x, q, x.double() @ values(q).T * 2.0**20, alpha=2.0**20)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_thread_that_flushes_subnormals_gets_the_same_results(threads, set_threads):
    set_threads(threads)
    x, w = torch.full((256, 1024), 2.0**-15, dtype=torch.float16), ones((256, 1024), "nvfp4", "cpu")
    raw(w.scales).fill_(1)

    def results():
        return [w.dequantize(), raw(bs.quantize(x, "mxfp4").data), *(y.clone() for _, y in every_way(x, w))]

    expected = results()
    torch.set_flush_denormal(True)
    try:
        got = results()
        assert float(torch.tensor(2.0**-126) / 2) == 0
    finally:
        torch.set_flush_denormal(False)
    assert all(map(torch.equal, got, expected))


@pytest.mark.parametrize("x_format", [None, "mxfp8"])
def test_only_a_row_that_is_zero_throughout_counts_as_padding(x_format):
    q, x = shifted(ones((20, 1536), "mxfp8", "cpu"), -127), torch.zeros(6, 1536, dtype=torch.bfloat16)
    x[1, 0] = x[2, 700] = x[3, -1] = 1
    answer = x.double() @ values(q).T * 2.0**100
    check_exactly(bs.quantize(x, x_format) if x_format else x, q, answer, alpha=2.0**100)


@formats
def test_threads_do_not_change_the_bits(format, set_threads):
    w, results = torch.randn(130, 1280), []
    xs = [torch.randn(m, 1280, dtype=torch.bfloat16) for m in (3, 150)]
    for threads in (1, 2, 5):
        set_threads(threads)
        q = bs.quantize(w, format)
        products = [y.clone() for x in xs for _, y in every_way(x, q, out_dtype=torch.float32)]
        results.append([raw(q.data), raw(q.scales), q.dequantize(), *products])
    assert all(torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True))


def test_python_runs_while_a_call_does():
    x, q = torch.ones(256, 4096), ones((512, 4096), "mxfp4", "cpu")
    out = torch.zeros(256, 512)
    worker = threading.Thread(target=bs.linear, args=(x, q), kwargs={"out": out, "algorithm": "reference"})
    worker.start()
    seen = out.numpy()
    written = set()
    while worker.is_alive():
        written.add(int((seen[0] != 0).sum()))
        time.sleep(0)
    assert written - {0, 512}


@linux
def test_every_thread_follows_set_num_threads():
    code = """
import os, threading, torch, blockscale as bs
torch.set_num_threads(1)
x = torch.ones(512, 2048)
q, out = bs.quantize(x, "mxfp4"), torch.empty(512, 512)

def count(call):
    before = set(os.listdir("/proc/self/task"))
    call()
    print(len(set(os.listdir("/proc/self/task")) - before) + 1)

calls = lambda: bs.linear(x, q, out=out), lambda: bs.quantize(x, "mxfp8"), q.dequantize, lambda: bs.prepare(q)
for threads in (1, 3):
    torch.set_num_threads(threads)
    for call in calls:
        thread = threading.Thread(target=count, args=(call,))
        thread.start()
        thread.join()
"""
    result = run_python(code, OMP_NUM_THREADS="2")
    assert result.stdout.split() == ["1"] * 4 + ["3"] * 4, result.stderr


@linux
def test_no_call_expands_a_whole_operand():
    """In fp32 the weight would take 512 MB, and the tall x 128 MB."""
    code = """
import torch, blockscale as bs
torch.set_num_threads(2)

def peak():
    return int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])

def weight(rows, k):
    return bs.QuantizedTensor(*(torch.full((rows, k // n), 127, dtype=torch.uint8) for n in (2, 32)), "mxfp4")

w, tall = weight(8192, 16384), weight(2048, 16384)
narrow, x = weight(8, 16384), torch.ones(8, 16384)
before = peak()
for algorithm in bs.algorithms(x, w)[:-1]:
    bs.linear(x, w, algorithm=algorithm)
for algorithm in bs.algorithms(x, w):
    bs.linear(tall, narrow, algorithm=algorithm)
print(peak() - before)
"""
    result = run_python(code)
    assert int(result.stdout or 2**30) < 2 * 16 * 1024, result.stderr
