"""Every convention loads into our one, and what cannot be loaded is refused by name."""

import json
import re

import pytest
import torch
from checkpoint_files import (
    DEEPSEEK,
    MODELOPT,
    comfy_mark,
    comfy_nvfp4,
    gpt_oss,
    loads_as,
    modelopt_nvfp4,
    same,
    weight,
    write,
)
from oracle import like, raw, swizzle, values

import blockscale as bs
from blockscale.checkpoints import Checkpoint, Convention, find_layers, load

E4M3 = torch.float8_e4m3fn
NVFP4_X = {"num_bits": 4, "type": "float", "group_size": 16, "dynamic": "local"}


def compressed(**group):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"targets": ["Linear"], **group}}}


def refuses(source, message, **keywords):
    with pytest.raises(ValueError, match=re.escape(message)):
        load(source, **keywords)


def test_a_tensor_scale_multiplies_however_it_was_stored(device, tmp_path):
    codes, scales = torch.full((8, 32), 0x77, dtype=torch.uint8), torch.full((8, 4), 448.0).to(E4M3)
    multiplied = {"fc.weight": codes, "fc.weight_scale_2": torch.tensor(1 / 2688), "fc.input_scale": torch.tensor(0.25)}
    divided = {
        "fc.weight_packed": codes,
        "fc.weight_global_scale": torch.tensor([2688.0]),
        "fc.input_global_scale": torch.tensor([4.0]),
    }
    for tensors, config in ((multiplied, MODELOPT), (divided, compressed(input_activations=NVFP4_X))):
        loaded = load(write(tmp_path, tensors | {"fc.weight_scale": scales}, config), device=device)
        assert set(loaded) == {"fc.weight", "fc.input_scale"}
        assert loaded["fc.input_scale"] == 0.25
        x = torch.full((1, 64), 1.5, device=device)
        y = bs.linear(x, loaded["fc.weight"], activations="nvfp4", activation_scale=loaded["fc.input_scale"])
        assert torch.allclose(y.cpu(), torch.tensor(96.0))


@pytest.mark.parametrize("shape", [(128, 64), (48, 96)])
def test_lookalike_conventions_are_asked_for(shape, tmp_path):
    q = weight("nvfp4", shape)
    stored = {
        "modelopt": modelopt_nvfp4(q),
        "modelopt-swizzled": modelopt_nvfp4(q) | {"fc.weight_scale": swizzle(q.scales)},
        "comfyui": comfy_nvfp4(q),
    }
    listed = {"_quantization_metadata": json.dumps({"layers": {"fc": {"format": "nvfp4"}}})}
    for convention, tensors in stored.items():
        for metadata in (None, listed, {"quantization_config": json.dumps(MODELOPT)}):
            write(tmp_path, tensors, metadata=metadata)
            refuses(tmp_path, "fc.weight; give convention=")
            assert loads_as(tmp_path, q, convention=convention)


def test_a_comfyui_mark_outranks_a_config_beside_it(tmp_path):
    q = weight("nvfp4")
    for mark, activations in (({}, "nvfp4"), ({"full_precision_matrix_mult": True}, None)):
        write(tmp_path, comfy_nvfp4(q) | {"fc.comfy_quant": comfy_mark(format="nvfp4", **mark)}, MODELOPT)
        assert loads_as(tmp_path, q)
        assert Checkpoint(tmp_path).layers["fc.weight"].activations == activations


def test_comfyui_older_scaled_fp8(tmp_path):
    codes, scale = torch.randn(8, 40).to(E4M3), torch.tensor(0.5)
    tensors = {"fc.weight": codes, "fc.scale_weight": scale, "fc.scale_input": scale, "scaled_fp8": codes[0, :2]}
    assert loads_as(write(tmp_path, tensors), codes.float() / 2)


def test_a_stray_file_does_not_take_its_neighbours_config(tmp_path):
    q = weight("nvfp4")
    write(tmp_path, modelopt_nvfp4(q), MODELOPT)
    write(tmp_path, comfy_nvfp4(q), file="other.safetensors")
    assert loads_as(tmp_path / "model.safetensors", q)
    refuses(tmp_path / "other.safetensors", "give convention=")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
