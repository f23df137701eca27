"""Gates and epilogues, and how each moves the interval that a result lies in."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from moe_oracle import GATES, LIMITS, STEEPEST, gate_factors, gate_moved

from .checks import Interval

APPROXIMATION = 4e-6  # Of an activation, as an absolute plus a relative error: docs/epilogues.md.
ROUNDING = 2**-24


class Step(NamedTuple):
    function: Callable
    slope: float | None = 1
    """The most that it can be. None stands for the size of its operand."""
    error: float = 0
    has_operand: bool = False
    keeps_non_finite: bool = False


STEPS = {
    "gelu": Step(F.gelu, STEEPEST, APPROXIMATION),
    "gelu_tanh": Step(lambda y: F.gelu(y, approximate="tanh"), STEEPEST, APPROXIMATION),
    "silu": Step(F.silu, STEEPEST, APPROXIMATION),
    "sigmoid": Step(torch.sigmoid, 1 / 4, APPROXIMATION),
    "tanh": Step(torch.tanh, 1, APPROXIMATION),
    "relu": Step(F.relu),
    "clamp": Step(lambda y: y.clamp(-1, 2.5)),
    "abs": Step(abs, keeps_non_finite=True),
    "scale": Step(lambda y: y * -0.75, 0.75, keeps_non_finite=True),
    "add": Step(torch.add, has_operand=True, keeps_non_finite=True),
    "from": Step(lambda y, a: 0.5 * a - y, has_operand=True, keeps_non_finite=True),
    "mul": Step(torch.mul, None, has_operand=True, keeps_non_finite=True),
    "maximum": Step(torch.maximum, has_operand=True),
    "where": Step(lambda y, a: torch.where(a > 0, y, a), has_operand=True),
}
USUAL = (["add"], ["gelu"], ["silu"], ["gelu", "add"], ["silu", "add"], ["gelu_tanh", "add"])


def draw_gate(draw, gates=GATES):
    gate = draw.pick(*gates)
    keywords = {"gate": gate, "gate_limit": LIMITS[gate] and draw.pick(None, 0.75, 2.5)}
    draw.note(**keywords)
    return keywords


def _rounded(interval):
    """An intermediate value may be rounded to fp32, or be fused into the next step."""
    middle, radius = interval
    return Interval(middle, radius + (middle.abs() + radius) * ROUNDING + 2**-149)


def _unknown_unless(is_known, interval):
    """The contract does not say whether a spoiled sum is NaN or an infinity, and a function may tell them apart."""
    return Interval(interval.middle.where(is_known, 0), interval.radius.where(is_known, math.inf))


def after_gate(sums, gate, gate_limit):
    if sums.middle.shape[-1] == 0:
        return sums
    g, radius = _rounded(sums)
    first, share, up = gate_factors(g, gate, gate_limit)
    middle, moved = first * share * up, gate_moved(g, radius, gate, gate_limit)
    error = APPROXIMATION * (up.abs() + middle.abs() + moved)
    return _unknown_unless(torch.logical_and(*g.isfinite().chunk(2, -1)), Interval(middle, moved + error))


class Epilogue:
    """A chain of steps. Each that has an operand takes the next of `aux`."""

    def __init__(self, draw):
        self.is_usual = draw.chance(0.5)
        names = draw.pick(*USUAL) if self.is_usual else [draw.pick(*STEPS) for _ in range(draw.between(1, 6))]
        draw.note(epilogue=">".join(names))
        self._steps = [STEPS[name] for name in names]
        self.aux_count = sum(step.has_operand for step in self._steps)

    def _with_operands(self, aux):
        rest = iter(aux)
        return [(step, (next(rest),) if step.has_operand else ()) for step in self._steps]

    def __call__(self, y, *aux):
        for step, operands in self._with_operands(aux):
            y = step.function(y, *operands)
        return y

    def after(self, interval, aux):
        for step, operands in self._with_operands(tensor.double() for tensor in aux):
            is_known = torch.where(interval.middle.isfinite(), interval.radius.isfinite(), step.keeps_non_finite)
            y, radius = _rounded(interval)
            middle, moved = step.function(y, *operands), radius * (step.slope or operands[0].abs())
            interval = _unknown_unless(is_known, Interval(middle, moved + step.error * (1 + middle.abs() + moved)))
        return interval
