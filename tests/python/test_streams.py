"""Streams, graphs, threads and workspace on the GPU."""

import numpy as np
import pytest
import torch
from oracle import (
    FP8_PAIRS,
    Expected,
    check_all,
    check_equal,
    from_codes,
    layouts,
    one_of_each_kernel,
    quantized_activations,
    random_weight,
    raw,
    small_integers,
    values,
)

import blockscale as bs

pytestmark = pytest.mark.gpu
rows = pytest.mark.parametrize("m", [1, 16, 48, 600])
either_layout = pytest.mark.parametrize("layout", [lambda q: q, bs.prepare], ids=["standard", "prepared"])
fp8_pairs = pytest.mark.parametrize("pair", FP8_PAIRS, ids="-".join)
few_and_many = pytest.mark.parametrize("m", [5, 264])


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
        bs.linear(x, w, activations="nvfp4")
        bs.linear(x, w, approximate=True)
        bs.linear(x, bs.quantize(x, "mxfp8"), activations="mxfp8")
        return bs.linear(x, w), bs.linear(x.float(), q), raw(w.unpack().data), q.dequantize()

    run()  # Loads the kernels and fills the allocator.
    torch.cuda._sleep(500_000_000)
    run()
    assert not torch.cuda.current_stream().query()


def calls(x, q, **keywords):
    """The name, weight and algorithm of each kernel on each layout."""
    return [
        (f"{label} {name}", w, name) for label, w in layouts(q).items() for name in one_of_each_kernel(x, w, **keywords)
    ]


@few_and_many
@pytest.mark.parametrize(
    "pair", [("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4"), ("fp8_1x128", "fp8_128x128")], ids="-".join
)
def test_a_graph_chooses_the_route_for_x_on_each_replay(pair, m):
    """w is the identity, so a block that was lost beside an outlier shows."""
    x, q = randn(m, 256), from_codes(torch.eye(256, device="cuda"), pair[1])
    runs, graph = calls(x, q, activations=pair[0]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [bs.linear(x, w, activations=pair[0], algorithm=name) for _, w, name in runs]
    for outliers in (np.s_[:0], np.s_[::3, 40], np.s_[::3], np.s_[:0]):
        x.normal_()[outliers] *= 2.0**30
        graph.replay()
        expected = Expected(quantized_activations(x, pair[0]), q)
        for (note, _, _), y in zip(runs, results, strict=True):
            expected.check(y, f"{note}, outliers at {outliers}")


@few_and_many
@fp8_pairs
def test_operands_written_just_before_their_use(pair, m):
    """x and w are rewritten in place by the kernels just before each call, which may start before those end."""
    rounds = [
        (small_integers((m, 1024), pair[0], "cuda"), small_integers((1024, 1024), pair[1], "cuda")) for _ in range(3)
    ]
    x, q = (operand.to("cuda", copy=True) for operand in rounds[0])
    name, results, graph = bs.algorithms(x, q)[0], [], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for sources in rounds * 2:
            for operand, source in zip((x, q), sources, strict=True):
                raw(operand.data).copy_(raw(source.data))
                operand.scales.copy_(source.scales)
            results += [bs.linear(x, q), bs.linear(x, bs.prepare(q, activations=pair[0]))]
    answers = [values(x) @ values(q).T for x, q in rounds]
    for _ in range(3):
        graph.replay()
        for index, y in enumerate(results):
            check_equal(y, answers[index // 2 % 3], f"call {index}, of which the even ones are {name}")


@few_and_many
@fp8_pairs
def test_each_call_quantizes_the_output_of_the_last(pair, m):
    """Every format holds these values, and each call's workspace is the memory that the last one read."""
    k = 2048
    shift = bs.prepare(from_codes(torch.eye(k, device="cuda").roll(1, 0), pair[1]), activations=pair[0])
    start = torch.randint(-2, 3, (m, k), device="cuda").bfloat16()
    a, b, graph = start.clone(), torch.empty_like(start), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(10):
            bs.linear(bs.linear(a, shift, activations=pair[0], out=b), shift, activations=pair[0], out=a)
    for _ in range(5):
        graph.replay()
    check_equal(a, start.roll(100, 1), bs.algorithms(a, shift, activations=pair[0])[0])


@few_and_many
@fp8_pairs
def test_fp8_kernels_give_the_same_bits_on_every_run(pair, m):
    x, q = random_weight((m, 4096), pair[0], "cuda"), random_weight((200, 4096), pair[1], "cuda")
    for note, w, name in calls(x, q):
        results = torch.stack([bs.linear(x, w, algorithm=name) for _ in range(12)])
        check_equal(results, results[0], note)


@few_and_many
@pytest.mark.parametrize("pair", [*FP8_PAIRS, ("nvfp4", "nvfp4")], ids="-".join)
@pytest.mark.parametrize("fused", [False, True])
def test_a_workspace_of_exactly_the_size_asked_for(pair, m, fused):
    """It starts as NaN, and has no more than the alignment that is promised to be enough."""
    source, q = randn(m, 672), random_weight((200, 672), pair[1], "cuda")
    quantized = quantized_activations(source, pair[0])
    x, expected = source if fused else quantized, Expected(quantized, q)
    for note, w, name in calls(x, q, activations=pair[0]):
        keywords = {"activations": pair[0], "algorithm": name}
        needed = bs.workspace_bytes(x, w, **keywords)
        buffer = torch.full((16 + needed + 4096,), 255, dtype=torch.uint8, device="cuda")
        workspace = buffer[16 : 16 + needed]
        expected.check(bs.linear(x, w, workspace=workspace, **keywords), note)
        workspace.fill_(255)
        check_all(buffer == 255, buffer, 255, f"{note}: around a workspace of {needed} bytes from byte 16")
