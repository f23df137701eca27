"""Comparisons of every element, whose verdicts are read together at the end of a case."""

import math
from typing import NamedTuple

import ml_dtypes
import torch
from grouped_oracle import bits
from oracle import check_all, element_type, like, ones, values

import blockscale as bs


class Interval(NamedTuple):
    """Where an fp32 result may lie, in float64.

    If the middle is not finite, nor may the result be. Else an infinite radius allows anything.
    """

    middle: torch.Tensor
    radius: torch.Tensor

    def ends(self, dtype=torch.float32):
        """Rounding keeps the order of numbers, so these bound the rounded result. NaN if it must not be finite."""
        middle = self.middle.where(self.middle.isfinite(), torch.nan)
        return (middle - self.radius).float().to(dtype), (middle + self.radius).float().to(dtype)


def _units(q):
    """What a code of one stands for, at each element."""
    return values(like(q, data=ones(q.shape, q.format, q.device).data))


def _nearest_code(value, format):
    kind = ml_dtypes.finfo(element_type(format))
    value = value.clamp(-float(kind.max), float(kind.max))
    binade = (value.view(torch.int64) & 0x7FF << 52).view(torch.float64).clamp(min=2.0**kind.minexp)
    step = binade * 2.0**-kind.nmant
    return (value / step).round() * step


class Checks:
    def __init__(self):
        self._pending = []

    def add(self, good, got, wanted, note):
        self._pending.append((good, got, wanted, note))

    def settle(self):
        """Raises at the first that failed."""
        for device in {good.device for good, *_ in self._pending}:
            if not torch.stack([good.all() for good, *_ in self._pending if good.device == device]).all():
                for check in self._pending:
                    check_all(*check)

    def same_bits(self, got, wanted, note):
        assert got.shape == wanted.shape, f"{note}: shape {list(got.shape)}, expected {list(wanted.shape)}"
        self.add(bits(got) == bits(wanted), bits(got), bits(wanted), note)

    def _live(self, good, got, wanted, note, live, stored):
        """Rows that are not `live` are left out, and must still hold poison in each of `stored`."""
        self.add(good if live is None else good | ~live, got, wanted, note)
        for tensor in stored if live is not None else ():
            self.add((bits(tensor) == -1) | live, bits(tensor), -1, "rows of no expert were written")

    def floats(self, y, interval, dtype, live=None):
        wanted = (interval.middle.shape, dtype)
        assert (y.shape, y.dtype) == wanted, f"wrong shape or dtype: {y.shape} {y.dtype}, expected {wanted}"
        low, high = interval.ends(dtype)
        is_within = (low <= y) & (y <= high) | (interval.radius == math.inf)
        good = torch.where(interval.middle.isfinite(), is_within, ~y.isfinite())
        self._live(good, y, interval.middle, "result out of bounds", live, [y])

    def codes(self, q, low, high, live=None):
        """Each code is the nearest, under its block's scale, to a value from `low` to `high`."""
        got, units, low, high = values(q), _units(q), low.double(), high.double()
        # The quantizer divides by the scales in up to four fp32 steps, of which the first may underflow.
        slack = torch.maximum(low.abs(), high.abs()) * 2**-22 + 2**-148
        least, most = (_nearest_code(end / units, q.format) * units for end in (low - slack, high + slack))
        # A scale's product with a code is rounded in float64, in either order.
        margin = got.abs() * 2**-50
        good = (least <= got + margin) & (got - margin <= most) | (units == 0) | units.isnan() | ~slack.isfinite()
        self._live(good, got, high, "code is not the nearest", live, [q.data])

    def quantized(self, q, interval, live=None):
        """`q` is what `quantize` gives for some values in the interval. A scale grows with its block's peak."""
        assert q.shape == interval.middle.shape, f"wrong shape: {q.shape}, expected {interval.middle.shape}"
        low, high = interval.ends()
        magnitudes = low.clamp(min=0) - high.clamp(max=0), torch.maximum(low.abs(), high.abs())
        smallest, largest = (bs.quantize(x, q.format, tensor_scale=q.tensor_scale) for x in magnitudes)
        least, got, most = _units(smallest), _units(q), _units(largest)
        good = torch.where(least.isnan(), got.isnan(), (least <= got) & (got <= most) | most.isnan())
        self._live(good, got, most, "block scale out of bounds", live, [q.scales])
        self.codes(q, low, high, live)
        # Where a value and its scale are known to the bit, so is the way that a tie goes.
        sizes, wanted = values(q).abs(), values(largest)
        self._live((sizes == wanted) | (low != high) | (least != most), sizes, wanted, "code differs", live, [])
