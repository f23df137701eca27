"""The layers behave as torch's do, and `quantize_model` gives the model that its dequantized weights would."""

import copy
import io
import pickle
import weakref

import pytest
import torch
from oracle import like, random_weight

import blockscale as bs
from blockscale.nn import _weight


def make_linear(device, format="nvfp4", **options):
    q = random_weight((24, 64), format, device, scale_layout="swizzled")
    q = like(q, tensor_scale=torch.rand(24, 1, device=device) + 0.5)
    return bs.nn.Linear.from_quantized(q, torch.randn(24), **options), q


class Block(torch.nn.Module):
    """Both kinds of layer, with every kind of state."""

    def __init__(self, format="nvfp4", scale=None):
        super().__init__()
        self.linear = bs.nn.Linear(64, 64, format=format, activations="nvfp4", activation_scale=scale)
        scales = None if scale is None else torch.tensor([1, 2, 3], device="cpu") * scale
        self.experts = bs.nn.Experts(3, 64, 32, True, format=format, activations="nvfp4", down_activation_scale=scales)
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter)

    def forward(self, x):
        weights, ids = x[..., :3].softmax(-1).topk(2)
        return self.experts(self.linear(x), ids, weights)


def saved_and_loaded(value, **keywords):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **keywords)


@pytest.mark.parametrize("format", bs.FORMATS)
def test_linear_is_the_call(format, device):
    options = {"activations": "nvfp4", "activation_scale": 0.01}
    (layer, q), x = make_linear(device, format, **options), torch.randn(2, 3, 64, device=device).bfloat16()
    assert torch.equal(layer(x), bs.linear(x, bs.prepare(q), layer.bias, **options))
    assert (layer.in_features, layer.out_features, layer.format) == (64, 24, format)
    assert not layer(x).requires_grad


@pytest.mark.parametrize(("activations", "hint"), [("mxfp8", None), ("fp8_1x128", "fp8_1x128")])
def test_batch_invariant_layers_are_the_calls(activations, hint, device):
    options = {"activations": activations, "batch_invariant": True}
    model = torch.nn.Sequential(torch.nn.Linear(256, 64, device=device))
    layer = bs.quantize_model(model, "mxfp4", **options)[0]
    layer.load_state_dict(layer.state_dict())
    experts = copy.deepcopy(bs.nn.Experts(3, 256, 128, device=device, format="mxfp4", **options))
    assert [w.activations for w in (layer.prepared, experts.gate_up, experts.down)] == [hint] * 3

    x = torch.randn(40, 256, device=device)
    weights, ids = x[:, :3].topk(2)
    assert torch.equal(layer(x[:1]), bs.linear(x, layer.prepared, layer.bias, **options)[:1])
    expected = bs.moe(x, experts.gate_up, experts.down, ids, weights, **options)
    assert torch.equal(experts(x[:1], ids[:1], weights[:1]), expected[:1])


def test_a_pickle_may_lack_batch_invariant():
    layer, x = make_linear("cpu", activations="mxfp8")[0], torch.randn(2, 64)
    expected = layer(x)
    del vars(layer)["batch_invariant"], vars(layer._weights["weight"])["batch_invariant"]
    loaded = pickle.loads(pickle.dumps(layer))
    loaded.load_state_dict(layer.state_dict())
    assert torch.equal(loaded(x), expected)


def test_experts_are_the_call(device):
    gate_up, down = random_weight((3, 64, 64), "mxfp4", device), random_weight((3, 64, 32), "nvfp4", device)
    options = {"gate": "gpt_oss", "gate_limit": 3.0, "activations": "nvfp4", "gate_up_activation_scale": 0.01}
    options["down_bias"] = torch.randn(3, 64, device=device)
    x = torch.randn(6, 64, device=device).bfloat16()
    weights, ids = x[:, :3].topk(2)
    y = bs.nn.Experts.from_quantized(gate_up, down, **options)(*(t.view(2, 3, -1) for t in (x, ids, weights)))
    assert torch.equal(y, bs.moe(x, bs.prepare(gate_up), bs.prepare(down), ids, weights, **options).view(2, 3, 64))


@pytest.mark.parametrize("format", bs.FORMATS)
@pytest.mark.parametrize("way", ["copy", "assign", "to_empty"])
def test_state_dict(format, way, device):
    source, x = Block(format, 0.0123).to(device), torch.randn(5, 64, device=device)
    state = saved_and_loaded(source.state_dict(), weights_only=True, map_location=device if way == "assign" else "cpu")
    with torch.device(device if way == "copy" else "meta"):
        target = Block(format)
    assert set(target.state_dict()) == {key for key in state if not key.endswith("activation_scale")}
    if way == "to_empty":
        target.to_empty(device=device)
        with pytest.raises(RuntimeError, match="has no weight until load_state_dict"):
            target(x)
    target.load_state_dict(state, assign=way == "assign")
    for tensor in (value for key, value in state.items() if not key.endswith("bias")):
        tensor.zero_()
    assert torch.equal(target(x), source(x))


