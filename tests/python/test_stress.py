"""The right bits among threads and graphs, after many calls, and after running out of memory."""

import ctypes
import gc
import random
import statistics
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise

import pytest
import torch
from grouped_oracle import (
    FEW_PAIRS,
    MAIN_PAIRS,
    GroupedExpected,
    Groups,
    all_ones,
    bits,
    check_bits,
    each_loop,
    gaussian,
    grouped_calls,
    pair_id,
)
from moe_oracle import ExpectedMoe, half_exact_layer, prepared, whole_layer
from oracle import (
    BLOCKS,
    FP4,
    Expected,
    check_equal,
    like,
    one_of_each_kernel,
    ones,
    random_weight,
    raw,
    small_integers,
    values,
)

import blockscale as bs

RECIPES = [(None, "nvfp4"), ("mxfp8", "mxfp4"), ("fp8_1x128", "fp8_128x128")]


class Weights:
    def __init__(self, device, n=200, k=640):
        self.device, self.k = device, k
        dense = [(activations, random_weight((n, k), format, device)) for activations, format in RECIPES]
        self.dense = [(activations, q, bs.prepare(q, activations=activations)) for activations, q in dense]
        self.experts = random_weight((3, 72, k), "mxfp4", device)
        self.layer = half_exact_layer(0, ("mxfp4", "mxfp4"), device)
        self.prepared_layer = prepared(self.layer)


class Work:
    """A call of each operation, and of each kernel family, with a result that met the contract when it ran alone."""

    def __init__(self, weights, m):
        device, self._calls, self._answers = weights.device, {}, {}
        x = torch.randn(m, weights.k, device=device, dtype=torch.bfloat16)
        for activations, q, w in weights.dense:
            expected = Expected(bs.quantize(x, activations) if activations else x, q)
            for label, weight in (("standard", q), ("prepared", w)):
                listed = bs.algorithms(x, weight, activations=activations)
                for name in {name.split("_")[0]: name for name in listed[::-1] if name != "reference"}.values():
                    call = partial(bs.linear, x, weight, activations=activations, algorithm=name)
                    self._add(f"{name} on {label} {q.format}", call, expected.check)

        groups = Groups([m // 3, 0, m - m // 3], device, rows=m)
        call = partial(bs.grouped_linear, x, weights.experts, **groups.keywords)
        self._add("grouped_linear", call, GroupedExpected(x, weights.experts, groups).check)

        tokens = half_exact_layer(m, ("mxfp4", "mxfp4"), device)
        tokens = {name: tokens[name] for name in ("x", "expert_ids", "expert_weights")}
        self._add("moe", partial(bs.moe, **weights.prepared_layer | tokens), ExpectedMoe(weights.layer | tokens).check)

        on_cpu = bs.quantize(x.cpu(), "nvfp4").dequantize()
        self._add(
            "quantize, prepare and back",
            lambda: bs.prepare(bs.quantize(x, "nvfp4", scale_layout="swizzled")).unpack().dequantize(),
            lambda y, note: check_equal(y, on_cpu, note),
        )

    def _add(self, note, call, check):
        self._calls[note], self._answers[note] = call, call()
        check(self._answers[note], note)

    def run(self):
        return {note: call() for note, call in self._calls.items()}

    def check(self, results):
        for note, y in results.items():
            check_bits(y, self._answers[note], note)


@pytest.mark.parametrize("shares", [True, False], ids=["shared weights", "own weights"])
def test_eight_threads_on_their_own_streams(shares, device):
    on_gpu, shared = device == "cuda", Weights(device)
    sizes = (1, 8, 16, 33, 64, 200, 500, 1000) if on_gpu else (1, 2, 5, 8, 16, 17, 33, 70)
    works, barrier = [Work(shared if shares else Weights(device), m) for m in sizes], threading.Barrier(8)
    if on_gpu:
        torch.cuda.synchronize()

    def run(work):
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
            barrier.wait(60)
            if on_gpu:
                torch.cuda._sleep(100_000_000)  # Lets the queues fill, so that their kernels meet.
            for results in [work.run() for _ in range(10 if on_gpu else 4)]:
                work.check(results)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, works))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(1, 1), (8, 1500), (1500, 1500)], ids=str)
