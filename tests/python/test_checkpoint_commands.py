"""`blockscale convert` and `blockscale inspect`."""

import json
import weakref

import pytest
import torch
from checkpoint_files import MODELOPT, gpt_oss, modelopt_nvfp4, same, weight, write
from oracle import values

import blockscale as bs
from blockscale.checkpoints import Checkpoint, _files, _save
from blockscale.cli import main

LINEAR = [f"layers.0.{name}.weight" for name in ("q_proj", "k_proj", "v_proj", "gate_proj", "down_proj")]
OTHERS = ["embed_tokens.weight", "lm_head.weight", "layers.0.mlp.gate.weight"]
TOKENIZERS = ["tokenizer.json", "source.spm", "bpe.codes", "tokenizer.model.v3"]


@pytest.fixture
def model(tmp_path):
    tensors = {name: torch.randn(16, 128).bfloat16() * 3**index for index, name in enumerate(LINEAR + OTHERS)}
    tensors |= {"odd.weight": torch.randn(4, 24), "norm.weight": torch.randn(128), "conv.weight": torch.randn(2, 2, 32)}
    write(tmp_path / "in", tensors, model_type="tiny")
    for name in TOKENIZERS:
        (tmp_path / "in" / name).write_text("{}")
    return tensors


def convert(tmp_path, *arguments):
    assert main(["convert", str(tmp_path / "in"), str(tmp_path / "out"), *arguments]) == 0
    return Checkpoint(tmp_path / "out")


@pytest.mark.parametrize(("format", "rounding"), [("mxfp4", "search"), ("mxfp8", "floor"), ("fp8_1x128", "default")])
def test_convert_quantizes_the_linear_layers(format, rounding, model, tmp_path, capsys):
    result = convert(tmp_path, "--format", format, "--rounding", rounding, "--activations", "mxfp8")
    assert {name: layer.activations for name, layer in result.layers.items()} == dict.fromkeys(LINEAR, "mxfp8")
    for name, tensor in model.items():
        if name in LINEAR:
            assert same(result[name], bs.quantize(tensor, format, rounding=rounding))
        else:
            assert torch.equal(result[name], tensor)
    assert result.config["model_type"] == "tiny"
    assert all((tmp_path / "out" / name).exists() for name in TOKENIZERS)
    printed = capsys.readouterr()
    assert "100%" in printed.err
    assert all(name in printed.out for name in [*OTHERS, "odd.weight", "conv.weight"])


def test_projections_that_servers_fuse_share_a_tensor_scale(model, tmp_path):
    result = convert(tmp_path, "--format", "nvfp4")
    for name in LINEAR:
        largest = model[LINEAR[2] if name in LINEAR[:3] else name].abs().max()
        assert same(result[name], bs.quantize(model[name], "nvfp4", tensor_scale=float(largest) / 2688), 2**-23)


def test_include_and_exclude(model, tmp_path):
    result = convert(tmp_path, "--format", "fp8_128x128", "--include", "lm_head", "--exclude", "*.[qkv]_proj")
    assert set(result.layers) == {*LINEAR[3:], "lm_head.weight", "odd.weight"}


@pytest.mark.parametrize("arguments", [[], ["--format", "nvfp4"], ["--no-input-scales"], ["--format", "mxfp8"]])
def test_convert_repacks_without_rounding_unless_asked(arguments, tmp_path):
    q = weight("nvfp4")
    write(tmp_path / "in", modelopt_nvfp4(q))
    (tmp_path / "in" / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    result = convert(tmp_path, *arguments)
    assert same(result["fc.weight"], bs.quantize(q.dequantize(), "mxfp8") if "mxfp8" in arguments else q, 2**-23)
    assert result.get("fc.input_scale") == (None if {"mxfp8", "--no-input-scales"} & set(arguments) else 0.25)
    assert not (tmp_path / "out" / "hf_quant_config.json").exists()


def test_convert_holds_one_shard(monkeypatch, tmp_path):
    write(tmp_path / "in", {f"{index}.bias": torch.randn(250) for index in range(30)} | {"a.weight": torch.ones(1, 32)})
    alive, counts, read = weakref.WeakValueDictionary(), [], _files.Files.__getitem__

    def counting(files, name):
        tensor = read(files, name)
        tensor.untyped_storage().token = token = type("Token", (), {})()  # It lives as long as the memory does.
        alive[name] = token
        counts.append(len(alive))
        return tensor

    monkeypatch.setattr(_files.Files, "__getitem__", counting)
    assert len(convert(tmp_path, "--format", "mxfp4", "--shard-size", "5kB").files.paths) > 5
    assert 5 <= max(counts) <= 7


def test_an_interrupted_conversion_leaves_nothing(model, monkeypatch, tmp_path):
    written, write_shard = [], _save._write_shard

    def interrupting(tensors, file):
        assert not (tmp_path / "out").exists()
        if len(written) == 2:
            raise KeyboardInterrupt
        written.append(write_shard(tensors, file))

    monkeypatch.setattr(_save, "_write_shard", interrupting)
    with pytest.raises(KeyboardInterrupt):
        convert(tmp_path, "--format", "nvfp4", "--shard-size", "2KB")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ({}, [], "give --format"),
        ({}, ["--rounding", "search"], "need --format"),
        ({}, ["--format", "nvfp4", "--rounding", "floor"], "rounding"),
        ({}, ["--format", "nvfp4", "--exclude", "q_proj"], "got 'q_proj'"),
        ({}, ["--format", "nvfp4", "--exclude", "*"], "no weight that can be quantized"),
        ({}, ["--format", "nvfp4", "--shard-size", "big"], "expected a size"),
        ({"model_type": "gpt2"}, ["--format", "nvfp4"], "stores them as [K, N]"),
        ({"tensors": {"a.weight": torch.full((1, 32), torch.nan)}}, ["--format", "mxfp4"], "a.weight must be finite"),
        ({"tensors": gpt_oss(weight("mxfp4", (2, 0, 32)), "down_proj")}, [], "down_proj must be [E, N, K] and not"),
    ],
)
def test_convert_refuses(source, arguments, message, model, tmp_path, capsys):
    write(tmp_path / "in", **({"tensors": model} | source))
    with pytest.raises(SystemExit, match="2"):
        convert(tmp_path, *arguments)
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_inspect_shows_formats_sizes_and_errors(tmp_path, capsys):
    original, name = torch.randn(128, 64), "[bold]fc[/]"
    q = bs.quantize(original, "nvfp4")
    write(tmp_path / "q", modelopt_nvfp4(q, name) | {"head.weight": torch.ones(10, 25)}, MODELOPT)
    write(tmp_path / "original", {f"{name}.weight": original})
    assert main(["inspect", str(tmp_path / "q"), "--original", str(tmp_path / "original")]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    error = f"{(values(q) - original).norm() / original.norm():.2%}"
    assert f"{name}.weight nvfp4 nvfp4 128 x 64 4.6 kB 4.51 {error}" in lines
    assert "head.weight float32 10 x 25 1.0 kB 32.00" in lines
    assert f"all 2 5.6 kB 5.32 {error}" in lines

    for tensors, message in (({f"{name}.weight": original.T}, "as [128, 64]"), ({"other": original}, "lacks")):
        with pytest.raises(SystemExit, match="2"):
            main(["inspect", str(tmp_path / "q"), "--original", str(write(tmp_path / "original", tensors))])
        assert message in capsys.readouterr().err
