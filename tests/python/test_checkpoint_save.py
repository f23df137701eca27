"""`save` writes what `load` reads back, or nothing."""

import json
import re

import pytest
import torch
from checkpoint_files import same, weight
from oracle import like, random_weight, raw, values
from safetensors.torch import load_file

import blockscale as bs
from blockscale.checkpoints import Checkpoint, load, save

FORMATS = [format for format in bs.FORMATS if format != "mxfp8_e5m2"]
ULP = 2**-23


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_round_trip(name, device, tmp_path):
    weights = {f"{format}.weight": random_weight((130, 256), format, device) for format in FORMATS}
    tied = torch.randn(8, 4, device=device, requires_grad=True)
    others = {"embed.weight": tied, "lm_head.weight": tied, "turned": tied.T, "steps": torch.tensor(3)}
    others = {"nvfp4.input_scale": torch.tensor(0.25, device=device), **others}
    ways = (lambda q: q, bs.prepare, lambda q: q.with_scale_layout("swizzled"))
    for index, way in enumerate(ways):
        path = tmp_path / str(index) / name
        save(others | {key: way(q) for key, q in weights.items()}, path, activations={"mxfp4.weight": "mxfp8"})
        loaded = load(path, device=device)
        assert set(loaded) == {*weights, *others}
        for key, q in weights.items():
            assert (loaded[key].format, loaded[key].device.type) == (q.format, device)
            assert same(loaded[key], q, ULP if q.format == "nvfp4" else 0)
        assert all(torch.equal(loaded[key].cpu(), tensor.cpu()) for key, tensor in others.items())
        declared = {key: layer.activations for key, layer in Checkpoint(path).layers.items() if layer.activations}
        assert declared == {"nvfp4.weight": "nvfp4", "mxfp4.weight": "mxfp8"}


def test_a_scale_for_each_row_is_stored_once(tmp_path):
    q = weight("fp8_1x128", (8, 200))
    q = like(q, scales=q.scales[:, :1].expand(-1, 2))
    save({"fc.weight": q}, tmp_path)
    assert load_file(tmp_path / "model.safetensors")["fc.weight_scale"].shape == (8, 1)
    assert same(load(tmp_path)["fc.weight"], q)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rows", [0, 3])
def test_empty_and_zero_weights(format, rows, tmp_path):
    save({"weight": bs.quantize(torch.zeros(rows, 256), format)}, tmp_path)
    assert same(load(tmp_path)["weight"], torch.zeros(rows, 256))


