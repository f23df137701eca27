"""Takes the keywords of a call apart into what an operator can carry: tensors, numbers and a text that places them.

torch.compile traces `flatten`, so it is plain Python. The text is a literal, and is parsed once.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from functools import cache
from numbers import Integral, Real
from operator import itemgetter
from typing import Any, ClassVar

import torch
from torch import Tensor

from ._checks import refuse_type

Picker = Callable[[list[Any]], Sequence[Any]]


class Composite:
    """An operand that is made of several values."""

    __slots__ = ()
    _kinds: ClassVar[dict[str, type[Composite]]] = {}
    _kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        Composite._kinds.setdefault(cls._kind, cls)

    def _pieces(self) -> tuple[Any, ...]:
        raise NotImplementedError

    @staticmethod
    def _assemble(*pieces: Any) -> Any:
        """The inverse of `_pieces`. It checks nothing, and does not call the library."""
        raise NotImplementedError


def _describe(call: str, name: str, value: object, tensors: list[Tensor], numbers: list[Any]) -> object:
    if isinstance(value, Tensor):
        tensors.append(value)
        return ("tensor", len(tensors) - 1)
    if value is None or isinstance(value, (str, bool)):
        return value
    if isinstance(value, torch.dtype):
        return ("dtype", str(value))
    if isinstance(value, Composite):
        return (value._kind, *[_describe(call, name, piece, tensors, numbers) for piece in value._pieces()])
    if isinstance(value, (tuple, list)):
        return ("tuple", *[_describe(call, name, item, tensors, numbers) for item in value])
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        numbers.append(value)
    elif isinstance(value, Real):
        numbers.append(int(value) if isinstance(value, Integral) else float(value))
    else:
        refuse_type(call, name, "made of tensors, numbers and strings", value)
    return ("number", len(numbers) - 1)


def flatten(call: str, keywords: dict[str, Any]) -> tuple[list[Tensor], list[float], str]:
    tensors: list[Tensor] = []
    numbers: list[float] = []
    entries = []
    for name, value in keywords.items():
        if value is not None and not (isinstance(value, tuple) and len(value) == 0):
            before = len(tensors)
            description = _describe(call, name, value, tensors, numbers)
            entries.append((name, description, len(tensors) - before))
    return tensors, numbers, repr(tuple(entries))


def _as_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _picker(places: list[int]) -> Picker:
    """Unlike `itemgetter` alone, it gives a sequence for fewer than two places too."""
    if len(places) > 1:
        return itemgetter(*places)
    return lambda values: [values[place] for place in places]


class _Recipe:
    """How to put a call together in one list: the tensors, the numbers, then constants and what is assembled.

    A compiled graph follows it on every call, so all but the assembling is decided here, once for each text.
    """

    def __init__(self, text: str, tensor_count: int, number_count: int) -> None:
        self.starts = {"tensor": 0, "number": tensor_count}
        self.input_count = tensor_count + number_count
        self.rest: list[Any] = []
        self.steps: list[tuple[int, Callable[..., Any], Picker]] = []
        self.places = [(name, self._place(description)) for name, description, _ in ast.literal_eval(text)]

    def _place(self, description: Any) -> int:
        if not isinstance(description, tuple):
            self.rest.append(description)
            return self.input_count + len(self.rest) - 1
        kind, *items = description
        if kind in self.starts:
            return self.starts[kind] + int(items[0])
        if kind == "dtype":
            return self._place(getattr(torch, items[0].removeprefix("torch.")))
        pick, place = _picker([self._place(item) for item in items]), self._place(None)
        self.steps.append((place, _as_tuple if kind == "tuple" else Composite._kinds[kind]._assemble, pick))
        return place


_recipe = cache(_Recipe)


def unflatten(tensors: Sequence[Tensor], numbers: Sequence[float], text: str) -> dict[str, Any]:
    recipe = _recipe(text, len(tensors), len(numbers))
    values = [*tensors, *numbers, *recipe.rest]
    for place, assemble, pick in recipe.steps:
        values[place] = assemble(*pick(values))
    return {name: values[place] for name, place in recipe.places}


@cache
def owners(text: str) -> tuple[str, ...]:
    """The keyword that each tensor came from."""
    return tuple(name for name, _, count in ast.literal_eval(text) for _ in range(count))
