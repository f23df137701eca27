"""Groups of rows or columns, their scale layouts and their float64 products, with none of the library's code."""

import re
from itertools import accumulate, pairwise

import pytest
import torch
from oracle import (
    BLOCKS,
    Expected,
    aligned_inside_poison,
    check_all,
    check_poison_around,
    integers_for_every_route,
    is_equal,
    is_fp8,
    layouts,
    like,
    ones,
    quantized_activations,
    random_weight,
    raw,
    small_integers,
    swizzle,
    upload,
    values,
)
from torch.overrides import TorchFunctionMode

import blockscale as bs

ROW_LAYOUTS = ("swizzled_packed", "swizzled_spaced")
GROUP_FORMATS = tuple(format for format in BLOCKS if format != "fp8_128x128")  # No block spans two rows.
FEW_ROWS = (0, 3, 0, 129, 17, 1, 0)
# Both sides of each MMA width and tile capacity, with empty experts first, last and side by side.
EVERY_WIDTH = (0, 1, 257, 15, 16, 17, 0, 0, 32, 33, 600, 48, 49, 64, 65, 96, 97, 7, 128, 129, 160, 161, 192, 193)
EVERY_WIDTH += (2, 224, 225, 255, 256, 513, 0)
# The formats of x and w, or the dtype of x, so that each main loop meets each way of preparing its operands.
MAIN_PAIRS = [
    (torch.bfloat16, "mxfp4"),
    (torch.float16, "nvfp4"),
    (torch.bfloat16, "fp8_128x128"),
    ("mxfp8", "mxfp4"),
    ("mxfp8", "mxfp8"),
    ("fp8_1x128", "fp8_128x128"),
]
FEW_PAIRS = [MAIN_PAIRS[0], MAIN_PAIRS[3], MAIN_PAIRS[5]]
# For four experts and 300 rows.
BAD_OFFSETS = {
    "late start": [5, 40, 41, 200, 300],
    "negative start": [-200, 40, 41, 200, 300],
    "negative": [0, 40, -(2**31), 200, 300],
    "decreasing": [0, 200, 40, 41, 300],
    "every group is everything": [0, 300, 0, 300, 300],
    "one too many": [0, 40, 41, 200, 301],
    "far too many": [0, 40, 2**31 - 1, 2**31 - 1, 2**31 - 1],
    "past 32 bits": [0, 40, 41, 200, 2**32 + 300],
}
# For four experts of 75 rows.
BAD_COUNTS = {
    "negative count": [5, -1, -(2**31), 75],
    "count of one too many": [5, 0, 75, 76],
    "count of far too many": [2**31 - 1] * 4,
    "count past 32 bits": [5, 0, 75, 2**32 + 5],
}


def pair_id(pair):
    return "-".join(str(kind).removeprefix("torch.") for kind in pair)


main_pairs = pytest.mark.parametrize("pair", MAIN_PAIRS, ids=pair_id)