@pytest.mark.parametrize("name", ["weight_scale_inv", "scale"])
def test_deepseek_blocks_may_be_short(name, dtype, tmp_path):
    q = weight("fp8_128x128", (192, 200))
    scales = q.scales.to(dtype)
    tensors, wanted = {"fc.weight": q.data, f"fc.{name}": scales}, like(q, scales=scales.float())
    refuses(write(tmp_path, tensors), "give convention=")
    assert loads_as(tmp_path, wanted, convention="deepseek")
    assert loads_as(write(tmp_path, tensors, DEEPSEEK), wanted)
    refuses(write(tmp_path, tensors, DEEPSEEK | {"weight_block_size": [96, 100]}), f"fc.{name} must be for blocks")


def test_deepseek_fp4_experts_and_mxfp8(tmp_path):
    q = weight("mxfp4")
    for dtype in (torch.int8, torch.float4_e2m1fn_x2):
        assert loads_as(write(tmp_path, {"fc.weight": q.data.view(dtype), "fc.scale": q.scales}, DEEPSEEK), q)
    q = weight("mxfp8")
    tensors = {"fc.weight": q.data, "fc.weight_scale_inv": raw(q.scales)}
    assert loads_as(write(tmp_path, tensors, {"quant_method": "mxfp8"}), q)


@pytest.mark.parametrize(
    ("dtype", "scale_shape"), [(E4M3, ()), (E4M3, (1,)), (E4M3, (160,)), (E4M3, (160, 1)), (torch.float8_e5m2, ())]
)
def test_mixed_checkpoints_broadcast_their_fp8_scales(dtype, scale_shape, device, tmp_path):
    codes, scale = torch.randint(-8, 8, (160, 160)).to(dtype), torch.randint(1, 9, scale_shape) / 8
    algorithms = {"fc": {"quant_algo": "FP8"}, "experts": {"quant_algo": "NVFP4"}}
    write(tmp_path, {"fc.weight": codes, "fc.weight_scale": scale} | modelopt_nvfp4(weight("nvfp4"), "experts.3.up"))
    declared = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": algorithms}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(declared))

    assert Checkpoint(tmp_path).layers["experts.3.up.weight"].needs_input_scale
    q, wanted = load(tmp_path, device=device)["fc.weight"], codes.float() * scale.reshape(-1, 1)
    x = torch.randint(-2, 3, (3, 160)).bfloat16()
    for w in (q, bs.prepare(q)):
        assert torch.equal(bs.linear(x.to(device), w, out_dtype=torch.float32).cpu(), x.float() @ wanted.T)


@pytest.mark.parametrize(
    ("name", "separator", "config"),
    [("mlp.experts.gate_up_proj", "_", {"quant_method": "mxfp4"}), ("block.0.mlp.mlp1_weight", ".", None)],
)
def test_gpt_oss_comes_with_its_gate_rows_first(name, separator, config, tmp_path):
    gate_up, down, bias = weight("mxfp4", (3, 64, 96)), weight("mxfp4", (3, 96, 32)), torch.randn(3, 64)
    down_name = name.replace("gate_up", "down").replace("mlp1", "mlp2")
    bias_name = name.removesuffix("_weight") + "_bias"
    tensors = gpt_oss(gate_up, name, separator) | gpt_oss(down, down_name, separator) | {bias_name: bias}
    loaded = load(write(tmp_path, tensors, config))
    order = [*range(0, 64, 2), *range(1, 64, 2)]
    assert set(loaded) == {name, down_name, bias_name}
    assert same(loaded[name], values(gate_up)[:, order])
    assert torch.equal(loaded[bias_name], bias[:, order])
    assert same(loaded[down_name], down)

    refuses(write(tmp_path, tensors, config, model_type="other"), "whether gate and up rows alternate")
    assert same(load(tmp_path, convention="gpt-oss")[name], loaded[name])


@pytest.mark.parametrize(("model", "order"), [("llama4", [0, 1, 2, 3]), ("gpt_oss", [0, 2, 1, 3])])
def test_modelopt_stacks_experts_transposed(model, order, tmp_path):
    q, name = weight("nvfp4", (2, 4, 64)), "experts.gate_up_proj"
    scales = {"weight_scale": q.scales.mT, "weight_scale_2": q.tensor_scale, "input_scale": torch.tensor(0.5)}
    tensors = {name: q.data.mT} | {f"{name}_{part}": tensor for part, tensor in scales.items()}
    loaded = load(write(tmp_path, tensors, MODELOPT, model_type=model))
    assert same(loaded[name], values(q)[:, order])
    assert loaded[f"{name}_input_scale"] == 0.5
    refuses(write(tmp_path, tensors, MODELOPT, model_type="other"), name)


