"""Every call compiles into one graph, for any number of rows, and gives the bits of the eager call."""

import itertools
import re
import weakref

import pytest
import torch
from oracle import random_weight, raw
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import blockscale as bs
from blockscale._formats import format_id, layout_id, symbolic_storage
from blockscale._native import native

E, N, K = 3, 64, 128


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


class Operands:
    def __init__(self, device):
        self.device = device
        self.q = random_weight((N, K), "nvfp4", device, scale_layout="swizzled")
        self.w = bs.prepare(random_weight((N, K), "mxfp4", device, tensor_scale=0.5), activations="mxfp8")
        self.gate_up = bs.prepare(random_weight((E, 2 * N, K), "nvfp4", device))
        self.down = random_weight((E, K, N), "mxfp8", device)
        self.b = random_weight((N, K), "mxfp8", device)
        self.bias, self.biases = torch.randn(N, device=device), torch.randn(E, 2 * N, device=device)
        self.alpha = torch.tensor(0.25, device=device)

    def inputs(self, rows, requires_grad=False):
        x = torch.randn(rows, K, device=self.device, dtype=torch.bfloat16, requires_grad=requires_grad)
        return x, torch.tensor([0, 1, 1, rows], device=self.device)


def parts(q):
    return [raw(q.data), raw(q.scales), *([q.tensor_scale] if isinstance(q.tensor_scale, torch.Tensor) else [])]


def moe(o, x, **keywords):
    weights, ids = x[:, : E + 1].float().softmax(-1).topk(2)
    return bs.moe(x, o.gate_up, o.down, ids, weights, gate="gpt_oss", gate_limit=5.0, gate_up_bias=o.biases, **keywords)


def with_counts(o, x, offsets):
    out = x.new_full((E, x.shape[0], 2 * N), 7)
    return bs.grouped_linear(x.expand(E, -1, -1), o.gate_up, counts=offsets.diff(), out=out)


def wgrad(o, x, offsets, **keywords):
    a = bs.quantize(x, "mxfp8")
    return bs.grouped_wgrad(a, o.b, offsets=offsets.clamp(max=2) * 64, **keywords)


def wrapped(o, x, offsets):
    q = bs.quantize(x, "mxfp8")
    return bs.linear(bs.QuantizedTensor(q.data, q.scales, "mxfp8", tensor_scale=o.alpha).to(x.device), o.w)


DIFFERENTIABLE = {
    "linear": lambda o, x, offsets: bs.linear(x, o.q, o.bias, alpha=o.alpha, out_dtype=torch.float32),
    "linear, prepared": lambda o, x, offsets: bs.linear(x[None, None], o.w, alpha=0.5, activations="mxfp8"),
    "linear, batch": lambda o, x, offsets: bs.linear(x, o.gate_up, o.biases),
    "grouped": lambda o, x, offsets: bs.grouped_linear(x, o.gate_up, o.biases, offsets=offsets, expected_rows=len(x)),
    "moe": lambda o, x, offsets: moe(o, x),
}
CALLS = DIFFERENTIABLE | {
    "linear, out": lambda o, x, offsets: bs.linear(x, o.w, out=x.new_empty(N, len(x)).T),
    "linear, wrapped x": wrapped,
    "grouped, quantized x": lambda o, x, offsets: bs.grouped_linear(
        bs.quantize(x, "nvfp4", offsets=offsets, scale_layout="swizzled_packed"), o.gate_up
    ),
    "grouped, counts and out": with_counts,
    "moe, out": lambda o, x, offsets: moe(o, x, activations="mxfp8", out=torch.empty_like(x)),
    "wgrad": wgrad,
    "wgrad, out": lambda o, x, offsets: wgrad(o, x, offsets, out=x.new_empty(E, len(x), N)),
    "quantize": lambda o, x, offsets: parts(bs.quantize(x, "nvfp4", rounding="search", scale_layout="swizzled")),
    "quantize, gated": lambda o, x, offsets: parts(
        bs.quantize(x, "fp8_128x128", gate="silu", rows=offsets, tensor_scale=o.alpha)
    ),
    "dequantize": lambda o, x, offsets: bs.quantize(x, "mxfp4").dequantize(torch.float16),
    "with_scale_layout": lambda o, x, offsets: parts(bs.quantize(x, "mxfp8").with_scale_layout("swizzled")),
    "prepare": lambda o, x, offsets: bs.linear(x, bs.prepare(o.q)),
    "unpack": lambda o, x, offsets: [x + 1, *parts(o.gate_up.unpack()), o.w.unpack().dequantize()],
}


