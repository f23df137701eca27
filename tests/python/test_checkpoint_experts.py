"""Stacked experts are stored as a linear layer for each expert and projection, and stacked again."""

import json

import pytest
import torch
from checkpoint_files import gpt_oss, same, weight, write
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from oracle import like, random_weight, values
from safetensors.torch import load_file

import blockscale as bs
from blockscale.checkpoints import Checkpoint, load, save, stack_experts
from blockscale.cli import main

FORMATS = [format for format in bs.FORMATS if format != "mxfp8_e5m2"]
ULP = 2**-23


def experts(format, device="cpu", inner=128):
    """For NVFP4, each expert's gate and up rows have tensor scales of their own."""
    gate_up, down = (random_weight(shape, format, device) for shape in ((3, 2 * inner, 256), (3, 256, inner)))
    if format == "nvfp4":
        gate_up = like(gate_up, tensor_scale=(0.5 + torch.rand(3, 2, 1, device=device)).repeat_interleave(inner, 1))
        down = like(down, tensor_scale=0.5 + torch.rand(3, 1, 1, device=device))
    tensors = {"gate_up_proj": gate_up, "down_proj": down}
    tensors |= {f"{name}_bias": torch.randn(q.shape[:2], device=device) for name, q in tensors.items()}
    return {f"experts.{name}": value for name, value in tensors.items()}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("way", [lambda q: q, bs.prepare, lambda q: q.with_scale_layout("swizzled")])
def test_round_trip(format, way, device, tmp_path):
    tensors = experts(format, device, inner=96)
    if format == "nvfp4":
        tensors["experts.gate_up_proj_input_scale"] = torch.tensor([1, 0.5, 0.25], device=device)
    save({name: way(value) if name.endswith("proj") else value for name, value in tensors.items()}, tmp_path)
    loaded = stack_experts(load(tmp_path, device=device))
    assert loaded.keys() == tensors.keys()
    for name, value in tensors.items():
        if name.endswith("proj"):
            assert same(loaded[name], value, ULP if format == "nvfp4" else 0)
        else:
            assert torch.equal(loaded[name], value)


@pytest.mark.parametrize("format", FORMATS)
@torch.no_grad()
def test_compressed_tensors_reads_them(format, tmp_path):
    tensors = experts(format)
    save(tensors, tmp_path)
    sizes = {"gate_proj": (256, 128), "up_proj": (256, 128), "down_proj": (128, 256)}
    each = [torch.nn.ModuleDict({name: torch.nn.Linear(*size) for name, size in sizes.items()}) for _ in range(3)]
    model = torch.nn.ModuleDict({"experts": torch.nn.ModuleList(each)})
    config = QuantizationConfig(**json.loads((tmp_path / "config.json").read_text())["quantization_config"])
    apply_quantization_config(model, config)
    compressor = ModelCompressor(config)
    compressor.compress_model(model)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    compressor.decompress_model(model)
    gate_up = torch.stack([torch.cat([expert.gate_proj.weight, expert.up_proj.weight]) for expert in each])
    assert same(tensors["experts.gate_up_proj"], gate_up, 2**-7)  # It rounds to bf16.
    assert same(tensors["experts.down_proj"], torch.stack([expert.down_proj.weight for expert in each]), 2**-7)
    assert torch.equal(each[1].up_proj.bias, tensors["experts.gate_up_proj_bias"][1, 128:])


def test_a_stack_of_any_name(tmp_path):
    q, bias = weight("mxfp8", (2, 8, 32)), torch.randn(8)
    save({"ffn.w2.weight": q, "ffn.w2.bias": bias}, tmp_path)
    loaded = load(tmp_path)
    assert sorted(loaded) == ["ffn.0.w2.bias", "ffn.0.w2.weight", "ffn.1.w2.bias", "ffn.1.w2.weight"]
    assert same(loaded["ffn.1.w2.weight"], values(q)[1])
    assert torch.equal(loaded["ffn.1.w2.bias"], bias)


def test_a_pattern_never_covers_an_expert_in_floats(tmp_path):
    save({"experts.0.w1.weight": weight("mxfp4"), "experts.1.w1.weight": torch.ones(2, 2)}, tmp_path)
    (group,) = Checkpoint(tmp_path).config["quantization_config"]["config_groups"].values()
    assert group["targets"] == ["experts.0.w1"]


@pytest.mark.parametrize("format", ["nvfp4", "fp8_128x128"])
def test_convert_rounds_each_expert_again(format, tmp_path):
    q, bias = weight("mxfp4", (2, 320, 160)), torch.randn(2, 320)
    stored = gpt_oss(q, "experts.gate_up_proj") | {"experts.gate_up_proj_bias": bias}
    write(tmp_path / "in", stored, {"quant_method": "mxfp4"}, model_type="gpt_oss")
    assert main(["convert", str(tmp_path / "in"), str(tmp_path / "out"), "--format", format]) == 0
    loaded = load(tmp_path / "out")
    for expert, rows in enumerate(q.dequantize()):
        shared = float(rows.abs().max()) / 2688 if format == "nvfp4" else None
        for half, name in enumerate(("gate_proj", "up_proj")):
            wanted = bs.quantize(rows[half::2], format, tensor_scale=shared)
            assert same(loaded[f"experts.{expert}.{name}.weight"], wanted, ULP)
            assert torch.equal(loaded[f"experts.{expert}.{name}.bias"], bias[expert, half::2])


def test_convert_gives_modelopt_gpt_oss_its_own_layout(tmp_path):
    q, name = weight("nvfp4", (2, 8, 64)), "experts.gate_up_proj"
    stored = {name: q.data.mT, f"{name}_weight_scale": q.scales.mT, f"{name}_weight_scale_2": q.tensor_scale}
    write(tmp_path / "in", stored, {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}, model_type="gpt_oss")
    assert main(["convert", str(tmp_path / "in"), str(tmp_path / "out"), "--format", "mxfp4"]) == 0
    wanted = gpt_oss(bs.quantize(q.dequantize(), "mxfp4"), name)
    assert all(torch.equal(Checkpoint(tmp_path / "out").files[part], wanted[part]) for part in wanted)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"experts.1.up_proj.weight": None}, "experts.1.up_proj.weight must be quantized"),
        ({"experts.1.up_proj.weight": "mxfp8"}, "experts.1.up_proj.weight must be like the rest"),
        ({"experts.2.down_proj.bias": None}, "experts.down_proj_bias needs 3 tensors, got 2"),
    ],
)
def test_experts_that_do_not_match_are_not_stacked(changes, message, tmp_path):
    save(experts("mxfp4"), tmp_path)
    tensors = load(tmp_path) | {name: format and weight(format, (128, 256)) for name, format in changes.items()}
    with pytest.raises(ValueError, match=message):
        stack_experts({name: value for name, value in tensors.items() if value is not None})