def test_the_state_is_in_the_standard_layout(device):
    layer, q = make_linear(device, "mxfp8", activations="mxfp8")
    state, q = layer.state_dict(), q.with_scale_layout("linear")
    assert list(state) == ["weight_mxfp8", "weight_scales", "weight_tensor_scale", "bias"]
    for got, wanted in zip(
        state.values(), (q.data.view(torch.uint8), q.scales.view(torch.uint8), q.tensor_scale), strict=False
    ):
        assert torch.equal(got, wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.pop("weight_tensor_scale"), "must come together, got no weight_tensor_scale"),
        (lambda s: s.update(weight_mxfp8_e5m2=s.pop("weight_mxfp8")), "got no weight_mxfp8"),
        (lambda s: s.update(weight_tensor_scale=s["weight_tensor_scale"].half()), "tensor_scale must be float32"),
        (lambda s: s.update(bs.nn.Linear(32, 24, format="mxfp8").state_dict()), r"shape \[24, 64\], got \[24, 32\]"),
        (lambda s: s.update(activation_scale=torch.zeros(())), "activation_scale must be positive"),
    ],
)
def test_a_wrong_state_is_refused_even_if_not_strict(change, message):
    layer = make_linear("cpu", "mxfp8", activations="nvfp4")[0]
    change(state := layer.state_dict())
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)


def test_missing_and_unexpected_keys_are_reported():
    layer = make_linear("cpu", activations="nvfp4", activation_scale=1.0)[0]
    keys = layer.load_state_dict(torch.nn.Linear(64, 24).state_dict(), strict=False)
    assert keys.missing_keys == ["weight_nvfp4", "weight_scales", "weight_tensor_scale", "activation_scale"]
    assert keys.unexpected_keys == ["weight"]
    assert make_linear("cpu")[0].load_state_dict(layer.state_dict(), strict=False).unexpected_keys == [
        "activation_scale"
    ]
    with pytest.raises(RuntimeError, match="must be loaded with assign=True"):
        bs.nn.Linear(64, 24, False, "meta", format="nvfp4").load_state_dict(layer.state_dict(), strict=False)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_1x128"])
def test_casts_moves_and_copies(format, device):
    block, x = Block(format, 0.0123), torch.randn(5, 64, device=device)
    before = {key: value.clone() for key, value in block.state_dict().items() if not key.endswith("bias")}
    block.half().to(device, torch.bfloat16)
    assert (block.linear.weight.dtype, block.linear.bias.dtype) == (torch.bfloat16,) * 2
    clones = [copy.deepcopy(block), pickle.loads(pickle.dumps(block)), saved_and_loaded(block, weights_only=False)]
    wanted = block(x)
    block.load_state_dict(Block(format, 1.0).state_dict())
    assert not torch.equal(block(x), wanted)
    for clone in clones:
        assert torch.equal(clone(x), wanted)
        state = clone.cpu().state_dict()
        torch.testing.assert_close({key: state[key] for key in before}, before, rtol=0, atol=0)


def test_loading_keeps_the_addresses():
    layer = make_linear("cpu", activations="nvfp4", activation_scale=1.0)[0]
    other, x = make_linear("cpu", activations="nvfp4", activation_scale=0.01)[0], torch.randn(2, 64)
    w, scale = layer.prepared, layer.activation_scale
    layer.load_state_dict(other.state_dict())
    assert torch.equal(bs.linear(x, w, layer.bias, activations="nvfp4", activation_scale=scale), other(x))


