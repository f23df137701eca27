"""`from_pretrained` with a `BlockscaleConfig`, against the same weights dequantized into plain transformers."""

import json
import re

import pytest
import torch
import transformers
from checkpoint_files import DEEPSEEK, gpt_oss, write
from safetensors.torch import load_file, save_file
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM
from transformers_models import save_floats, save_pair

import blockscale as bs
from blockscale.cli import main
from blockscale.transformers import BlockscaleConfig

IDS = torch.arange(24).view(2, 12) * 5 % 64


def load(folder, *format, device="cpu", **options):
    config = BlockscaleConfig(*format, **options)
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map=device, output_loading_info=True
    )
    assert not any(report.values())
    return model


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


@torch.no_grad()
def distance(model, reference):
    ours, theirs = (m(IDS.to(m.device))[0].float().cpu() for m in (model, reference))
    return float((ours - theirs).norm() / theirs.norm())


def generated(model):
    ids = IDS.to(model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, pad_token_id=0).tolist()


def quantized(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, (bs.nn.Linear, bs.nn.Experts))}


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("kind", "layout", "layers"),
    [
        ("llama", "modelopt", 14),
        ("llama", "compressed-tensors", 14),
        ("llama", "fp8", 14),
        ("qwen3_moe", "modelopt", 10),
        ("qwen3_moe", "compressed-tensors", 10),
        ("qwen3_moe", "fp8", 10),
        ("mixtral", "mxfp8", 10),
        ("gpt_oss", "gpt-oss", 2),
        ("deepseek_v3", "fp8", 17),
        ("deepseek_v3", "modelopt", 17),
    ],
)
def test_quantized_checkpoints(kind, layout, layers, device, tmp_path):
    folder, dequantized = save_pair(kind, layout, tmp_path)
    model, reference = load(folder, device=device), plain(dequantized)
    assert len(quantized(model)) == layers
    assert distance(model, reference) < 1e-4
    assert generated(model) == generated(reference)


@pytest.mark.parametrize(
    ("kind", "format"),
    [("llama", "mxfp4"), ("gpt2", "nvfp4"), ("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp4"), ("deepseek_v3", "mxfp8")],
)
def test_quantizing_on_load(kind, format, device, tmp_path):
    """Each block and each tensor scale is within one expert, so plain torch can round the matrices one by one."""
    model, reference = load(save_floats(kind, tmp_path), format, device=device), plain(tmp_path)
    names = quantized(model)
    for name, weight in reference.named_parameters():
        is_weight = ".h." in name or "_proj" in name
        is_weight = is_weight and weight.dim() > 1 and not name.endswith("bias")
        assert is_weight == (name.rpartition(".")[0] in names and not name.endswith("bias"))
        for matrix in weight.data.view(-1, *weight.shape[-2:]) if is_weight else ():
            matrix = matrix.T if kind == "gpt2" or (kind == "gpt_oss" and weight.dim() == 3) else matrix
            matrix.copy_(bs.quantize(matrix, format).dequantize())
    assert distance(model, reference) < 1e-4
    assert generated(model) == generated(reference)


def test_a_format_is_for_the_layers_in_floats(tmp_path):
    model = load(save_pair("gpt_oss", "gpt-oss", tmp_path)[0], "nvfp4", skip="o_proj")
    layer = model.model.layers[0]
    assert (layer.mlp.experts.down.format, layer.self_attn.q_proj.format, model.lm_head.format) == (
        ("mxfp4", "nvfp4", "nvfp4")
    )
    assert type(layer.self_attn.o_proj) is torch.nn.Linear


@pytest.mark.parametrize("layout", ["modelopt", "compressed-tensors"])
def test_activations_are_quantized_only_when_asked(layout, tmp_path):
    folder, _ = save_pair("qwen3_moe", layout, tmp_path)
    exact, model = load(folder), load(folder, activations="checkpoint")
    assert {layer.activations for layer in quantized(exact).values()} == {None}
    assert {layer.activations for layer in quantized(model).values()} == {"nvfp4"}
    layer = model.model.layers[1]
    assert layer.self_attn.q_proj.activation_scale == 0.25
    assert layer.mlp.experts.gate_up_activation_scale.tolist() == [0.25] * 11
    assert 0.01 < distance(model, exact) < 0.7


def test_batch_invariance_reaches_stored_layers_and_those_quantized_on_load(tmp_path):
    folder, _ = save_pair("qwen3_moe", "modelopt", tmp_path)
    default, model = (load(folder, "mxfp4", skip=["*.gate"], batch_invariant=asked) for asked in (False, True))
    layers = quantized(model).values()
    assert {type(layer) for layer in layers} == {bs.nn.Linear, bs.nn.Experts}
    assert "lm_head" in quantized(model)
    assert all(layer.batch_invariant for layer in layers)
    assert not any(layer.batch_invariant for layer in quantized(default).values())
    assert distance(model, default) < 1e-4


