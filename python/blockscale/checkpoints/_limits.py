"""How large the parts of a checkpoint may be. docs/checkpoints.md lists these."""

import math

LONGEST_JSON = 100_000_000
"""In bytes, for a config or an index. It is safetensors' own limit for a header."""
LONGEST_MARK = 65536
LONGEST_NAME = 1024
MOST_AXES = 16
LARGEST_EXTENT = 2**30
"""Of a quantized weight, as for any QuantizedTensor."""
LARGEST_EMPTY = 2**24
"""The size of its file bounds a tensor only if it has elements."""


def require_at_most(limit: int, units: str, subject: object, found: int) -> None:
    if found > limit:
        raise ValueError(f"load: {subject} must have at most {limit} {units}, got {found}")


def check_tensor(name: str, shape: list[int]) -> None:
    require_at_most(LONGEST_NAME, "characters", f"the name {name[:40]}...", len(name))
    require_at_most(MOST_AXES, "axes", name, len(shape))
    if 0 in shape and math.prod(filter(None, shape)) > LARGEST_EMPTY:
        raise ValueError(f"load: the other extents of the empty {name} must multiply to at most 2^24, got {shape}")