def stacked_fp8(intermediate=128, transposed=False):
    """gate_up is square, so only down tells how they are stored."""
    shapes = {"experts.gate_up_proj": (3, 2 * intermediate, 256), "experts.down_proj": (3, 256, intermediate)}
    weights, tensors = {name: like(weight("fp8_128x128", s), tensor_scale=None) for name, s in shapes.items()}, {}
    for name, q in weights.items():
        parts = {name: q.data, f"{name}_scale_inv": q.scales}
        tensors |= {key: part.mT if transposed else part for key, part in parts.items()}
    return weights, tensors


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_fp8_experts(transposed, tmp_path):
    weights, tensors = stacked_fp8(transposed=transposed)
    loaded = load(write(tmp_path, tensors, DEEPSEEK, model_type="qwen3_vl_moe"))
    assert set(loaded) == set(weights)
    assert all(same(loaded[name], q) for name, q in weights.items())

    each = torch.tensor([0.5, 2, 3])
    for suffix, config, scales in (
        ("scale_inv", DEEPSEEK | {"weight_block_size": None}, each.view(3, 1, 1)),
        ("scale_inv", DEEPSEEK, each),
        ("weight_scale", MODELOPT | {"quant_algo": "FP8"}, each[2]),
    ):
        stored = {name: tensors[name] for name in weights} | {f"{name}_{suffix}": scales for name in weights}
        loaded = load(write(tmp_path, stored, config, model_type="llama4"))
        assert all(same(loaded[name], q.data.double() * scales.view(-1, 1, 1)) for name, q in weights.items())
        assert same(bs.prepare(loaded["experts.down_proj"]).unpack(), loaded["experts.down_proj"])


def test_stacked_fp8_experts_in_doubt_are_refused(tmp_path):
    _, tensors = stacked_fp8()
    for model in (None, "gpt_oss"):
        refuses(write(tmp_path, tensors, DEEPSEEK, model_type=model), "gate and up rows do not alternate")
    refuses(write(tmp_path, stacked_fp8(96)[1], DEEPSEEK, model_type="x"), "whole blocks of gate rows, got 96")
    refuses(write(tmp_path, tensors, DEEPSEEK | {"weight_block_size": [64, 64]}, model_type="x"), "blocks of (64, 64)")
    turned = {name: tensor.mT for name, tensor in tensors.items() if "down" in name}
    wider = {name: torch.cat([tensor, tensor], 2) for name, tensor in turned.items()}
    refuses(write(tmp_path, tensors | wider, DEEPSEEK, model_type="x"), "or both transposed")
    tensors["experts.down_proj_scale_inv"][2, 1, 0] = 0
    refuses(write(tmp_path, tensors, DEEPSEEK, model_type="x"), "weight is not zero, got 0 at [2, 1, 0]")


def test_a_loader_can_bring_its_own_tensors():
    q = weight("nvfp4")
    tensors = modelopt_nvfp4(q)
    headers = {name: tensor.to("meta") for name, tensor in tensors.items()}
    (layer,) = find_layers(headers, Convention.from_config(MODELOPT)).values()
    assert (layer.name, layer.format, layer.shape, layer.activations) == ("fc.weight", "nvfp4", (128, 64), "nvfp4")
    assert same(layer.weight(tensors), q)
    assert layer.input_scale(tensors) == 0.25


def test_compressed_tensors_ranks_names_patterns_and_classes():
    sizes = {"Linear": 16, "re:.*mlp": 32, "a.mlp.up": 0}
    groups = {
        target: {"targets": [target], "input_activations": NVFP4_X | {"group_size": size}}
        for target, size in sizes.items()
    }
    convention = Convention.from_config({"quant_method": "compressed-tensors", "config_groups": groups})
    assert [convention.scheme(name).activations for name in ("a.q", "a.mlp.down", "a.mlp.up")] == [
        "nvfp4",
        "mxfp4",
        None,
    ]


