"""Finding a checkpoint's files, and what is said of broken ones."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
from checkpoint_files import MODELOPT, loads_as, modelopt_nvfp4, same, weight, write
from huggingface_hub.utils import filter_repo_objects
from mutations import pack

from blockscale.checkpoints import Checkpoint, load, save

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    """One layer, split between two files in `tmp_path`."""
    q = weight("nvfp4")
    tensors = modelopt_nvfp4(q)
    files = {name: SHARDS[name != "fc.weight"] for name in tensors}
    for file in SHARDS:
        write(tmp_path, {name: tensors[name] for name in tensors if files[name] == file}, MODELOPT, file=file)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    return q


def test_a_layer_may_span_shards(sharded, tmp_path):
    assert loads_as(tmp_path / INDEX, sharded)
    write(tmp_path, {"fc.weight": torch.ones(1)}, file="consolidated.safetensors")
    assert loads_as(str(tmp_path), sharded)
    (tmp_path / INDEX).unlink()
    with pytest.raises(ValueError, match="name one of its files: consolidated"):
        load(tmp_path)
    (tmp_path / "consolidated.safetensors").rename(tmp_path / "._model.safetensors")  # As macOS leaves them.
    assert loads_as(tmp_path, sharded)


def test_a_missing_shard_is_named(sharded, tmp_path):
    (tmp_path / SHARDS[0]).unlink()
    with pytest.raises(ValueError, match=rf"fc\.weight in .*{SHARDS[0]}, which is missing"):
        load(tmp_path)
    (tmp_path / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match="all 2 shards, got 1"):
        load(tmp_path)


def test_an_index_stays_in_its_folder(tmp_path):
    write(tmp_path, {"a": torch.ones(1)})
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / INDEX).write_text(json.dumps({"weight_map": {"a": "../model.safetensors"}}))
    with pytest.raises(ValueError, match="in its own folder"):
        load(tmp_path / "inner")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_may_be_as_windows_saves_it(encoding, sharded, tmp_path):
    config = tmp_path / "config.json"
    for file in (config, tmp_path / INDEX):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=2), encoding=encoding, newline="\r\n")
    assert loads_as(tmp_path, sharded)
    config.write_text("{")
    with pytest.raises(ValueError, match=r"config\.json must be JSON"):
        load(tmp_path)


@pytest.mark.parametrize("spelling", [r'"\1"', r"\1.0"])
def test_sizes_in_a_config_may_be_text_or_have_a_point(spelling, tmp_path):
    q, config = weight("fp8_128x128", (130, 256)), tmp_path / "config.json"
    save({"fc.weight": q}, tmp_path, activations="mxfp8")
    config.write_text(re.sub(r"(?<= )(\d+)", spelling, config.read_text()))
    assert loads_as(tmp_path, q)
    assert Checkpoint(tmp_path).layers["fc.weight"].activations == "mxfp8"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-1], r"is truncated: .* fc\.weight ends at"),
        (lambda content: content[:20], "is truncated inside its header"),
        (lambda content: content + b"more", "is damaged"),
        (lambda content: (10**8 + 1).to_bytes(8, "little") + content[8:], "must have a header of at most 100000000"),
        (lambda content: b"", "is not a safetensors file"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_a_broken_file_is_named(damage, message, sharded, tmp_path):
    file = tmp_path / SHARDS[0]
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=f"{SHARDS[0]} {message}"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "hf_quant_config.json", INDEX])
def test_a_json_file_past_the_limit_is_not_read(name, sharded, tmp_path):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, 10**8 + 1)
    with pytest.raises(ValueError, match=f"{name} must have at most 100000000 bytes, got 100000001"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["config.json", INDEX, SHARDS[0]])
def test_a_pipe_is_not_waited_for(name, sharded, tmp_path):
    (tmp_path / name).unlink()
    os.mkfifo(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name} must be a regular file"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("a" * 1025, [1], "must have at most 1024 characters, got 1025"),
        ("a", [1] * 17, "a must have at most 16 axes, got 17"),
        ("a", [2**12 + 1, 0, 2**12], "the other extents of the empty a must multiply to at most"),
        ("fc.comfy_quant", [65537], "fc.comfy_quant must have at most 65536 bytes"),
        ("fc.weight_packed", [1, 2**29 + 16], "fc.weight must have at most 1073741824 rows, columns and matrices"),
    ],
    ids=["name", "axes", "empty", "mark", "extent"],
)
def test_a_tensor_past_a_limit_is_not_read(name, shape, message, tmp_path):
    """The file is sparse."""
    shapes = {name: shape} | ({"fc.weight_scale": [1, shape[1] // 16]} if name.endswith("packed") else {})
    header, end = {}, 0
    for key, sizes in shapes.items():
        header[key] = {"dtype": "U8", "shape": sizes, "data_offsets": [end, end := end + torch.Size(sizes).numel()]}
    file = tmp_path / "model.safetensors"
    os.truncate(file, file.write_bytes(pack(json.dumps(header).encode(), b"")) + end)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (r"re:(\w|\w\w)*(?<=z)", "must be matched within 1 s"),
        ("re:(a{9999}){9999}", "multiply to at most 1024"),
        ("re:(", "must be a regular expression"),
    ],
)
def test_a_pattern_cannot_stall_the_reader(target, message, tmp_path):
    groups = {"a": {"targets": [target], "weights": {"group_size": 16}}, "b": {"targets": ["Linear"]}}
    write(
        tmp_path,
        modelopt_nvfp4(weight("nvfp4"), "a" * 80),
        {"quant_method": "compressed-tensors", "config_groups": groups},
    )
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_damaged_files_load_or_say_what_is_wrong():
    script = Path(__file__).with_name("fuzz_readers.py")
    result = subprocess.run([sys.executable, script, "0", "1000"], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, re.sub(r"seed \d+\n(?=seed)", "", result.stdout) + result.stderr
    outcomes = json.loads(result.stdout.splitlines()[-1])
    assert len(outcomes) == 4
    assert min(outcomes.values()) > 20


def test_pickles_are_not_read(tmp_path):
    torch.save({"a": torch.ones(1)}, tmp_path / "pytorch_model.bin")
    for source in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises((ValueError, FileNotFoundError), match="never read"):
            load(source)


def test_loaded_tensors_outlive_their_files(sharded, tmp_path):
    q = load(tmp_path)["fc.weight"]
    for file in SHARDS:
        (tmp_path / file).write_bytes(bytes((tmp_path / file).stat().st_size))
    assert same(q, sharded)


def test_bad_arguments(sharded, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load(str(tmp_path / "absent"))
    with pytest.raises(TypeError, match="source must be a path"):
        load({})
    with pytest.raises(ValueError, match="convention must be one of"):
        load(tmp_path, convention="nvidia")
    with pytest.raises(ValueError, match="revision needs"):
        load(tmp_path, revision="main")


@pytest.mark.parametrize(
    ("inside", "fetched"),
    [
        ("", {"config.json", "model.safetensors", "other.safetensors"}),
        ("/vae", {"vae/config.json", "vae/model.safetensors"}),
        ("/model.safetensors", {"config.json", "model.safetensors"}),
    ],
)
def test_only_what_is_needed_comes_from_the_hub(inside, fetched, monkeypatch, tmp_path):
    q, hub, cache = weight("nvfp4"), tmp_path / "hub", tmp_path / "cache"
    for folder in (hub, hub / "vae"):
        write(folder, modelopt_nvfp4(q), MODELOPT)
    for name in ("pytorch_model.bin", "other.safetensors"):
        (hub / name).touch()

    def download(repository, revision, **patterns):
        assert (repository, revision) == ("owner/name-1.5", "v2")
        names = set(filter_repo_objects([str(file.relative_to(hub)) for file in hub.rglob("*.*")], **patterns))
        assert names == fetched
        (cache / "vae").mkdir(parents=True)
        for name in names:
            shutil.copy(hub / name, cache / name)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert loads_as(f"owner/name-1.5{inside}", q, revision="v2")


def test_a_failed_download_names_both_readings(monkeypatch):
    def download(*arguments, **keywords):
        raise huggingface_hub.errors.LocalEntryNotFoundError("offline")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(OSError, match=r"out/model is no local path, .* offline"):
        load("out/model")