def peak_bytes(call, trace):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        result = call()
    recording.export_chrome_trace(str(trace))
    events = [event["args"] for event in json.loads(trace.read_text())["traceEvents"] if event["name"] == "[memory]"]
    del result
    return max(event["Total Allocated"] for event in events) - (events[0]["Total Allocated"] - events[0]["Bytes"])


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_model_is_never_held_in_16_bits(kind, tmp_path):
    """NVFP4 is 28% of bf16. The rest is the layer in hand."""
    source = save_floats(kind, tmp_path / "floats", torch.bfloat16, num_hidden_layers=8, hidden_size=256, head_dim=64)
    assert main(["convert", str(source), str(tmp_path / "nvfp4"), "--format", "nvfp4"]) == 0
    size = (source / "model.safetensors").stat().st_size
    for arguments in ((source, "nvfp4"), (tmp_path / "nvfp4",)):
        assert 0.25 < peak_bytes(lambda: load(*arguments), tmp_path / "trace.json") / size < 0.5  # noqa: B023


def test_automatic_device_maps_count_the_quantized_size(tmp_path):
    folder, _ = save_pair("llama", "modelopt", tmp_path)
    for source, format in ((folder, None), (tmp_path / "floats", "nvfp4")):
        options = {"quantization_config": BlockscaleConfig(format), "device_map": "sequential"}
        assert quantized(AutoModelForCausalLM.from_pretrained(source, max_memory={"cpu": 400_000}, **options))
        with pytest.raises(ValueError, match="cannot be offloaded"):
            AutoModelForCausalLM.from_pretrained(source, max_memory={"cpu": 120_000}, **options)