def test_two_graphs_replayed_at_once(sizes):
    """Each kernel could fill the GPU alone, so one that waited for a block that is not resident would hang."""
    weights = Weights("cuda", n=2104, k=2048)
    works = [Work(weights, m) for m in sizes]
    graphs, streams = [torch.cuda.CUDAGraph() for _ in works], [torch.cuda.Stream() for _ in works]
    results, copies = [], []
    for work, graph in zip(works, graphs, strict=True):
        with torch.cuda.graph(graph):
            results.append(work.run())
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
    for _ in range(6):
        for work, graph, stream, outputs in zip(works, graphs, streams, results, strict=True):
            with torch.cuda.stream(stream):
                for y in outputs.values():
                    y.fill_(torch.nan)
                graph.replay()
                copies.append((work, {note: y.clone() for note, y in outputs.items()}))
    torch.cuda.synchronize()
    for work, outputs in copies:
        work.check(outputs)


class SlowWriter:
    """Sets every element of a weight to 1, 2 or 4, with `linear`, as the bias of a product of zeros.

    That kernel lets the next one start long before it writes, so one that reads without waiting gets the old weight.
    """

    def __init__(self, q):
        self._words = raw(q.data).flatten(0, -2).view(torch.float32)
        (rows, cols), k = self._words.shape, 16384 if self._words.is_cuda else 32
        self._x = torch.zeros(rows, k, device=q.device, dtype=torch.bfloat16)
        self._w = bs.prepare(ones((cols, k), "mxfp4", q.device))
        codes = (0x22, 0x44, 0x66) if q.format in FP4 else (0x38, 0x40, 0x48)
        self._biases = {
            value: torch.full((4 * cols,), code, device=q.device, dtype=torch.uint8).view(torch.float32)
            for value, code in zip((1, 2, 4), codes, strict=True)
        }

    def __call__(self, value):
        bs.linear(self._x, self._w, self._biases[value], out=self._words)


@pytest.mark.parametrize("pair", FEW_PAIRS, ids=pair_id)
@pytest.mark.parametrize("m", [2, 136])
@pytest.mark.parametrize("prepares", [False, True], ids=["standard", "prepared"])
def test_a_weight_overwritten_just_before_its_use(pair, m, prepares, device):
    """Each prepared weight is freed at once, so the next is written where a kernel may still be reading."""
    k, activations = 512, pair[0] if pair[0] in BLOCKS else None
    experts, down = ones((2, 128, k), pair[1], device), ones((2, k, 64), pair[1], device)
    dense, write = like(experts, data=experts.data[0], scales=experts.scales[0]), SlowWriter(experts)
    x, groups = all_ones(pair[0], (m, k), device), Groups([1, m - 1], device, rows=m)
    layout = partial(bs.prepare, activations=activations) if prepares else lambda q: q
    tokens, ids = all_ones(torch.bfloat16, (m, k), device), torch.arange(m, device=device)[:, None] % 2
    moe = partial(bs.moe, tokens, down=down, expert_ids=ids, expert_weights=torch.ones(m, 1, device=device))

    # The name, the call, its weight, and its answer for a weight of ones with the power that the weight enters with.
    calls = [("moe", lambda w: moe(gate_up=w), experts, 64 * k * k, 2)]
    for name in one_of_each_kernel(x, layout(dense)):
        calls.append((name, partial(bs.linear, x, algorithm=name), dense, k, 1))
    for name in each_loop(bs.algorithms(x, layout(experts), **groups.keywords)):
        calls.append(
            (f"grouped {name}", partial(bs.grouped_linear, x, algorithm=name, **groups.keywords), experts, k, 1)
        )

    results, graph = [], torch.cuda.CUDAGraph() if device == "cuda" else None
    with torch.cuda.graph(graph) if graph else nullcontext():
        for name, call, q, answer, power in calls:
            for value in (1, 2, 4):
                write(value)
                results.append((call(layout(q)), answer * value**power, f"{name} with a weight of {value}"))
    for _ in range(3 if graph else 1):
        if graph:
            graph.replay()
        for y, answer, note in results:
            check_equal(y, answer, note)


class Mallinfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


def memory_in_use(device):
    """In bytes, or for Python in blocks. Resident memory would hide a leak in what earlier tests have freed."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    heap = mallinfo()
    used = {"malloc": heap.uordblks + heap.hblkhd, "python": sys.getallocatedblocks()}
    if device == "cuda":
        used |= {"torch": torch.cuda.memory_allocated(), "driver": -torch.cuda.mem_get_info()[0]}
    return used


@pytest.mark.skipif(sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_memory_is_flat_over_100_000_calls(device):
    """New shapes keep coming, far more than any cache holds."""
    most_m, most_n, k, pick = 24 if device == "cpu" else 160, 128, 64, random.Random(0)
    x = torch.randint(-2, 3, (most_m, k), device=device).bfloat16()
    xs, calls = [x[:m] for m in range(most_m + 1)], []
    for activations, format in [*RECIPES[:2], (None, "mxfp8"), (None, "fp8_1x128")]:
        whole = small_integers((most_n, k), format, device)
        answer = (x.double() @ values(whole).T).float()
        for n in range(1, most_n + 1):
            q = like(whole, data=whole.data[:n], scales=whole.scales[:n])
            for w in (q, bs.prepare(q, activations=activations)):
                calls.append((partial(bs.linear, w=w, activations=activations, out_dtype=torch.float32), answer[:, :n]))

    # These take more of the library's paths, and longer.
    layer = whole_layer(most_m, ("mxfp4", "mxfp4"), device, hidden=k, inner=32) | {"x": x.sign()}
    layer_answer, routing = bs.moe(**layer), ("x", "expert_ids", "expert_weights")
    ExpectedMoe(layer, exact=2).check(layer_answer)
    experts, offsets = ones((2, 8, k), "mxfp4", device), torch.tensor([[0, 1, m] for m in range(most_m + 1)]).to(device)
    sums, blockwise = x.sum(1, keepdim=True).expand(-1, 8), ones((8, k), "fp8_128x128", device)
    few = ones((8, k), "fp8_1x128", device)
    rarer = [
        lambda m: (bs.moe(**layer | {name: layer[name][:m] for name in routing}), layer_answer[:m]),
        lambda m: (bs.grouped_linear(xs[m], experts, offsets=offsets[m]), sums[:m]),
        lambda m: (bs.prepare(bs.quantize(xs[m], "mxfp4")).unpack().dequantize(torch.bfloat16), xs[m]),
        lambda m: (bs.linear(xs[m], blockwise, epilogue=lambda y, c: y - c, aux=(sums[:m],)), 0 * sums[:m]),
        lambda m: (bs.linear(few, blockwise, algorithm=names[m % len(names)]), torch.full_like(sums[:8], k)),
    ]
    names, marks = one_of_each_kernel(few, blockwise), []
    for count in range(100_000):
        m = pick.randint(1, most_m)
        if count % 25 == 0:
            y, answer = pick.choice(rarer)(m)
        else:
            call, answer = pick.choice(calls)
            y, answer = call(xs[m]), answer[:m]
        if not torch.equal(y, answer):
            check_equal(y, answer, f"call {count}")
        if count % 20_000 == 0 or count == 99_999:
            del y, answer
            marks.append(memory_in_use(device))

    # Kernels load and caches fill in some stretches, and other processes use the GPU. A leak shows in every one.
    growth = {name: [after[name] - before[name] for before, after in pairwise(marks)] for name in marks[0]}
    assert statistics.median(growth["malloc"][1:]) < 4 * 20_000, growth
    assert statistics.median(growth["python"][1:]) < 100, growth
    assert device == "cpu" or (not any(growth["torch"][1:]) and min(growth["driver"]) <= 0), growth


@pytest.mark.parametrize("pair", [*MAIN_PAIRS, ("fp8_1x128", "mxfp8")], ids=pair_id)
@pytest.mark.parametrize("rows", [5, 300])
def test_what_the_workspace_held_changes_no_bit(pair, rows, device):
    """A tile runs past the end of each busy expert's weights, into those of an idle one, which are not converted."""
    groups = Groups([rows, 0, rows, 0], device, rows=2 * rows)
    x, q = gaussian(pair[0], (2 * rows, 512), device), random_weight((4, 80, 512), pair[1], device)
    call = groups.keywords | {"out_dtype": torch.float32}
    for note, w, name in grouped_calls(x, {"standard": q}, **call):
        workspace = torch.empty(bs.workspace_bytes(x, w, algorithm=name, **call), dtype=torch.uint8, device=device)
        results = [
            bs.grouped_linear(x, w, workspace=workspace.fill_(byte), algorithm=name, **call) for byte in (0, 255)
        ]
        check_bits(*results, note)


