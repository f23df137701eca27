"""Finds a checkpoint's safetensors files, and reads one tensor at a time from them."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ._limits import LONGEST_JSON, check_tensor, require_at_most

Source = str | os.PathLike[str]

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
COMPANIONS = (
    *("*.codes", "*.jinja", "*.json", "*.model", "*.py", "*.spm", "*.tiktoken", "*.txt"),
    *("tokenizer.model.v*", "LICENSE*", "NOTICE*"),
)
"""The files that go with the weights: configurations, tokenizers and licences."""

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<inside>\w.*?))?/?")
_SHARD_NAME = re.compile(r"(?P<stem>.+)-\d+-of-(?P<count>\d+)\.safetensors")
_FILE_NAME = re.compile(r"(?!\.\.?$)[^/\0\ud800-\udfff]+")
_LONGEST_FILE_NAME = 255
STORED_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def parse_object(text: str | bytes, name: object) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"load: {name} must be JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"load: {name} must be a JSON object, got {type(parsed).__name__}")
    return parsed


def _require_regular(file: Path) -> None:
    """A pipe would wait for ever, and a device has no size."""
    if not file.is_file():
        raise ValueError(f"load: {file} must be a regular file, or a link to one")


def _read_object(file: Path) -> dict[str, Any]:
    _require_regular(file)
    require_at_most(LONGEST_JSON, "bytes", file, file.stat().st_size)
    return parse_object(file.read_bytes(), file)


def _download(repository: str, inside: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    if inside.endswith(".safetensors"):
        folder, patterns = inside[: inside.rfind("/") + 1], [inside]
    else:
        folder = inside and f"{inside}/"
        patterns = [f"{folder}*.safetensors"]
    patterns += [folder + pattern for pattern in COMPANIONS]
    try:
        root = snapshot_download(repository, revision=revision, allow_patterns=patterns, ignore_patterns=f"{folder}*/*")
    except OSError as error:
        raise OSError(f"load: {repository} is no local path, and could not be fetched from the Hub: {error}") from error
    return Path(root, inside)


def _locate(source: object, revision: str | None) -> Path:
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"load: source must be a path or the name of a Hub repository, got {type(source).__name__}")
    path = Path(os.path.expanduser(source))
    if not path.exists() and isinstance(source, str) and (name := _HUB_NAME.fullmatch(source)):
        path = _download(name["repository"], name["inside"] or "", revision)
    elif revision is not None:
        raise ValueError(f"load: revision needs the name of a Hub repository, got the path {path}")
    if not path.exists():
        raise FileNotFoundError(f"load: source must be a file, a folder or a Hub repository's owner/name, got {source}")
    return path


def _indexed(index: Path) -> dict[str, Path]:
    """The file of each tensor."""
    files = _read_object(index).get("weight_map")
    if not isinstance(files, dict):
        raise ValueError(f"load: {index} must have a weight_map from tensors to files, got {type(files).__name__}")
    for name, file in files.items():
        if not (isinstance(file, str) and _FILE_NAME.fullmatch(file) and len(file.encode()) <= _LONGEST_FILE_NAME):
            raise ValueError(f"load: {index} must name a file in its own folder for {name!r}, got {file!r:.80}")
    return {name: index.with_name(file) for name, file in files.items()}


def _contents(folder: Path) -> tuple[list[Path], dict[str, Path]]:
    """The files of the checkpoint in `folder`, and its index if it has one."""
    single = folder / SINGLE_FILE
    indexes = list(folder.glob(INDEX_FILE)) or list(folder.glob("[!.]*.safetensors.index.json"))
    index = _indexed(indexes[0]) if len(indexes) == 1 else {}
    if single.exists() and single not in index.values():  # As in transformers: the index is then a leftover.
        return [single], {}
    if index:
        return sorted(set(index.values())), index
    files = sorted(folder.glob("[!.]*.safetensors"))
    if not files:
        raise FileNotFoundError(f"load: {folder} must hold .safetensors files; pickles such as .bin are never read")
    series = {
        shard and (shard["stem"], int(shard["count"])) for shard in (_SHARD_NAME.fullmatch(f.name) for f in files)
    }
    if len(series) > 1 or (None in series and len(files) > 1):
        raise ValueError(f"load: {folder} has no index, so name one of its files: {', '.join(f.name for f in files)}")
    if (found := series.pop()) and len(files) < found[1]:
        raise FileNotFoundError(f"load: {folder} must hold all {found[1]} shards, got {len(files)}")
    return files, {}


def _why_unreadable(file: Path) -> str | None:
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = stream.read(9)
        if start.startswith(b"version h"):
            return "is a Git LFS pointer; run `git lfs pull`"
        length = int.from_bytes(start[:8], "little")
        if start[8:] != b"{":
            return "is not a safetensors file; pickles such as .bin are never read"
        if length > LONGEST_JSON:
            return f"must have a header of at most {LONGEST_JSON} bytes, got {length}"
        if size < 8 + length:
            return f"is truncated inside its header, at {size} bytes"
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            header = json.loads(b"{" + stream.read(length - 1))
            ends = {
                name: 8 + length + entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"
            }
            end, name = min((end, name) for name, end in ends.items() if end > size)
            return f"is truncated: it has {size} bytes, and {name} ends at byte {end}"
    return None


def _open(file: Path, backend: str = "pread") -> Any:
    """Tensors that are read, not mapped, take no memory once dropped and do not change with the file."""
    _require_regular(file)
    try:
        return safe_open(file, "pt", backend=backend)
    except SafetensorError as error:
        raise ValueError(f"load: {file} {_why_unreadable(file) or f'is damaged: {error}'}") from None


def _header(name: str, stored: Any) -> Tensor:
    dtype, shape = stored.get_dtype(), stored.get_shape()
    if dtype not in STORED_DTYPES:
        raise ValueError(f"load: {name} must have one of the dtypes {', '.join(STORED_DTYPES)}, got {dtype}")
    check_tensor(name, shape)
    if dtype == "F4":
        if not shape or shape[-1] % 2:
            raise ValueError(f"load: {name} must have an even number of F4 values in each row, got shape {shape}")
        shape[-1] //= 2
    return torch.empty(shape, dtype=STORED_DTYPES[dtype], device="meta")


class Files(Mapping[str, Tensor]):
    """The tensors as they are stored. Each is read when it is asked for. A list of paths is a folder's shards."""

    def __init__(self, source: Source | list[Path], revision: str | None = None) -> None:
        self.folder: Path | None = None
        """Where the configuration is. A file has one only if it is part of its folder's checkpoint."""
        index: dict[str, Path] = {}
        if isinstance(source, list) and source and all(isinstance(shard, Path) for shard in source):
            self.folder, self.paths = source[0].parent, source
        elif (path := _locate(source, revision)).is_dir():
            self.folder, (self.paths, index) = path, _contents(path)
        elif path.name.endswith(".index.json"):
            self.folder, index = path.parent, _indexed(path)
            self.paths = sorted(set(index.values()))
        else:
            self.paths = [path]
            with suppress(ValueError, OSError):
                self.folder = path.parent if path in _contents(path.parent)[0] else None

        self.metadata: dict[str, str] = {}
        self.headers: dict[str, Tensor] = {}
        """Each tensor's dtype and shape, on the meta device, in the order of the files."""
        self._places: dict[str, tuple[Path, Any]] = {}
        for file in filter(Path.exists, self.paths) if index else self.paths:
            handle = _open(file)
            self.metadata.update(handle.metadata() or {})
            for name in handle.offset_keys():
                if index.get(name, file) != file:
                    continue
                if name in self.headers:
                    raise ValueError(f"load: {name} must be in one shard, got a second copy in {file}")
                self.headers[name], self._places[name] = _header(name, handle.get_slice(name)), (file, handle)
        for name, file in index.items():
            if name not in self.headers:
                problem = "lacks it" if file.exists() else "is missing"
                raise ValueError(f"load: the index puts {name} in {file}, which {problem}")

    def read_json(self, name: str) -> dict[str, Any]:
        """The file of this name beside the weights, or nothing if there is none."""
        if self.folder is None or not (file := self.folder / name).exists():
            return {}
        return _read_object(file)

    def __getitem__(self, name: str) -> Tensor:
        file, handle = self._places[name]
        try:
            if self.headers[name].dtype == torch.float4_e2m1fn_x2:  # safetensors can only map this dtype.
                mapped: Tensor = _open(file, "mmap").get_tensor(name)
                return mapped.view(torch.uint8).clone().view(mapped.dtype)
            tensor: Tensor = handle.get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"load: {name} could not be read: {error}") from None
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.headers

    def __iter__(self) -> Iterator[str]:
        return iter(self.headers)

    def __len__(self) -> int:
        return len(self.headers)