def compiling_only_if(is_first):
    return torch.compiler.set_stance("default" if is_first else "fail_on_recompile")


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("name", CALLS)
def test_one_graph_serves_every_number_of_rows(name):
    o = Operands("cpu")
    compiled = torch.compile(CALLS[name], fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (5, 7, 100):
        inputs = o.inputs(rows)
        with compiling_only_if(rows == 5):
            assert_same(compiled(o, *inputs), CALLS[name](o, *inputs))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_compiled_gradients_are_the_eager_ones(name):
    o = Operands("cpu")
    biases = [o.bias.requires_grad_(), o.biases.requires_grad_()]
    compiled = torch.compile(CALLS[name], fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (5, 9):
        x, offsets = o.inputs(rows, requires_grad=True)
        with compiling_only_if(rows == 5):
            results = [call(o, x, offsets) for call in (compiled, CALLS[name])]
        grad = torch.randn_like(results[0])
        assert_same(*(torch.autograd.grad(y, [x, *biases], grad, allow_unused=True) for y in results))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "blockscale":
            self.calls.setdefault(operator, args)
        return operator(*args, **(kwargs or {}))


def test_every_operator_passes_opcheck():
    o = Operands("cpu")
    with Recorder() as recorder:
        for name in ("linear", "grouped", "moe"):
            o.biases.requires_grad_()
            CALLS[name](o, *o.inputs(5, requires_grad=True)).sum().backward()
        o.biases = o.biases.detach()
        for call in CALLS.values():
            call(o, *o.inputs(5))
    registered = {name for name in torch._C._dispatch_get_all_op_names() if re.match("blockscale::(?!interop_)", name)}
    assert {operator.name() for operator in recorder.calls} == registered
    for operator, (tensors, *rest) in recorder.calls.items():
        has_gradient = operator.name().split("::")[1] in ("linear", "grouped_linear", "moe")
        tensors = [tensor.detach().requires_grad_(has_gradient and tensor.requires_grad) for tensor in tensors]
        torch.library.opcheck(operator, (tensors, *rest))


def test_the_adapters_operators_pass_opcheck():
    """But for cuBLASLt's, which needs a GPU."""
    x, one = torch.randn(5, 64).bfloat16(), torch.ones(())
    with Recorder() as recorder:
        codes, scales = bs.interop.sglang.scaled_fp4_quant(x, one)
        bs.interop.sglang.cutlass_scaled_fp4_mm(codes, codes, scales, scales, one, torch.bfloat16)
        bs.interop.quack.pack_scale_2d_to_blocked_contig(torch.ones(1, 5, 2).to(torch.float8_e8m0fnu))
    assert len(recorder.calls) == 3
    for operator, arguments in recorder.calls.items():
        torch.library.opcheck(operator, arguments)


def test_inductor(device):
    """With scales of every dtype as inputs and outputs, and a call that writes to an input."""

    def call(o, x, offsets, out):
        q = bs.quantize(x, "mxfp8", scale_layout="swizzled")
        bs.grouped_linear(q, o.gate_up, offsets=offsets, out=out)
        return bs.linear(q, o.w), bs.linear(x, o.q, o.bias), o.down.dequantize(), q

    o, compiled = Operands(device), torch.compile(call, fullgraph=True, dynamic=True)
    for rows in (5, 9):
        x, offsets = o.inputs(rows)
        offsets[-1] -= 1
        outs = torch.full((2, rows, 2 * N), 7.0, device=device)
        (*got, got_q), (*wanted, wanted_q) = compiled(o, x, offsets, outs[0]), call(o, x, offsets, outs[1])
        assert_same([*got, *parts(got_q), outs[0]], [*wanted, *parts(wanted_q), outs[1]])
        assert (got_q.shape, got_q.scales.dtype) == (x.shape, torch.float8_e8m0fnu)
        assert (outs[0, -1] == 7).all()


def test_inductor_trains():
    o = Operands("cpu")
    call = lambda x: bs.linear(moe(o, x), o.q)  # noqa: E731
    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    for rows in (5, 9):
        x = torch.randn(rows, K, requires_grad=True)
        got, wanted = (torch.autograd.grad(function(x).sum(), x)[0] for function in (compiled, call))
        assert (got - wanted).norm() <= 1e-5 * wanted.norm()


@pytest.mark.gpu
def test_the_cuda_graphs_of_torch_compile():
    o = Operands("cuda")
    call = lambda x: bs.linear(x, o.w, activations="mxfp8")  # noqa: E731
    compiled = torch.compile(call, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = o.inputs(5)[0]
        assert_same(compiled(x), call(x))


def test_a_weight_prepared_in_a_graph_works_outside_it():
    o = Operands("cpu")
    x, w = o.inputs(3)[0], torch.compile(bs.prepare, fullgraph=True, backend="aot_eager")(o.q)
    wanted = bs.linear(x, bs.prepare(o.q))
    o.q.tensor_scale.zero_()
    assert_same(bs.linear(x, w), wanted)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_graph_follows_its_numbers_and_weights(backend):
    compiled = torch.compile(lambda x, w, alpha: bs.linear(x, w, alpha=alpha), fullgraph=True, backend=backend)
    for alpha, scale, n in [(0.5, 1.0, 4), (2.0, 1.0, 4), (3.0, 0.25, 4), (3.0, 0.5, 9), (1, 0.5, 20)]:
        w = bs.prepare(bs.quantize(torch.ones(n, 32), "mxfp8", tensor_scale=scale))
        assert_same(compiled(torch.ones(2, 32), w, alpha), torch.full((2, n), 32.0 * alpha))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_call(pre_dispatch):
    o = Operands("cpu")
    call = lambda x, out: bs.linear(x, o.w, out=out)  # noqa: E731
    graph = make_fx(call, pre_dispatch=pre_dispatch)(o.inputs(3)[0], torch.empty(3, N))
    x = o.inputs(3)[0]
    assert_same(graph(x, torch.empty(3, N)), call(x, torch.empty(3, N)))


def test_a_compiled_call_is_refused_as_an_eager_one_is():
    o = Operands("cpu")
    compiled = torch.compile(lambda x, **keywords: bs.linear(x, o.w, **keywords), fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="linear: x must have a last axis of 128"):
        compiled(torch.ones(2, 64))
    with pytest.raises(RuntimeError, match="linear: alpha must not require a gradient"):
        compiled(torch.ones(2, K), alpha=o.alpha.requires_grad_())


def test_an_operator_passes_through_torch_once_and_keeps_nothing(device):
    o = Operands(device)
    x = o.inputs(3)[0]
    with Recorder() as recorder:
        wanted = bs.linear(x, o.w)
    operator, arguments = recorder.calls.popitem()
    with torch.autograd.profiler.profile() as profile:
        assert_same(operator(*arguments), [wanted])
    assert [event.name for event in profile.function_events].count("blockscale::linear") == 1
    tensors = [weakref.ref(tensor) for tensor in arguments[0]]
    del o, x, arguments
    assert [tensor() for tensor in tensors] == [None, None]


@pytest.mark.parametrize("format", bs.FORMATS)
def test_traced_sizes_are_the_librarys(format):
    plain = itertools.product([(64,), (0, 64), (129, 544), (2, 3, 300, 32)], ["linear", "swizzled"], [0])
    layouts = ["linear", "swizzled_packed", "swizzled_spaced", "swizzled_spaced_k"]
    for shape, layout, groups in [*plain, *itertools.product([(0, 32), (2, 64), (300, 544)], layouts, [1, 5])]:
        sizes = native.storage_for(shape, format_id(format), layout_id(layout), groups)
        assert symbolic_storage(shape, format, layout, groups) == tuple(list(size) for size in sizes)


def test_an_out_scale_that_is_a_scalar_on_the_cpu(device):
    o = Operands(device)

    def call(x, scale):
        return bs.linear(x, o.q, out_format="nvfp4", out_scale=scale).dequantize()

    x, compiled = o.inputs(5)[0], torch.compile(call, fullgraph=True, backend="aot_eager")
    for scale in (torch.tensor(0.5), torch.tensor(0.03)):
        assert torch.equal(compiled(x, scale), call(x, scale))