@pytest.mark.gpu
def test_a_cuda_graph_follows_inputs_and_loaded_weights():
    block, other = Block(scale=0.01).cuda(), Block(scale=0.02).cuda()
    x, graph = torch.randn(5, 64, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.no_grad():
        block(x)
        with torch.cuda.graph(graph):
            y = block(x)
        x.normal_()
        block.load_state_dict(other.state_dict())
        graph.replay()
        assert torch.equal(y, other(x))


def test_compile_and_export():
    torch.compiler.reset()
    block = Block(scale=0.01)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    exported = torch.export.export(block, (torch.randn(4, 64),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    for rows in (5, 9):
        x = torch.randn(rows, 64)
        assert torch.equal(compiled(x), block(x))
        assert torch.equal(exported.module()(x), block(x))


def test_autocast(device):
    layer, x = make_linear(device)[0], torch.randn(2, 64, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    torch.testing.assert_close(y, layer(x.bfloat16()), rtol=0, atol=0)


def test_the_weight_can_be_read_but_not_written(device):
    (layer, q), x = make_linear(device), torch.randn(2, 64, device=device, requires_grad=True)
    read = lambda x: x.to(layer.weight.dtype) @ layer.weight.T  # noqa: E731
    for call in (read, torch.compile(read, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(call(x), x @ q.dequantize().T)
        assert torch.equal(torch.autograd.grad(call(x)[0, 3], x)[0][0], q.dequantize()[3])
    for write in (
        lambda w: w.data.add_(1),
        lambda w: w[0].zero_(),
        lambda w: torch.nn.init.normal_(w),
        lambda w: torch.add(w, 1, out=w),
        lambda w: setattr(w, "data", torch.ones_like(w)),
        lambda w: setattr(w, "requires_grad", True),
        lambda w: w.requires_grad_(),
    ):
        with pytest.raises(RuntimeError, match="a quantized weight is frozen"):
            write(layer.weight)
    assert not layer.weight.requires_grad_(False).requires_grad


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: bs.nn.Linear(40, 8, format="mxfp4", device="meta"), ValueError, "multiple of 32"),
        (lambda q: bs.nn.Linear.from_quantized(torch.ones(8, 64)), TypeError, "weight must be a QuantizedTensor"),
        (lambda q: bs.nn.Linear.from_quantized(q, torch.ones(7)), ValueError, r"bias must have shape \[24\]"),
        (lambda q: bs.nn.Linear.from_quantized(q, activation_scale=1), ValueError, "must come with activations"),
        (lambda q: bs.nn.Experts.from_quantized(q, q), ValueError, "gate_up must have 3 axes"),
        (lambda q: bs.nn.Experts(2, 32, 32, format="mxfp4", gate="relu"), ValueError, "gate must be one of"),
        (lambda q: bs.quantize_model(torch.nn.ReLU(), "fp4"), ValueError, "format must be one of"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(make_linear("cpu")[1])


def test_quantize_model_chooses_layers():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer = lambda: torch.nn.Linear(32, 32)  # noqa: E731
    names = ["a", "tied_to_a", "lm_head", "not_lm_head", "tied_to_embedding"]
    model = torch.nn.ModuleDict({name: layer() for name in names}).eval()
    model.update({"alias": model.a, "odd": torch.nn.Linear(40, 8), "doubled": Doubled(32, 8)})
    model.update({"embedding": torch.nn.Embedding(32, 32), "attention": torch.nn.MultiheadAttention(32, 2)})
    model.update({"vision": torch.nn.Sequential(layer()), "twice": torch.nn.Sequential(layer())})
    model["again"] = model.twice
    model.tied_to_a.weight, model.tied_to_embedding.weight = model.a.weight, model.embedding.weight
    calls, bias = [], model.tied_to_a.bias
    hook = model.a.register_forward_hook(lambda *_: calls.append(1))

    with pytest.warns(UserWarning, match="stay in floats") as caught:
        assert bs.quantize_model(model, "mxfp4", skip=["lm_head", "vis*"]) is model
    reasons = str(caught[0].message).splitlines()[1:]
    assert {line.split(": ")[1] for line in reasons} == {"odd", "doubled", "attention.out_proj", "tied_to_embedding"}
    replaced = {name for name, child in model.named_modules(remove_duplicate=False) if isinstance(child, bs.nn.Linear)}
    assert replaced == {"a", "alias", "tied_to_a", "not_lm_head", "twice.0", "again.0"}
    assert (model.alias, model.tied_to_a.bias is bias, model.a.training) == (model.a, True, False)
    for same in (model, copy.deepcopy(model).half()):
        assert same.a.prepared is same.tied_to_a.prepared
    model.a(torch.ones(32))
    hook.remove()
    model.a(torch.ones(32))
    assert calls == [1]
    assert isinstance(bs.quantize_model(layer(), "nvfp4"), bs.nn.Linear)


def test_quantize_model_frees_each_weight_before_the_next(monkeypatch):
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3)))
    weights, alive = [weakref.ref(layer.weight.untyped_storage()) for layer in model], []

    def quantize(*arguments, **keywords):
        alive.append(sum(weight() is not None for weight in weights))
        return bs.quantize(*arguments, **keywords)

    monkeypatch.setattr(_weight, "quantize", quantize)
    bs.quantize_model(model, "nvfp4")
    assert alive == [3, 2, 1]
    assert weights[-1]() is None


def test_torchs_encoder_layer_calls_its_quantized_children():
    model, x = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True), torch.randn(2, 3, 32)
    bs.quantize_model(model, "mxfp4", activations="mxfp4", skip="self_attn")
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x), model.train()(x))


def test_a_weight_that_is_assigned_is_refused_and_not_ignored():
    (layer, other), x = (bs.nn.Linear(64, 8, format="nvfp4") for _ in range(2)), torch.randn(2, 64)
    before = layer(x)
    with pytest.raises(RuntimeError, match="got an assignment to weight_nvfp4"):
        torch.func.functional_call(layer, other.state_dict(), (x,))
    with pytest.raises(RuntimeError, match="must be replaced by load_state_dict"):
        layer.weight = torch.nn.Parameter(torch.zeros(8, 64))
    assert torch.equal(torch.func.functional_call(layer, {"bias": torch.zeros(8)}, (x,)), before)
