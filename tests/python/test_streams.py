"""Streams, graphs, threads and workspace on the GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import Expected, one_of_each_kernel, ones, random_weight, raw

import blockscale as bs

pytestmark = pytest.mark.gpu
rows = pytest.mark.parametrize("m", [1, 16, 48, 600])
either_layout = pytest.mark.parametrize("layout", [lambda q: q, bs.prepare], ids=["standard", "prepared"])


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@rows
@either_layout
def test_work_is_queued_on_the_current_stream(m, layout):
    w, x = torch.zeros(256, 512, device="cuda"), torch.zeros(m, 512, device="cuda", dtype=torch.bfloat16)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        w.fill_(1)
        x.fill_(1)
        y = bs.linear(x, layout(bs.quantize(w, "mxfp4")))
    torch.cuda.synchronize()
    assert (y == 512).all()


@rows
@either_layout
@pytest.mark.parametrize("format", ["nvfp4", "fp8_128x128"])
def test_a_graph_follows_its_inputs(m, layout, format):
    x, w, bias, alpha = randn(m, 1024), randn(384, 1024), randn(384), torch.ones((), device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = bs.quantize(w, format)
        y = bs.linear(x, layout(q), bias, alpha=alpha)
    for _ in range(3):
        for tensor in (x, w, bias, alpha):
            tensor.normal_()
        graph.replay()
        Expected(x, bs.quantize(w, format), bias, alpha).check(y)


def test_a_graph_keeps_its_workspace():
    x, q = torch.ones(40, 8192, device="cuda"), ones((128, 8192), "nvfp4", "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = bs.linear(x, q)
    bs.linear(torch.ones(512, 8192, device="cuda"), ones((4096, 8192), "nvfp4", "cuda"))
    guards = [torch.full((1 << size,), 7, device="cuda") for size in range(10, 22)]
    graph.replay()
    assert (y == 8192).all()
    assert all((guard == 7).all() for guard in guards)


@rows
@either_layout
def test_a_weight_written_just_before_its_use(m, layout):
    """Kernels start before their predecessor ends. Reused memory holds the last round's weight until then."""
    x = torch.ones(m, 4096, device="cuda", dtype=torch.bfloat16)
    sources = [torch.full((2048, 4096), value, device="cuda", dtype=torch.bfloat16) for value in (1, 2, 4)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [bs.linear(x, layout(bs.quantize(source, "mxfp8"))) for source in sources * 4]
    for _ in range(5):
        graph.replay()
        assert all((y == 4096 * value).all() for y, value in zip(results, (1, 2, 4) * 4, strict=True))


@rows
@either_layout
def test_each_call_reads_the_output_of_the_last(m, layout):
    """Two buffers take turns, so an early read or an early write would both show."""
    k = 2048
    shift = layout(bs.quantize(torch.eye(k, device="cuda").roll(1, 0), "mxfp4"))
    start = randn(m, k)
    a, b = start.clone(), torch.empty_like(start)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(20):
            bs.linear(bs.linear(a, shift, out=b), shift, out=a)
    for _ in range(5):
        graph.replay()
    assert torch.equal(a, start.roll(200, 1))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("m", [8, 13, 64])
def test_stages_are_not_refilled_while_they_are_read(format, m):
    """With few blocks and everything in L2, a copy lands as soon after its request as it ever can."""
    q, x = random_weight((77, 4096), format, "cuda"), randn(m, 4096)
    for w in (q, bs.prepare(q)):
        for name in one_of_each_kernel(x, w):
            results = torch.stack([bs.linear(x, w, algorithm=name) for _ in range(100)])
            assert (results == results[0]).all(), name


def test_threads_with_their_own_streams():
    w = bs.prepare(random_weight((1024, 1024), "nvfp4", "cuda"))
    inputs = [randn(m, 1024) for m in (1, 8, 16, 33, 64, 200, 500, 1000)]
    expected = [bs.linear(x, w) for x in inputs]
    torch.cuda.synchronize()

    def run(x, answer):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(y, answer) for y in [bs.linear(x, w) for _ in range(20)])

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(run, inputs, expected))


def test_the_callers_workspace():
    q, x = random_weight((300, 512), "mxfp4", "cuda"), torch.randn(100, 512, device="cuda")
    assert bs.workspace_bytes(x.bfloat16(), bs.prepare(q)) == bs.workspace_bytes(x[:16].half(), q) == 0
    needed = bs.workspace_bytes(x, q)
    buffer = torch.full((needed + 64,), 255, dtype=torch.uint8, device="cuda")
    Expected(x, q).check(bs.linear(x, q, workspace=buffer[:needed]))
    assert (buffer[needed:] == 255).all()
    with pytest.raises(ValueError, match=f"linear: workspace must hold {needed} bytes, got {needed - 1}"):
        bs.linear(x, q, workspace=buffer[: needed - 1])


def test_no_call_synchronises():
    x = randn(64, 256)

    def run():
        w = bs.prepare(q := bs.quantize(x, "nvfp4"))
        return bs.linear(x, w), bs.linear(x.float(), q), raw(w.unpack().data), q.dequantize()

    run()  # Loads the kernels and fills the allocator.
    torch.cuda._sleep(500_000_000)
    run()
    assert not torch.cuda.current_stream().query()
