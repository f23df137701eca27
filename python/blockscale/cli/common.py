"""What the groups of commands share."""

import argparse
import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias, TypeVar

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

Item = TypeVar("Item")
Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

TABLE_WIDTH = 160
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
CPU_ROWS = [1, 16, 64]


def print_tables(*tables: Table) -> None:
    Console(width=max(Console().width, TABLE_WIDTH)).print(*tables)


def with_progress(work: Sequence[Item], description: str, log: Console | None = None) -> Iterable[Item]:
    """The bar is drawn only between items, so no thread disturbs their timing."""
    return track(work, description, console=log or Console(stderr=True), auto_refresh=False)


def count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]*", text):
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got '{text}'")
    return int(text)


def matrix_shape(text: str) -> tuple[int, int]:
    n, separator, k = text.lower().partition("x")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected NxK, such as 4096x4096, got '{text}'")
    return count(n), count(k)
