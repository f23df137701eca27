"""The files that the benchmarks write."""

import argparse
import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import torch

from .._native import BUILD
from .info import describe


def new_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"expected a file in a folder that exists, got '{text}'")
    return path


def add_json_option(*parsers: argparse.ArgumentParser) -> None:
    for parser in parsers:
        parser.add_argument("--json", type=new_file, metavar="FILE", help="write every result here")


def write_json(path: Path, device: torch.device, packages: Sequence[str], **fields: object) -> None:
    versions = {"blockscale": BUILD.version, **{name: version(name) for name in ("torch", *packages)}}
    path.write_text(json.dumps({"device": describe(device), "versions": versions, **fields}, indent=1) + "\n")
