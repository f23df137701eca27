"""Writes a checkpoint one shard at a time, under a temporary name until it is whole."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from .._checks import refuse_type
from .._prepared import PreparedWeight
from .._quantized import QuantizedTensor
from ._checkpoint import Checkpoint
from ._encode import Encoder
from ._experts import Weight
from ._files import INDEX_FILE, SINGLE_FILE, STORED_DTYPES, Source
from ._gpt_oss import encoder_for
from ._layer import bias_name, input_scale_name

SHARD_BYTES = 5 * 10**9
_WEIGHTS = (QuantizedTensor, PreparedWeight)


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    """A name to write a file or folder under. It becomes `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
        staged = Path(scratch, path.name)
        yield staged
        for file in staged.iterdir() if staged.is_dir() else [staged]:
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        staged.replace(path)


def _write_shard(tensors: dict[str, Tensor], file: Path, **metadata: str) -> None:
    file.touch()  # To learn the mode of a new file, since safetensors makes its own private.
    mode = file.stat().st_mode
    try:
        save_file(tensors, file, {"format": "pt", **metadata})
    except SafetensorError as error:
        raise OSError(f"save: {error}") from None
    file.chmod(mode)


def _write_json(file: Path, content: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")


def _for_each_shard(
    groups: Iterable[Mapping[str, Tensor]], shard_bytes: float, use: Callable[[dict[str, Tensor]], None]
) -> None:
    """The tensors of a group stay in one shard, and a shard is dropped as soon as it has been used."""
    shard: dict[str, Tensor] = {}
    names: set[str] = set()
    storages: set[int] = set()
    filled = 0
    for group in groups:
        size = sum(tensor.nbytes for tensor in group.values())
        if shard and filled + size > shard_bytes:
            use(shard)
            shard, storages, filled = {}, set(), 0
        filled += size
        for name, tensor in group.items():
            if name in names:
                raise ValueError(f"save: {name} must not be given, as part of a quantized weight has that name")
            is_tied = tensor.untyped_storage().data_ptr() in storages  # safetensors refuses shared memory.
            shard[name] = tensor.detach().resolve_conj().resolve_neg().to("cpu", copy=is_tied).contiguous()
            names.add(name)
            storages.add(shard[name].untyped_storage().data_ptr())
    use(shard)


def _write_shards(groups: Iterable[Mapping[str, Tensor]], folder: Path, shard_bytes: int) -> None:
    sizes: list[dict[str, int]] = []

    def write_next(shard: dict[str, Tensor]) -> None:
        _write_shard(shard, folder / str(len(sizes)))
        sizes.append({name: tensor.nbytes for name, tensor in shard.items()})

    _for_each_shard(groups, shard_bytes, write_next)
    if len(sizes) == 1:
        (folder / "0").rename(folder / SINGLE_FILE)
        return
    weight_map = {}
    for number, shard in enumerate(sizes):
        file = (folder / str(number)).rename(folder / f"model-{number + 1:05}-of-{len(sizes):05}.safetensors")
        weight_map.update(dict.fromkeys(shard, file.name))
    total = sum(sum(shard.values()) for shard in sizes)
    _write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_quantization(value) if key == "text_config" and isinstance(value, Mapping) else value
        for key, value in config.items()
        if key not in ("quantization_config", "compression_config")
    }


def write(
    groups: Iterable[Mapping[str, Tensor]],
    encoder: Encoder,
    destination: Source,
    config: Mapping[str, Any],
    shard_bytes: int,
    companions: Iterable[Path] = (),
) -> None:
    """`groups` come from `encoder`, as they are needed."""
    path = Path(destination).expanduser().resolve()
    is_file = path.suffix == ".safetensors"
    if path.exists() and (path.is_dir() if is_file else not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"save: path must be a .safetensors file, or a folder that is new or empty, got {path}")
    if path == Path.cwd() or os.path.ismount(path):
        raise ValueError(f"save: path must be a folder that can be replaced, so name a new one inside {path}")

    def write_whole(shard: dict[str, Tensor]) -> None:
        declared = encoder.config()
        _write_shard(shard, staged, **({"quantization_config": json.dumps(declared)} if declared else {}))

    with _staged(path) as staged:
        if is_file:
            _for_each_shard(groups, torch.inf, write_whole)
        else:
            staged.mkdir()
            for file in companions:
                shutil.copyfile(file, staged / file.name)
            _write_shards(groups, staged, shard_bytes)
            declared = encoder.config()
            config = _without_quantization(config)
            _write_json(staged / "config.json", {**config, "quantization_config": declared} if declared else config)
        try:
            Checkpoint(staged)
        except ValueError as error:
            raise ValueError(f"save: the result could not be read back: {error}") from None


def save(
    tensors: Mapping[str, Tensor | QuantizedTensor | PreparedWeight],
    path: Source,
    *,
    config: Mapping[str, Any] | None = None,
    activations: str | Mapping[str, str | None] | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes a checkpoint in the layout of compressed-tensors. Nothing appears under `path` until all of it does.

    Args:
        tensors: a quantized one is named `<module>.weight`. Beside it, `<module>.input_scale` is the calibrated scale
            of NVFP4 activations, and declares them. Stacked experts are named as `load` names them.
        path: a new or empty folder, or a .safetensors file, which is replaced and has the description in its header.
        config: the rest of a folder's config.json.
        activations: the format to declare for x, for every quantized weight or by its name.
        shard_bytes: where a folder's next file starts.
    """
    if not isinstance(tensors, Mapping):
        refuse_type("save", "tensors", "a mapping from names to tensors", tensors)
    if config is not None and not isinstance(config, Mapping):
        refuse_type("save", "config", "a mapping", config)
    try:
        settings: dict[str, Any] = json.loads(json.dumps(dict(config or {})))
    except TypeError as error:
        raise TypeError(f"save: config must hold only JSON values: {error}") from None
    if config and os.fspath(path).endswith(".safetensors"):
        raise ValueError(f"save: config needs path to be a folder, got {path}")
    if not isinstance(shard_bytes, int) or shard_bytes <= 0:
        raise ValueError(f"save: shard_bytes must be a positive whole number, got {shard_bytes!r}")
    for name in tensors:
        if not isinstance(name, str):
            refuse_type("save", "each name", "a string", name)
    if isinstance(activations, Mapping) and (unknown := [name for name in activations if name not in tensors]):
        raise ValueError(f"save: activations must name weights among the tensors, got {unknown[0]}")

    def activations_of(name: str) -> str | None:
        format = activations.get(name) if isinstance(activations, Mapping) else activations
        return format or ("nvfp4" if input_scale_name(name) in tensors else None)

    kinds = (
        (name, w.format, len(w.shape), activations_of(name)) for name, w in tensors.items() if isinstance(w, _WEIGHTS)
    )
    encoder = encoder_for(settings.get("model_type"), kinds)

    def dense(name: str, value: object) -> Tensor:
        if not isinstance(value, Tensor):
            refuse_type("save", name, "a tensor, a QuantizedTensor or a PreparedWeight", value)
        if value.dtype not in STORED_DTYPES.values():
            refuse_type("save", name, "of a dtype that safetensors can store", value.dtype)
        if value._python_dispatch:  # type: ignore[attr-defined]  # A DTensor, or a quantized layer's `weight`.
            refuse_type("save", name, "a tensor with memory of its own, or a layer's `prepared` weight", value)
        if value.is_meta or value.layout != torch.strided:
            raise ValueError(f"save: {name} must be dense and hold values, got {value.layout} on {value.device}")
        return value

    def groups() -> Iterator[dict[str, Tensor]]:
        used: set[str] = set()
        for name in sorted(tensors, key=lambda name: name.endswith(("input_scale", "bias"))):  # After their weights.
            if name in used:
                continue
            if not isinstance(value := tensors[name], _WEIGHTS):
                yield encoder.plain(name, dense(name, value))
                continue
            used.update(others := (input_scale_name(name), bias_name(name)))
            scale, bias = (dense(other, tensors[other]) if other in tensors else None for other in others)
            q = value.unpack() if isinstance(value, PreparedWeight) else value
            yield from encoder.quantized(Weight(name, q, activations_of(name), scale, bias))

    write(groups(), encoder, path, settings, shard_bytes)