def test_the_next_call_works_after_a_result_too_large_for_memory(device):
    work, q = Work(Weights(device), 5), ones((2**20, 32), "mxfp4", device)
    with pytest.raises(RuntimeError, match="memory"):
        bs.linear(torch.ones(1, 32, device=device).expand(2**30, 32), q)
    work.check(work.run())


@contextmanager
def no_memory_left():
    """Torch may take no more from the driver, and holds no free block of 4 MiB."""
    torch.cuda.empty_cache()
    before, total, taken = torch.cuda.get_per_process_memory_fraction(), torch.cuda.mem_get_info()[1], []
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):  # noqa: PT012
            while True:
                taken.append(torch.empty(4 << 20, device="cuda", dtype=torch.uint8))
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before)


@pytest.mark.gpu
def test_the_next_call_works_after_the_gpu_runs_out_of_memory():
    work, x = Work(Weights("cuda"), 5), torch.randn(16384, 2048, device="cuda")
    q, experts = random_weight((16384, 2048), "mxfp8", "cuda"), random_weight((2, 64, 2048), "mxfp4", "cuda")
    narrow, out = like(experts, data=experts.data[0], scales=experts.scales[0]), x.new_zeros(16384, 64)
    layer = whole_layer(32768, ("mxfp4", "mxfp4"), "cuda")
    half, offsets, tokens = (
        x[:1024].bfloat16(),
        torch.tensor([0, 9, 16384], device="cuda"),
        torch.zeros_like(layer["x"]),
    )
    w = bs.prepare(narrow)
    calls = {
        "a result": lambda: bs.linear(half, q),
        "the workspace of linear": lambda: bs.linear(x, w, out=out),
        "the workspace of grouped_linear": lambda: bs.grouped_linear(x, experts, offsets=offsets, out=out),
        "the workspace of moe": lambda: bs.moe(**layer, out=tokens),
        "codes": lambda: bs.quantize(x, "mxfp8").data,
        "a prepared weight": lambda: bs.prepare(q).unpack().data,
    }
    answers, small = {note: bits(call()).clone() for note, call in calls.items()}, out.new_zeros(len(calls), 8, 64)
    with no_memory_left():
        for call, result in zip(calls.values(), small, strict=True):
            with pytest.raises(torch.OutOfMemoryError):
                call()
            bs.linear(half[:8], w, out=result)
    for result in small:
        Expected(half[:8], narrow).check(result)
    for note, call in calls.items():
        check_bits(call(), answers[note], note)
    work.check(work.run())


NO_SCRATCH = """
import resource, torch, blockscale as bs
torch.set_num_threads(1)
x, w, out = torch.ones(256, 8192), bs.quantize(torch.ones(64, 8192), "mxfp4"), torch.zeros(256, 64)
limits, taken = resource.getrlimit(resource.RLIMIT_AS), []
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped, limits[1]))
try:
    while True:
        taken.append(bytearray(1 << 16))
except MemoryError:
    del taken[-2:]
try:
    bs.linear(x, w, out=out)
except MemoryError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_AS, limits)
print(bs.linear(x, w, out=out).unique().tolist(), bs.linear(x[:1], w).unique().tolist())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_next_call_works_after_the_cpu_finds_no_scratch_memory():
    done = subprocess.run([sys.executable, "-c", NO_SCRATCH], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "linear: the host is out of memory\n[8192.0] [8192.0]\n"