def test_shards_base_models_and_an_older_modelopt_config(tmp_path):
    folder, dequantized = save_pair("qwen3_moe", "modelopt", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    tensors = load_file((folder / "model.safetensors").rename(tmp_path / "whole.safetensors"))
    weight_map = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({name: tensor for name, tensor in tensors.items() if weight_map[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    model = transformers.AutoModel.from_pretrained(folder, quantization_config=BlockscaleConfig())
    assert distance(model, plain(dequantized).model) < 1e-4


def stack_experts(model, folder, encode, declared):
    """Saves the model with its experts stacked and quantized, and leaves it with the same values."""
    tensors = {}
    for name, tensor in model.state_dict().items():
        q, stored = encode(name, tensor.normal_(0, 0.1)) if ".experts." in name else (None, {name: tensor})
        tensors |= stored
        if q is not None:
            tensor.copy_(q.dequantize())
    return write(folder, tensors, declared, **model.config.to_dict())


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_fp8_experts(transposed, tmp_path):
    def encode(name, weight):
        q = bs.quantize(weight, "fp8_128x128")
        parts = {name: q.data, f"{name}_scale_inv": q.scales}
        return q, {key: part.mT if transposed else part for key, part in parts.items()}

    text = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 3, "num_experts_per_tok": 2}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 64}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 256}
    vision |= {"num_position_embeddings": 4, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    reference = transformers.AutoModel.from_config(config, experts_implementation="eager").eval()
    folder = stack_experts(reference, tmp_path, encode, DEEPSEEK)
    model, report = transformers.AutoModel.from_pretrained(
        folder, quantization_config=BlockscaleConfig(), output_loading_info=True
    )
    assert not any(report.values())
    assert len(quantized(model)) == 1
    assert distance(model, reference) < 1e-4
    model.save_pretrained(folder / "saved")
    again = transformers.AutoModel.from_pretrained(folder / "saved", quantization_config=BlockscaleConfig())
    assert distance(again, model) == 0


def test_a_convention_cannot_reorder_the_rows_of_another_model(tmp_path):
    def encode(name, weight):
        return (q := bs.quantize(weight, "mxfp4")), gpt_oss(q, name)

    model = plain(save_floats("mixtral", tmp_path / "floats"))
    with pytest.raises(ValueError, match="gate_up_proj must not alternate in this model"):
        load(stack_experts(model, tmp_path / "out", encode, {"quant_method": "mxfp4"}), convention="gpt-oss")


def test_a_state_is_not_taken_for_a_checkpoint_without_weights(tmp_path):
    bs.quantize_model(plain(save_floats("llama", tmp_path / "floats")), "nvfp4").save_pretrained(tmp_path / "state")
    with pytest.raises(ValueError, match="got the state_dict of quantize_model"):
        load(tmp_path / "state", "nvfp4")


def test_a_stored_head_outranks_a_tied_one(tmp_path):
    folder, dequantized = save_pair("llama", "fp8", tmp_path)
    q = bs.quantize(torch.randn(64, 128), "fp8_128x128")
    edit(folder, lambda tensors: tensors.update({"lm_head.weight": q.data, "lm_head.weight_scale_inv": q.scales}))
    model, reference = load(folder), plain(dequantized)
    model.tie_weights()
    reference.lm_head.weight = torch.nn.Parameter(q.dequantize())
    assert distance(model, reference) < 1e-4


@pytest.mark.parametrize(("format", "activations"), [("nvfp4", None), ("mxfp4", "mxfp8"), ("fp8_128x128", None)])
def test_a_saved_model_loads_back(format, activations, tmp_path):
    model = load(save_floats("llama", tmp_path / "floats"), format, activations=activations)
    model.save_pretrained(tmp_path / "saved", max_shard_size="50KB")
    assert distance(load(tmp_path / "saved", activations="checkpoint"), model) < 1e-5
    assert bs.load(tmp_path / "saved")["model.layers.0.mlp.up_proj.weight"].format == format


def stored_modules(folder):
    return {re.sub(r"\.(weight|bias|input_)\w*$", "", name) for name in bs.checkpoints.Checkpoint(folder).files}


@pytest.mark.parametrize(
    ("kind", "format", "activations"),
    [
        ("qwen3_moe", "nvfp4", None),
        ("qwen3_moe", "fp8_128x128", "fp8_1x128"),
        ("mixtral", "mxfp8", "mxfp8"),
        ("deepseek_v3", "mxfp4", None),
        ("gpt_oss", "nvfp4", None),
    ],
)
def test_experts_quantized_on_load_are_saved(kind, format, activations, tmp_path):
    model = load(save_floats(kind, tmp_path / "floats"), format, activations=activations)
    model.save_pretrained(tmp_path / "saved")
    assert distance(load(tmp_path / "saved", activations="checkpoint"), model) < 1e-5
    if kind != "gpt_oss":
        assert stored_modules(tmp_path / "saved") == stored_modules(tmp_path / "floats")


@pytest.mark.parametrize(
    ("kind", "layout", "format"),
    [("qwen3_moe", "modelopt", None), ("qwen3_moe", "fp8", None), ("gpt_oss", "gpt-oss", "mxfp8")],
)
def test_stored_experts_are_saved(kind, layout, format, device, tmp_path):
    """A hidden size of 160 is no multiple of 128, so FP8's gate and up rows must become blocks again."""
    folder, _ = save_pair(kind, layout, tmp_path, hidden_size=160)
    model = load(folder, format, activations="checkpoint", device=device)
    model.save_pretrained(tmp_path / "saved")
    again = load(tmp_path / "saved", activations="checkpoint", device=device)
    assert again.state_dict().keys() == model.state_dict().keys()
    for name, tensor in model.state_dict().items():
        torch.testing.assert_close(again.state_dict()[name], tensor, rtol=2**-23, atol=0)


def test_a_mixed_model_declares_the_names_that_it_stores(tmp_path):
    folder, _ = save_pair("mixtral", "fp8", tmp_path)
    load(folder, "mxfp4", skip=["*.gate"]).save_pretrained(tmp_path / "saved")
    formats = {name: layer.format for name, layer in bs.checkpoints.Checkpoint(tmp_path / "saved").layers.items()}
    assert formats.pop("lm_head.weight") == "mxfp4"
    assert formats == dict.fromkeys(bs.checkpoints.Checkpoint(folder).layers, "fp8_128x128")


@pytest.mark.parametrize("writer", ["save_pretrained", "save", "convert"])
def test_gpt_oss_keeps_the_layout_that_transformers_reads(writer, tmp_path):
    (folder, dequantized), saved = save_pair("gpt_oss", "gpt-oss", tmp_path), tmp_path / "saved"
    if writer == "save_pretrained":
        load(folder).save_pretrained(saved)
    elif writer == "save":
        bs.save(bs.load(folder), saved, config=json.loads((folder / "config.json").read_text()))
    else:
        assert main(["convert", str(folder), str(saved)]) == 0
    before, after = (dict(bs.checkpoints.Checkpoint(path).files) for path in (folder, saved))
    assert before.keys() == after.keys()
    assert all(torch.equal(after[name], tensor) for name, tensor in before.items())
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "experts_implementation": "eager"}
    assert distance(AutoModelForCausalLM.from_pretrained(saved, **options).float(), plain(dequantized)) < 1e-4


def test_gpt_oss_converts_to_another_format(tmp_path):
    """MXFP8 holds every MXFP4 value."""
    folder, dequantized = save_pair("gpt_oss", "gpt-oss", tmp_path)
    options = ["--format", "mxfp8", "--exclude", "*.self_attn.*", "--shard-size", "1GB"]
    assert main(["convert", str(folder), str(tmp_path / "out"), *options]) == 0
    model = load(tmp_path / "out")
    assert [layer.gate_up.format for layer in quantized(model).values()] == ["mxfp8"] * 2
    assert distance(model, plain(dequantized)) < 1e-4
    edit(tmp_path / "out", without(r"1\.mlp\.experts\.2\.up_proj\.bias"))
    with pytest.raises(ValueError, match=r"experts\.2\.up_proj\.bias must be stored"):
        load(tmp_path / "out")


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_transformers_reads_saved_experts(kind, tmp_path):
    model = load(save_floats(kind, tmp_path / "floats", torch.bfloat16), "mxfp4")
    model.save_pretrained(tmp_path / "saved")
    theirs, report = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", output_loading_info=True)
    assert not any(report.values())
    for name in ("gate_up", "down"):
        ours = getattr(model.model.layers[1].mlp.experts, name).unpack().dequantize(torch.bfloat16)
        assert torch.equal(theirs.get_parameter(f"model.layers.1.mlp.experts.{name}_proj"), ours)


def test_adapters_train(tmp_path):
    peft = pytest.importorskip("peft")
    model = load(save_pair("qwen3_moe", "modelopt", tmp_path)[0])
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model(IDS, labels=IDS).loss.backward()
    assert [bool(p.grad.any()) for name, p in model.named_parameters() if "lora_B" in name] == [True, True]


def without(pattern):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if re.search(pattern, name)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(r"experts\.10\.up_proj"), r"gate_up_proj needs 22 quantized matrices .* got 21"),
        (without(r"experts\.\d+\.up_proj"), r"gate_up_proj must have shape \[11, 192, 128\], got \[11, 96, 128\]"),
        (without(r"experts\.\d+\.down_proj"), r"down_proj must be quantized like the rest"),
        (without(r"0\.self_attn.q_proj.weight_scale_2"), r"q_proj\.weight_scale_2 is missing"),
        (lambda t: t["model.layers.1.mlp.experts.3.up_proj.weight_scale_2"].zero_(), r"3\.up_proj\.weight_scale_2"),
    ],
)
def test_broken_checkpoints_are_refused(change, message, tmp_path):
    folder, _ = save_pair("qwen3_moe", "modelopt", tmp_path)
    edit(folder, change)
    with pytest.raises(ValueError, match=message):
        load(folder)