@pytest.mark.parametrize("value", [None, 0.0, 1e-42, -1.0, torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["fc.weight_scale_2", "fc.input_scale"])
def test_a_bad_tensor_scale_is_named(name, value, tmp_path):
    q = weight("nvfp4")
    tensors = {key: tensor for key, tensor in modelopt_nvfp4(q).items() if key != name}
    refuses(write(tmp_path, tensors | ({} if value is None else {name: torch.tensor(value)}), MODELOPT), f"{name} ")
    if name == "fc.input_scale":
        assert loads_as(tmp_path, q, input_scales=False)


@pytest.mark.parametrize(
    ("format", "value"),
    [("nvfp4", 0x7F), ("nvfp4", 0xB8), ("mxfp8", 255), *(("fp8_128x128", v) for v in (0, -1, torch.nan, torch.inf))],
)
def test_a_bad_block_scale_is_named(format, value, tmp_path):
    q = weight(format, (200, 160))
    (q.scales if format == "fp8_128x128" else raw(q.scales))[1, 1] = value
    tensors = modelopt_nvfp4(q) if format == "nvfp4" else {"fc.weight": q.data, "fc.weight_scale": q.scales}
    with pytest.raises(ValueError, match=r"fc\.weight_scale must be .* at \[1, 1\]"):
        load(write(tmp_path, tensors), convention="modelopt")


def test_only_zeros_may_have_a_zero_scale(tmp_path):
    q = weight("fp8_128x128", (200, 160))
    raw(q.data)[128:, 128:], q.scales[1, 1] = 0x80, 0
    assert loads_as(write(tmp_path, {"fc.weight": q.data, "fc.weight_scale_inv": q.scales}, DEEPSEEK), q)

    experts = weight("mxfp4", (3, 8, 64))
    raw(experts.scales)[1] = 0
    refuses(write(tmp_path, gpt_oss(experts, "down_proj")), "down_proj_scales must not be all zero")
    experts.data[1] = 0
    assert same(load(write(tmp_path, gpt_oss(experts, "down_proj")))["down_proj"], experts)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("fc.weight_scale", None, "fc.weight_scale is missing"),
        ("fc.weight", None, "the rest of its layer is missing"),
        ("fc.weight", torch.ones(128, 64), "the rest of its layer is missing"),
        ("fc.weight_scale", torch.ones(128, 2).to(E4M3), "fc.weight_scale must have shape [128, 4]"),
        ("fc.weight_scale", torch.ones(128, 4), "fc.weight_scale as float32 [128, 4]"),
        ("fc.weight_scale_2", torch.ones(3), "fc.weight_scale_2 must be one float"),
        ("fc.pre_quant_scale", torch.ones(64), "fc.pre_quant_scale is not supported"),
        ("fc.svdquant_lora_a", torch.ones(4, 64), "fc.svdquant_lora_a is not supported"),
        ("fc.lora_A.weight", torch.ones(4, 64), "fc.lora_A.weight is not supported"),
        ("fc.weight_g_idx", torch.arange(64), "fc.weight_g_idx is not supported"),
        ("fc.weight_zero_point", torch.ones(128, 4), "fc.weight_zero_point must be zero"),
        ("fc.comfy_quant", comfy_mark(format="nvfp4", convrot=True), "fc is marked with convrot"),
        ("fc.comfy_quant", comfy_mark(format="int8"), "the format of fc must be"),
        ("fc.comfy_quant", torch.ones(3), "fc.comfy_quant must be JSON"),
        ("other.weight", torch.ones(4, 4).to(E4M3), "other.weight_scale is missing"),
        ("experts.down_proj", torch.ones(2, 4, 4).to(E4M3), "experts.down_proj belongs to no supported layout"),
        ("down_proj_blocks", torch.ones(2, 4, 1, 16, dtype=torch.uint8), "down_proj_scales is missing"),
    ],
)
def test_an_incomplete_or_unsupported_layer_is_named(name, tensor, message, tmp_path):
    tensors = modelopt_nvfp4(weight("nvfp4")) | {name: tensor}
    refuses(write(tmp_path, {k: v for k, v in tensors.items() if v is not None}, MODELOPT), message)


def test_harmless_tensors_pass_through(tmp_path):
    others = {"fc.bias": torch.randn(128), "fc.k_scale": torch.ones(()), "norm.scale": torch.ones(4)}
    tensors = modelopt_nvfp4(weight("nvfp4")) | others | {"fc.weight_zero_point": torch.zeros(128, 4)}
    loaded = load(write(tmp_path, tensors, text_config={"quantization_config": MODELOPT}))
    assert set(loaded) == {"fc.weight", "fc.input_scale", *others}
    assert all(torch.equal(loaded[name], tensor) for name, tensor in others.items())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "awq"}, "got 'awq'"),
        (MODELOPT | {"quant_algo": "W4A16_AWQ"}, "got W4A16_AWQ"),
        (compressed() | {"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}}, "R4"),
        (compressed(targets=["re:("]), "re:( must be a regular expression"),
        (["nvfp4"], "must be a JSON object, got list"),
        (compressed(targets=3), "malformed"),
    ],
)
def test_an_unsupported_config_is_refused(config, message, tmp_path):
    refuses(write(tmp_path, modelopt_nvfp4(weight("nvfp4")), config), message)
