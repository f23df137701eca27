"""The regular expressions of a config, which must not be able to stall the reader."""

import math
import re
from collections.abc import Callable

from ._limits import LONGEST_NAME

_SECONDS = 1
_LEAST_REPEATS = re.compile(r"\{0*([1-9]\d*)")


def matcher(pattern: str) -> Callable[[str], bool]:
    """Whether a name starts with a match. The standard library's `re` has no limit on its time."""
    import regex  # type: ignore[import-untyped]

    subject = f"load: the target re:{pattern:.80}"
    # Compiling writes each repeat out, and no name is long enough to match more.
    if math.prod(map(float, _LEAST_REPEATS.findall(pattern))) > LONGEST_NAME:
        raise ValueError(f"{subject} must have counts in braces that multiply to at most {LONGEST_NAME}")
    try:
        compiled = regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"{subject} must be a regular expression: {error}") from None

    def matches(name: str) -> bool:
        try:
            return compiled.match(name, timeout=_SECONDS) is not None
        except TimeoutError:
            raise ValueError(f"{subject} must be matched within {_SECONDS} s, and took longer on {name}") from None

    return matches
