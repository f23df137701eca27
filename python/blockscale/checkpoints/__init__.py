"""Reads and writes safetensors checkpoints. docs/checkpoints.md describes the conventions."""

from ._checkpoint import Checkpoint, load
from ._conventions import CONVENTIONS, Convention
from ._experts import stack_experts
from ._find import find_layers
from ._layer import Layer, gate_first
from ._save import save

__all__ = [
    "CONVENTIONS",
    "Checkpoint",
    "Convention",
    "Layer",
    "find_layers",
    "gate_first",
    "load",
    "save",
    "stack_experts",
]