def test_bad_requests_are_refused(tmp_path):
    with pytest.raises(ValueError, match="format must be one of nvfp4"):
        BlockscaleConfig("int4")
    with pytest.raises(ValueError, match="rounding"):
        BlockscaleConfig("mxfp8", rounding="nearest")
    with pytest.raises(ValueError, match="needs a format"):
        load(save_floats("llama", tmp_path))
    with pytest.raises(ValueError, match="cannot be run so: moe does not compute these experts"):
        load(save_pair("qwen3_moe", "fp8", tmp_path, hidden_act="relu")[0])


def test_other_calls_are_left_to_transformers(tmp_path):
    folder, _ = save_pair("llama", "fp8", tmp_path, intermediate_size=128)
    config = transformers.FineGrainedFP8Config(dequantize=True)
    assert not quantized(AutoModelForCausalLM.from_pretrained(folder, quantization_config=config))


def test_an_older_modelopt_config_is_fetched_from_the_hub(tmp_path, monkeypatch):
    """The checkpoint is in the Hub's cache, as transformers leaves it."""
    folder, dequantized = save_pair("llama", "modelopt", tmp_path)
    (folder / "config.json").write_bytes((dequantized / "config.json").read_bytes())
    snapshots, commit = tmp_path / "cache" / "models--owner--name" / "snapshots", "a" * 40
    snapshots.mkdir(parents=True)
    folder.rename(snapshots / commit)

    def download(repository, name, revision, cache_dir, **_):
        file = cache_dir / f"models--{repository.replace('/', '--')}" / "snapshots" / revision / name
        file.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))

    monkeypatch.setattr("blockscale.transformers._stored.cached_file", download)
    place = {"cache_dir": tmp_path / "cache", "revision": commit, "local_files_only": True}
    model = AutoModelForCausalLM.from_pretrained("owner/name", quantization_config=BlockscaleConfig(), **place)
    assert distance(model, plain(dequantized)) < 1e-4
