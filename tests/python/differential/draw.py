"""The choices of one case, all of which follow from its seed."""

import math
import random
from functools import cache

import numpy as np
import torch

MOST_ELEMENTS = 14_000_000  # Of one tensor.


@cache
def _pool(device):
    """Random tensors are runs of this, which is quick and gives every device the same values."""
    return torch.from_numpy(np.random.default_rng(0).standard_normal(1 << 24, dtype=np.float32)).to(device)


class Draw:
    def __init__(self, seed, device):
        self._random, self.device, self.facts = random.Random(seed), device, {}
        # The quickest kernels need every operand to be aligned, which independent choices would seldom give.
        self.untidiness = self.pick(0, 0, 0.2, 0.8)

    def note(self, **facts):
        """For the description of the case."""
        self.facts |= {name: fact for name, fact in facts.items() if fact is not None and fact is not False}

    def chance(self, probability):
        return self._random.random() < probability

    def between(self, least, most):
        return self._random.randint(least, most)

    def pick(self, *options):
        return self._random.choice(options)

    def weighted(self, weights):
        return self._random.choices(list(weights), list(weights.values()))[0]

    def shuffled(self, items):
        return self._random.sample(items, len(items))

    def size(self, usual, most, step=1):
        """A multiple of `step`: none, one, whole tiles, one step from that, or any."""
        limit = most if self.chance(0.2) else usual
        tile = self.pick(*(tile for tile in (8, 16, 32, 64, 128, 256) if tile <= max(limit, 8)))
        whole = tile * self.between(1, max(limit // tile, 1))
        sizes = (0, 1, whole, whole + self.pick(-step, step), self.between(1, max(limit, 1)))
        size = sizes[self.weighted({0: 1, 1: 3, 2: 28, 3: 12, 4: 16})]
        return -(-max(size, 0) // step) * step

    def rows(self):
        return self.size(self.pick(16, 16, 70, 300), 600)

    def counts(self, experts, most):
        """Rows for each expert, up to `most`. Some have none."""
        empty = self.pick(0, 0.3, 0.7)
        return [0 if self.chance(empty) else min(self.size(most, most), most) for _ in range(experts)]

    def _run(self, shape):
        pool, count = _pool(self.device), math.prod(shape)
        first = self.between(0, len(pool) - count)
        return pool[first : first + count].view(shape)

    def normal(self, shape, size=1.0):
        return self._run(shape) * size

    def integers(self, shape, least, most):
        return (self._run(shape).view(torch.int32) >> 2 & 0xFFFF) % (most - least + 1) + least

    def powers(self, shape, least, most):
        return ((self.integers(shape, least, most) + 127) << 23).view(torch.float32)

    def element(self, tensor):
        """A view of one element, or of none if there are none."""
        places = [self.pick(0, size - 1, self.between(0, max(size - 1, 0))) for size in tensor.shape]
        return tensor[tuple(slice(place, place + 1) for place in places)]