def test_shards_keep_to_their_size_and_hold_whole_layers(tmp_path):
    weights = {f"{index}.weight": weight("nvfp4") for index in range(5)}
    save(weights, tmp_path, shard_bytes=10_000, config={"model_type": "tiny", "quantization_config": "stale"})
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert [file.name for file in shards] == [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    assert [len(load_file(file)) for file in shards] == [6, 6, 3]
    assert {file.stat().st_mode for file in shards} == {(tmp_path / "config.json").stat().st_mode}
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "tiny"
    assert all(same(q, weights[name], ULP) for name, q in load(tmp_path).items())


@pytest.mark.parametrize(
    ("format", "runs", "stored", "rtol"),
    [
        ("nvfp4", [0.75, 0.375, 0.75], "nvfp4", ULP),
        ("mxfp4", [4, 1, 0.125], "mxfp4", 0),
        ("mxfp8", [0.5, 0.5, 0.5], "mxfp8", 0),
        ("fp8_1x128", [1, 0.5, 0.3], "fp8_1x128", ULP / 2),
        ("fp8_128x128", [1, 0.5, 0.3], "fp8_1x128", ULP / 2),
        ("fp8_128x128", [0.7, 0.3, 0.3], "fp8_128x128", ULP / 2),
    ],
)
def test_tensor_scales_of_rows_move_into_the_block_scales(format, runs, stored, rtol, device, tmp_path):
    by_row = torch.tensor(runs, dtype=torch.float32).repeat_interleave(torch.tensor([128, 32, 32]))[:, None]
    q = like(random_weight((192, 256), format, device), tensor_scale=by_row.to(device))
    save({"qkv.weight": q}, tmp_path)
    loaded = load(tmp_path)["qkv.weight"]
    assert loaded.format == stored
    assert same(loaded, q, rtol)


def test_fp8_with_only_tensor_scales_is_stored_by_channel(tmp_path):
    q = like(weight("fp8_1x128", (8, 200)), scales=torch.ones(8, 2), tensor_scale=torch.rand(8, 1))
    save({"fc.weight": q}, tmp_path)
    assert torch.equal(load_file(tmp_path / "model.safetensors")["fc.weight_scale"], q.tensor_scale)
    assert same(load(tmp_path)["fc.weight"], q)


def test_fused_nvfp4_is_saved_as_its_refusal_says(tmp_path):
    q = like(weight("nvfp4", (12, 32)), tensor_scale=torch.tensor([1] * 8 + [0.5] * 2 + [0.3] * 2)[:, None])
    with pytest.raises(ValueError, match="got a new one at row 8, 10; save each run of rows as a module"):
        save({"qkv.weight": q}, tmp_path)
    runs = zip(*(part.tensor_split([8, 10]) for part in (q.data, q.scales, q.tensor_scale)), strict=True)
    parts = [bs.QuantizedTensor(data, scales, "nvfp4", tensor_scale=scale) for data, scales, scale in runs]
    save({f"{name}.weight": part for name, part in zip("qkv", parts, strict=True)}, tmp_path)
    assert same(q, torch.cat([values(load(tmp_path)[f"{name}.weight"]) for name in "qkv"]), ULP)


def with_nan_scale(q):
    raw(q.scales)[1, 0] = 255
    return q


@pytest.mark.parametrize(
    ("tensors", "keywords", "message"),
    [
        (lambda: {"fc.weight": weight("mxfp8_e5m2")}, {}, "fc.weight must be one of"),
        (lambda: {"fc.weight": weight("mxfp4", (2, 2, 8, 32))}, {}, "fc.weight must be a matrix, or stacked"),
        (lambda: {"gate_up_proj": weight("mxfp4", (2, 7, 32))}, {}, "gate_up_proj must be [E, 2I, K]"),
        (lambda: {"w": weight("mxfp4", (2, 8, 32)), "w_bias": torch.ones(2)}, {}, "w_bias must have shape [2, 8]"),
        (lambda: {"w": weight("nvfp4", (2, 8, 32)), "w_input_scale": torch.ones(3)}, {}, "must be 1 or 2 values"),
        (lambda: {"gate_up_proj": weight("fp8_128x128", (1, 320, 160))}, {}, "0.gate_proj.weight must have whole"),
        (lambda: {"fc": weight("mxfp4")}, {}, "named <module>.weight, got fc"),
        (lambda: {"fc.weight": weight("fp8_1x128", (8, 200))}, {}, "fc.weight must have whole blocks"),
        (lambda: {"fc.weight": like(weight("nvfp4"), tensor_scale=torch.rand(128, 1))}, {}, "one tensor scale"),
        (lambda: {"fc.weight": like(weight("nvfp4"), tensor_scale=-1.0)}, {}, "scale of fc.weight must be positive"),
        (lambda: {"fc.weight": like(weight("mxfp4"), tensor_scale=0.3)}, {}, "block scales fit E8M0"),
        (lambda: {"fc.weight": like(weight("mxfp4"), tensor_scale=2.0**-126)}, {}, "block scales fit E8M0"),
        (lambda: {"fc.weight": like(weight("fp8_1x128"), tensor_scale=1e-37)}, {}, "block scales fit fp32"),
        (lambda: {"fc.weight": with_nan_scale(weight("mxfp4"))}, {}, "the scales of fc.weight must be finite"),
        (lambda: {"fc.weight": weight("nvfp4")}, {"activations": "nvfp4"}, "fc.input_scale is missing"),
        (lambda: {"fc.weight": weight("nvfp4")}, {"activations": "int8"}, "activations must be one of"),
        (lambda: {"fc.weight": weight("nvfp4")}, {"activations": {"fc": "mxfp8"}}, "activations must name weights"),
        (lambda: {"fc.weight": weight("nvfp4"), "fc.weight_scale": torch.ones(1)}, {}, "fc.weight_scale must not be"),
        (lambda: {"fc.weight": weight("nvfp4"), "fc.lora_a": torch.ones(1)}, {}, "fc.lora_a is not supported"),
        (lambda: {"fc.weight": torch.ones(2, device="meta")}, {}, "fc.weight must be dense and hold values"),
        (lambda: {"z": torch.ones(1, dtype=torch.complex128)}, {}, "z must be of a dtype that safetensors can store"),
        (lambda: {"fc.weight": weight("nvfp4", (8, 48))}, {"activations": "mxfp8"}, "blocks of mxfp8 activations"),
        (lambda: {"fc.weight": bs.nn.Linear(32, 8, format="mxfp4").weight}, {}, "a layer's `prepared` weight"),
        (dict, {"config": {"dtype": torch.bfloat16}}, "config must hold only JSON values"),
        (lambda: {"fc.weight": [1.0]}, {}, "fc.weight must be a tensor"),
    ],
)
def test_a_refusal_leaves_nothing(tensors, keywords, message, tmp_path):
    first = {name: torch.ones(4) for name in "ab"}  # So a shard has been written by then.
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        save(first | tensors(), tmp_path / "out", shard_bytes=16, **keywords)
    assert not any(tmp_path.iterdir())


def test_a_folder_is_never_overwritten_and_a_file_only_by_a_whole_one(tmp_path):
    file = tmp_path / "a.safetensors"
    save({"a": torch.ones(1)}, file)
    with pytest.raises(FileExistsError, match="new or empty"):
        save({}, tmp_path)
    with pytest.raises(TypeError):
        save({"b": torch.ones(1), "c": None}, file)
    assert list(load(file)) == ["a"]
    save({"b": torch.ones(1)}, file)
    assert list(load(file)) == ["b"]
    assert list(tmp_path.iterdir()) == [file]