def round_up(count, step):
    return -(-count // step) * step


def indices(numbers, device):
    return upload(torch.tensor(numbers, dtype=torch.int32 if max(numbers, default=0) < 2**31 else torch.int64), device)


def bad_routing(case, device):
    """The keyword that carries it, and the leading axes of x."""
    if case in BAD_OFFSETS:
        return {"offsets": indices(BAD_OFFSETS[case], device)}, (300,)
    return {"counts": indices(BAD_COUNTS[case], device)}, (4, 75)


def bad_wgrad_offsets(format, device):
    """For four groups and ten blocks."""
    block = BLOCKS[format][1]
    counts = [(1, 2, 3, 4, 10), (0, -4, 3, 4, 10), (0, 7, 2, 4, 10), (0, 10, 0, 10, 10), (0, 2, 3, 4, 11)]
    counts += [(0, 2, 2.5, 4, 10), (0, 2, 3, 2**23, 2**23), (0, 2, 3, 4, 2**32 + 10)]
    return [indices([int(count * block) for count in case], device) for case in counts]


def bits(tensor):
    """As signed integers, so that poison is -1 in every type."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def poison(shape, dtype, device):
    out = torch.empty(shape, dtype=dtype, device=device)
    bits(out).fill_(-1)
    return out


def check_bits(got, wanted, note):
    assert got.shape == wanted.shape, note
    check_all(bits(got) == bits(wanted), bits(got), bits(wanted), note)


def few_bits(*shape, device):
    """Factors that keep an exact product exact, in whichever order they are applied."""
    return torch.randint(1, 8, shape, device=device) / 4


def n_major(tensor):
    return bits(tensor).mT.contiguous().mT.view(tensor.dtype)


class PoisonedAllocations(TorchFunctionMode):
    """Within this, new tensors start as 0xFF bytes and lie between guards, which are checked at the end."""

    GUARD = 1 << 16

    def __init__(self, note="", check=check_all):
        super().__init__()
        self._note, self._check, self._buffers = note, check, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function not in (torch.empty, torch.empty_like, torch.Tensor.new_empty):
            return result
        self._buffers.append(
            torch.full((result.nbytes + 2 * self.GUARD,), 255, dtype=torch.uint8, device=result.device)
        )
        return self._buffers[-1][self.GUARD : -self.GUARD].view(result.dtype).view(result.shape)

    def __exit__(self, error, *rest):
        super().__exit__(error, *rest)
        if error is None:
            assert self._buffers, "no allocation was seen"
            guards = torch.stack([torch.stack([b[: self.GUARD], b[-self.GUARD :]]) for b in self._buffers])
            sizes = [len(buffer) - 2 * self.GUARD for buffer in self._buffers]
            self._check(guards == 255, guards, 255, f"{self._note}: [allocation, side, byte] of guards around {sizes}")


class Groups:
    """Which rows each expert has: one after the other, or if `masked` the first of each matrix. Some are left over."""

    def __init__(self, counts, device, masked=False, rows=None):
        self.counts, self.device, self.masked, self.experts = list(counts), device, masked, len(counts)
        self.starts = [0, *accumulate(counts)]
        if masked:
            self.shape = (self.experts, max(counts) + 3 if rows is None else rows)
            self.slices = [(expert, slice(count)) for expert, count in enumerate(counts)]
        else:
            self.shape = (sum(counts) + 3 if rows is None else rows,)
            self.slices = [slice(*ends) for ends in pairwise(self.starts)]
        self.index = indices(self.counts if masked else self.starts, device)
        self.keywords = {"counts" if masked else "offsets": self.index}
        owner = torch.full(self.shape, -1)
        for expert, _, rows in self.busy():
            owner[rows] = expert
        self.owner = upload(owner, device)
        self.live = (self.owner >= 0)[..., None]

    def busy(self):
        return [(expert, count, self.slices[expert]) for expert, count in enumerate(self.counts) if count]

    def by_row(self, per_expert):
        return per_expert.reshape(self.experts, -1)[self.owner]

    def product(self, a, b):
        """NaN in the rows that are left over."""
        result = a.new_full((*self.shape, b.shape[1]), torch.nan)
        for expert, _, rows in self.busy():
            result[rows] = a[rows] @ b[expert].T
        return result

    def filled(self, x, value=-1):
        """With these bits in the rows that are left over."""
        if isinstance(x, torch.Tensor):
            return bits(x).masked_fill(~self.live, value).view(x.dtype)
        scales = x.scales if x.format == "fp8_128x128" else self.filled(x.scales, value)
        return like(x, data=self.filled(x.data, value), scales=scales)

    def swizzle(self, scales, layout, padding=0):
        """Linear scales in a layout that pads each group's rows. Tiles that no group uses hold poison."""
        rows, cols = scales.shape
        tiles = -(-rows // 128) + self.experts - 1
        if layout == "swizzled_packed":
            tiles, firsts = min(tiles, rows), [0, *accumulate(round_up(count, 128) for count in self.counts)]
        else:
            firsts = [128 * (start // 128 + expert) for expert, start in enumerate(self.starts)]
        result = poison((128 * tiles, round_up(cols, 4)), scales.dtype, self.device)
        for expert, count, rows in self.busy():
            bits(result)[firsts[expert] :][: round_up(count, 128)] = bits(swizzle(scales[rows], padding))
        return result

    def operand(self, x, layout="linear", expert_scale=None):
        """A linear x in `layout`, with poison in all that must influence nothing."""
        x = self.filled(x)
        if isinstance(x, torch.Tensor):
            return x
        scales, tensor_scale = x.scales, x.tensor_scale if expert_scale is None else expert_scale
        if layout != "linear":
            scales = swizzle(scales, -1) if layout == "swizzled" else self.swizzle(scales, layout, -1)
        has_offsets = not self.masked and (layout in ROW_LAYOUTS or expert_scale is not None)
        offsets = self.index if has_offsets else None
        return like(x, scales=scales, tensor_scale=tensor_scale, scale_layout=layout, offsets=offsets)

    def quantized(self, x, format, activation_scale=None):
        """What `activations=` stands for, given a scale for each row or one for all."""
        return quantized_activations(self.filled(x, 0), format, activation_scale)

    def output(self, n, dtype):
        return aligned_inside_poison(poison((*self.shape, n), dtype, self.device))

    def check(self, good, got, wanted, note):
        """Looks only at the rows that an expert has."""
        good = good | ~self.live
        if not good.all():
            experts = self.owner[~good.all(-1)].unique().tolist()
            named = [f"{e} ({self.counts[e]} rows from {0 if self.masked else self.starts[e]})" for e in experts[:8]]
            check_all(good, got, wanted, f"{note}, in {len(experts)} experts: {', '.join(named)}")

    def check_unwritten(self, out, note):
        """Of an output that lay in poison. Also poisons it again."""
        bits(out).masked_fill_(self.live, -1)
        storage = out.new_empty(0, dtype=torch.uint8).set_(out.untyped_storage())
        if not (storage == 255).all():
            check_all(bits(out) == -1, out, torch.nan, f"{note}: rows of no expert")
            check_poison_around(out, note)


class GroupedExpected(Expected):
    """x has linear scales and no offsets. If `exact`, only the rounding of the output is allowed."""

    def __init__(self, x, q, groups, bias=None, alpha=None, exact=False, gaussian=True):
        self.groups, self.exact = groups, exact
        alpha = alpha.reshape(-1, 1, 1) if isinstance(alpha, torch.Tensor) else alpha
        super().__init__(x, q, None, 1 if alpha is None else alpha, gaussian)
        if bias is not None:
            self.answer += groups.by_row(bias) if bias.dim() == 2 else bias

    def product(self, a, b):
        return self.groups.product(a, b)

    def check(self, y, name=""):
        assert y.shape == self.answer.shape, name
        good = is_equal(y, self.answer.to(y.dtype)) if self.exact else self.is_close(y, is_fp8(name))
        self.groups.check(good, y, self.answer, name)


def ragged(device, masked=False):
    return Groups((*FEW_ROWS, 70, 290) if device == "cuda" else FEW_ROWS, device, masked)


def gaussian(kind, shape, device):
    return random_weight(shape, kind, device) if kind in BLOCKS else torch.randn(shape, device=device, dtype=kind)


def integers(kind, shape, device):
    return (
        small_integers(shape, kind, device) if kind in BLOCKS else torch.randint(-4, 5, shape, device=device).to(kind)
    )


def all_ones(kind, shape, device):
    return ones(shape, kind, device) if kind in BLOCKS else torch.ones(shape, device=device, dtype=kind)


def exact_operands(pair, groups, n, k):
    """`integers_for_every_route`, where x may also be a float."""
    kind, format = pair
    x_format = kind if kind in BLOCKS else "fp8_1x128"
    x, q = integers_for_every_route((x_format, format), groups.shape, (groups.experts, n), k, groups.device)
    return x if kind in BLOCKS else values(x).to(kind), q


def _best_of_each(kind_of):
    def choose(names):
        kinds = {}
        for name in names:
            kernel, capacity, rest = re.fullmatch(r"([^_]*)(?:_(\d+))?(?:x\d+)?(.*)", name).groups()
            kinds.setdefault(kind_of(kernel, int(capacity or 0), re.sub(r"\d", "", rest)), name)
        return list(kinds.values())

    return choose


# Each takes the names of algorithms, best first, and returns some. Tiles of over 64 rows have another main loop.
each_kind = _best_of_each(lambda kernel, capacity, ending: (kernel, capacity, ending))
each_ending = _best_of_each(lambda kernel, capacity, ending: (kernel, capacity > 64, ending))
each_loop = _best_of_each(lambda kernel, capacity, ending: (kernel, capacity > 64, "swapped" in ending))


def best_layout(x, q):
    """The prepared weight that suits x, by name."""
    return {"prepared": bs.prepare(q, activations=getattr(x, "format", None))}


def grouped_calls(x, weights, bias=None, choose=each_loop, **keywords):
    """The name, weight and algorithm of each call. The first layout gets all that `choose` lists, the rest fewer."""
    calls = []
    for label, w in weights.items():
        names = bs.algorithms(x, w, bias, **keywords)
        calls += [(f"{label} {name}", w, name) for name in (each_loop if calls else choose)(names) or [None]]
    return calls


def every_layout(x, q):
    """Of the weight, with the one that suits x first."""
    weights = layouts(q)
    first = "hinted" if "hinted" in weights and isinstance(x, bs.QuantizedTensor) else "prepared"
    return {first: weights[first]} | weights


def check_grouped(
    expected, x, weights, bias=None, choose=each_loop, dtypes=(torch.float32, torch.bfloat16), **keywords
):
    """Runs each chosen algorithm into poison. `weights` is a dictionary, or one to take in every layout."""
    groups = expected.groups
    weights = weights if isinstance(weights, dict) else every_layout(x, weights)
    for dtype in dtypes if groups.index.is_cuda else dtypes[:1]:
        out = groups.output(expected.answer.shape[-1], dtype)
        call = groups.keywords | keywords | {"out": out}
        for note, w, name in grouped_calls(x, weights, bias, choose, **call):
            try:
                assert bs.grouped_linear(x, w, bias, algorithm=name, **call) is out
                expected.check(out, note)
            except RuntimeError as error:
                raise AssertionError(f"{note} to {dtype}: {error}") from error
            groups.check_unwritten(out, note)


class ColumnGroups:
    """Groups along K, of these lengths."""

    def __init__(self, lengths, device, spare=0):
        self.lengths, self.device, self.starts = list(lengths), device, [0, *accumulate(lengths)]
        self.end, self.cols = self.starts[-1], self.starts[-1] + spare
        self.index = indices(self.starts, device)

    def product(self, a, b):
        return torch.stack([a[:, first:end] @ b[:, first:end].T for first, end in pairwise(self.starts)])

    def swizzle(self, scales, format, padding=0):
        """Linear scales as "swizzled_spaced_k". Tiles that no group uses hold poison."""
        block, rows = BLOCKS[format][1], len(scales)
        tiles = -(-self.cols // (4 * block)) + len(self.lengths) - 1
        matrix = poison((round_up(rows, 128), 4 * tiles), scales.dtype, self.device)
        for group, (start, length) in enumerate(zip(self.starts, self.lengths, strict=False)):
            first, blocks = 4 * (start // (4 * block) + group), -(-length // block)
            bits(matrix)[:, first : first + round_up(blocks, 4)] = padding
            bits(matrix)[:rows, first : first + blocks] = bits(scales)[:, start // block :][:, :blocks]
        return swizzle(matrix)

    def operand(self, q, layout="linear"):
        """A linear FP8 operand in `layout`, with poison in all that must influence nothing."""
        data, scales = raw(q.data).clone(), bits(q.scales).clone()
        data[:, self.end :], scales[:, -(-self.end // BLOCKS[q.format][1]) :] = 255, -1
        scales = scales.view(q.scales.dtype)
        if layout == "swizzled_spaced_k":
            scales = self.swizzle(scales, q.format, -1)
            return like(q, data=data, scales=scales, scale_layout=layout, offsets=self.index)
        return like(q, data=data, scales=scales if layout == "linear" else swizzle(scales, -1), scale_layout=layout)


class WgradExpected(Expected):
    def __init__(self, a, b, groups, exact=False, gaussian=True):
        self.groups, self.exact = groups, exact
        super().__init__(a, b, gaussian=gaussian)

    def product(self, a, b):
        return self.groups.product(a, b)

    def check(self, y, name=""):
        assert y.shape == self.answer.shape, name
        good = is_equal(y, self.answer.to(y.dtype)) if self.exact else self.is_close(y, y.is_cuda)
        check_all(good, y, self.answer, f"grouped_wgrad {name}, offsets {self.groups.starts[:12]}")
