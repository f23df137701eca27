"""From a seed to its operation, and what the cases of every operation share."""

from functools import partial

from grouped_oracle import ColumnGroups, Groups
from oracle import BLOCKS, like, swizzle

import blockscale as bs

from . import conversions, experts
from .buffers import Buffers
from .checks import Checks
from .draw import Draw
from .linear import linear

# How to run each, and how often.
OPERATIONS = {
    "linear": (partial(linear, arrangement="dense"), 36),
    "linear_batched": (partial(linear, arrangement="batched"), 8),
    "grouped_linear_offsets": (partial(linear, arrangement="offsets"), 14),
    "grouped_linear_counts": (partial(linear, arrangement="counts"), 9),
    "grouped_wgrad": (experts.grouped_wgrad, 5),
    "moe": (experts.moe, 9),
    "quantize": (conversions.quantize, 11),
    "dequantize": (conversions.dequantize, 3),
    "with_scale_layout": (conversions.with_scale_layout, 2),
    "prepare": (conversions.prepare, 3),
}


class Case:
    def __init__(self, seed, device):
        self.seed, self.algorithm = seed, None
        self.draw, self.checks = Draw(seed, device), Checks()
        self.buffers = Buffers(self.draw, self.checks, device)
        self.operation = self.draw.weighted({name: weight for name, (_, weight) in OPERATIONS.items()})

    def run(self):
        """Raises if the case fails. `str(self)` then describes as much of it as was drawn."""
        OPERATIONS[self.operation][0](self)
        self.buffers.check()
        self.checks.settle()

    def __str__(self):
        facts = (f"{name}={fact}".replace(" ", "").replace("torch.", "") for name, fact in self.draw.facts.items())
        return " ".join([f"seed {self.seed}: {self.operation}", *filter(None, [self.algorithm]), *facts])

    def experts(self, most):
        return min(self.draw.pick(1, 2, 3, 4, 5, 8, self.draw.between(1, 40)), max(most, 1))

    def row_groups(self, experts, rows, masked):
        """Of about `rows` in all, or if `masked` for each expert. Some may be in no group."""
        counts = self.draw.counts(experts, rows if masked else min(rows, -(-3 * rows // experts)))
        rows = rows if masked else sum(counts) + self.draw.pick(0, 0, 1, 3, 130)
        self.draw.note(**{"counts" if masked else "rows_by_offsets": counts})
        return Groups(counts, self.draw.device, masked, rows)

    def column_groups(self, experts, format):
        """The last may end inside a block, or else some columns may be in no group."""
        draw, block = self.draw, BLOCKS[format][1]
        most = max(draw.pick(512, 512, 1500, 9000) // (block * experts), 2)
        lengths, spare = [block * count for count in draw.counts(experts, most)], draw.pick(0, 0, block, 5 * block)
        if format == "fp8_1x128" and not spare and draw.chance(0.5):
            lengths[-1] += draw.between(1, 127)
        draw.note(columns_by_offsets=lengths)
        return ColumnGroups(lengths, draw.device, spare)

    def stored(self, name, q):
        """A linear q with no groups, in either layout."""
        if self.draw.chance(0.3):
            self.draw.note(**{f"{name}.layout": "swizzled"})
            q = like(q, scales=swizzle(q.scales, -1), scale_layout="swizzled")
        return self.buffers.operand(name, q)

    def prepared(self, name, w, hint):
        self.draw.note(**{f"{name}.prepared_for": str(hint)})
        with self.buffers.allocations():
            w = bs.prepare(w, activations=hint)
        self.buffers.watch(f"prepared {name}", w._storage)
        return w

    def weight(self, name, q, activations):
        """As it is stored, or prepared for the x that it will meet, or for another."""
        w, way = self.stored(name, q), self.draw.weighted({"standard": 4, "suited": 4, "any": 2})
        if way == "standard":
            return w
        return self.prepared(name, w, activations if way == "suited" else self.draw.pick(None, None, *BLOCKS))

    def output(self, shape, dtype, default):
        """The keywords that ask for a result of `dtype`."""
        self.draw.note(out_dtype=dtype)
        if self.draw.chance(0.7):
            return {"out": self.buffers.output("out", shape, dtype)}
        return {"out_dtype": None if dtype == default else dtype}

    def call(self, function, *arguments, **keywords):
        with self.buffers.allocations():
            result = function(*arguments, **keywords)
        assert keywords.get("out") is None or result is keywords["out"], "the result is not `out`"
        return result
