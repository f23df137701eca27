"""Cases of `quantize`, `dequantize`, `with_scale_layout`, `prepare` and `unpack`.

Their data and the bytes to expect are made on the CPU, from contiguous tensors with linear scales and no groups.
"""

import torch
from grouped_oracle import GROUP_FORMATS, ROW_LAYOUTS, bits, poison
from moe_oracle import gated
from oracle import BLOCKS, BLOCKWISE, FLOAT_TYPES, FP4, MX, like, swizzle, upload, values

import blockscale as bs

from .checks import Interval
from .data import ANY, ORDINARY, Data, k_step
from .endings import draw_gate

LAYOUTS = {
    "plain": ("linear", "swizzled"),
    "counts": ("linear", "swizzled"),
    "offsets": ("linear", *ROW_LAYOUTS),
    "columns": ("swizzled_spaced_k",),
}
FORMATS = {
    "plain": tuple(BLOCKS),
    "counts": tuple(BLOCKS),
    "offsets": GROUP_FORMATS,
    "columns": ("mxfp8", "mxfp8_e5m2", "fp8_1x128"),
}
MOST_ELEMENTS = 600_000


class Subject:
    """The format, shape and groups of a quantized tensor."""

    def __init__(self, case, arrangements, kinds=ANY, ranks=(2, 2, 2, 3, 3, 4)):
        draw = self.draw = case.draw
        draw.device, self.case = "cpu", case
        self.arrangement = arrangement = draw.weighted(arrangements)
        self.format = format = draw.pick(*FORMATS[arrangement])
        rows = draw.rows()
        cols = draw.size(400, min(9000, MOST_ELEMENTS // (rows + 50)), k_step(format))
        count = case.experts(MOST_ELEMENTS // (rows * cols + 1))
        self.rows = self.columns = None
        if arrangement == "plain":
            self.shape = (*(2, min(count, 3))[4 - draw.pick(*ranks) :], rows, cols)
        elif arrangement == "columns":
            self.columns = case.column_groups(count, format)
            self.shape = (min(rows, MOST_ELEMENTS // (self.columns.cols + 1)), self.columns.cols)
        else:
            self.rows = case.row_groups(count, rows, arrangement == "counts")
            self.shape = (*self.rows.shape, cols)
        groups = self.rows or self.columns
        self.index = groups and case.buffers.indices("groups", groups.index)
        self.data = Data(draw, draw.weighted(kinds))
        if self.data.kind == "extreme":
            self.data.exponents["x"] = draw.between(-140, 110)
        draw.note(format=format, shape=self.shape, data=self.data.kind, exponent=self.data.exponents["x"] or None)

    def layout(self, name, *others):
        layout = self.draw.pick(*LAYOUTS[self.arrangement], *others)
        self.draw.note(**{name: layout})
        return layout

    def tensor_scale(self, is_divisor=False):
        experts = self.rows if self.arrangement == "offsets" else None
        return self.data.tensor_scale("tensor_scale", "x", self.shape, self.format, experts, is_divisor)

    def draw_quantized(self):
        """Returns a linear tensor, and the tensor scale for each expert that its rows repeat, if they do."""
        scale, by_row = self.tensor_scale()
        q = self.data.operand("x", self.shape, self.format, by_row)
        if scale is None and self.draw.chance(0.4):
            self.draw.note(data="any bytes")
            scales = q.scales if self.format in BLOCKWISE else self.draw.integers(q.scales.shape, 0, 255).byte()
            q = like(q, data=self.draw.integers(q.data.shape, 0, 255).byte(), scales=scales)
        return q, None if scale is by_row else scale

    def placed(self, q, layout, expert_scale):
        """With poison in all that must influence nothing."""
        if self.rows:
            q = self.rows.operand(q, layout, expert_scale)
            q = like(q, offsets=self.rows.index)
        elif self.columns:
            q = self.columns.operand(q, layout)
        elif layout == "swizzled":
            q = like(q, scales=swizzle(q.scales, -1), scale_layout=layout)
        return self.case.buffers.operand("q", q, self.index)

    def written_codes(self, q):
        """What a call leaves in poison."""
        return self.columns.operand(q).data if self.columns else self.rows.filled(q.data) if self.rows else q.data

    def written_scales(self, q, layout):
        """The same. The tiles that are used are padded with zeros."""
        if self.columns:
            return self.columns.swizzle(q.scales, q.format)
        if layout in ROW_LAYOUTS:
            return self.rows.swizzle(q.scales, layout)
        arrange = swizzle if layout == "swizzled" else lambda scales: scales
        if self.arrangement != "counts":
            return self.rows.filled(q.scales) if self.rows else arrange(q.scales)
        wanted = poison(arrange(q.scales).shape, q.scales.dtype, "cpu")
        for expert, count, _ in self.rows.busy():
            used = arrange(q.scales[expert, : -(-count // BLOCKS[q.format][0])])
            bits(wanted)[expert, : len(used)] = bits(used)
        return wanted

    def check(self, got, wanted, name):
        self.case.checks.same_bits(got, upload(bits(wanted), got.device), f"{name} differ")


def _gathered(draw, data, shape, dtype):
    """Returns x, the indices, and the rows that they stand for."""
    tokens = draw.between(1, 60)
    x, rows = data.operand("x", (tokens, shape[1]), dtype), draw.integers(shape[:1], -1, tokens)
    rows[6::31] = draw.pick(-(2**31), 2**31 - 1)
    draw.note(gathered_from=tokens)
    return x, rows, torch.cat([x, x.new_zeros(1, shape[1])])[rows.where((rows >= 0) & (rows < tokens), tokens)]


def quantize(case):
    draw, buffers = case.draw, case.buffers
    gate = draw_gate(draw) if draw.chance(0.35) else {}
    subject = Subject(case, {"plain": 5, "offsets": 3, "counts": 2, "columns": 1}, ORDINARY if gate else ANY)
    format, groups, dtype = subject.format, subject.rows, draw.pick(*FLOAT_TYPES)
    roundings = ["floor", "ceil", "even", "rceil"] * (format in MX) + ["search"] * (format in FP4)
    options = gate | {"rounding": draw.pick(None, None, *roundings, *["torchao"] * (format == "nvfp4"))}
    draw.note(x=dtype, rounding=options["rounding"])
    shape = (*subject.shape[:-1], subject.shape[-1] * (2 if gate else 1))
    keywords = {"counts" if subject.arrangement == "counts" else "offsets": subject.index}
    if len(shape) == 2 and not subject.columns and draw.chance(0.3):
        x, rows, source = _gathered(draw, subject.data, shape, dtype)
        keywords["rows"] = buffers.indices("rows", rows)
    else:
        source = subject.data.operand("x", shape, dtype)
        x = groups.filled(source, draw.pick(-1, 0x7B00)) if groups else source
    (scale, by_row), layout = subject.tensor_scale(is_divisor=True), subject.layout("layout")
    keywords |= options | {"tensor_scale": buffers.input("tensor_scale", scale), "scale_layout": layout}
    q = case.call(bs.quantize, buffers.input("x", x), format, **keywords)

    source = (groups.filled(source, 0) if groups else source).contiguous()
    if format == "nvfp4" and scale is None and groups:
        scale = torch.stack([bs.quantize(source[part], format, **options).tensor_scale for part in groups.slices])
        scale, by_row = scale[:, None, None], groups.by_row(scale)
    plain = bs.quantize(source, format, tensor_scale=by_row, **options)
    subject.check(q.data, subject.written_codes(plain), "codes")
    subject.check(q.scales, subject.written_scales(plain, layout), "scales")
    if isinstance(plain.tensor_scale, torch.Tensor):
        subject.check(q.tensor_scale, plain.tensor_scale if scale is None else scale, "tensor scales")
    if source.numel():
        middle, radius = gated(source, gate["gate"], gate["gate_limit"]) if gate else (source.double(), 0)
        case.checks.codes(plain, *Interval(middle, radius).ends(dtype))


def dequantize(case):
    subject = Subject(case, {"plain": 6, "offsets": 3, "columns": 1})
    (q, expert_scale), dtype = subject.draw_quantized(), case.draw.pick(*FLOAT_TYPES)
    case.draw.note(dtype=dtype)
    y = case.call(subject.placed(q, subject.layout("layout"), expert_scale).dequantize, dtype)
    answer = values(q).where(subject.rows.live, 0) if subject.rows else values(q)
    if subject.columns:
        answer[:, subject.columns.end :] = 0
    answer = upload(answer, y.device)
    # A tensor scale adds a rounding to fp32, which may underflow.
    radius = (answer.abs() * 2**-22 + 2**-148) * (q.tensor_scale is not None)
    case.checks.floats(y, Interval(answer, radius), dtype)


def with_scale_layout(case):
    subject = Subject(case, {"plain": 4, "offsets": 4, "columns": 2})
    q, expert_scale = subject.draw_quantized()
    source, target = case.draw.shuffled(list({"linear": 0} | dict.fromkeys(LAYOUTS[subject.arrangement])))[:2]
    case.draw.note(source=source, target=target)
    placed = subject.placed(q, source, expert_scale)
    offsets = subject.index if placed.offsets is None else None
    scales = case.call(placed.with_scale_layout, target, offsets=offsets).scales
    if subject.columns and target == "linear":  # The columns of no group hold anything.
        blocks = -(-subject.columns.end // BLOCKS[q.format][1])
        subject.check(scales[:, :blocks], q.scales[:, :blocks], "scales")
    else:
        subject.check(scales, subject.written_scales(q, target), "scales")


def prepare(case):
    subject = Subject(case, {"plain": 1}, ranks=(2, 3))
    q, _ = subject.draw_quantized()
    w = case.prepared("w", subject.placed(q, subject.layout("layout"), None), case.draw.pick(None, None, *BLOCKS))
    unpacked = case.call(w.unpack)
    subject.check(unpacked.data, q.data, "codes")
    subject.check(unpacked.scales, q.scales, "scales")
    if isinstance(q.tensor_scale, torch.Tensor):
        subject.check(unpacked.tensor_scale, q.tensor_scale, "tensor scales")
    else:
        assert unpacked.tensor_scale == q.tensor_scale, "tensor scales differ"
