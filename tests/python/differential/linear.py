"""Cases of `linear` and `grouped_linear`."""

import math
import re

import torch
from grouped_oracle import GROUP_FORMATS, ROW_LAYOUTS, GroupedExpected
from oracle import BLOCKS, FLOAT_TYPES, FP8_FORMATS, HALF_TYPES, Expected, is_fp8, like, quantized_activations

import blockscale as bs

from .checks import Interval
from .data import ANY, TAME, Data, k_step
from .draw import MOST_ELEMENTS
from .endings import Epilogue, after_gate, draw_gate

FAMILY_WEIGHTS = {"stream": 3, "wgmma": 3, "wgmma8": 6}  # They have the most kernels.


def draw_formats(draw, x_formats=tuple(BLOCKS)):
    """Of x, if it has one, and of w. The pairs that have kernels of their own come more often."""
    fp8 = [format for format in FP8_FORMATS if format in x_formats]
    pairs = {
        "float": (None, draw.pick(*BLOCKS)),
        "any": (draw.pick(*x_formats), draw.pick(*BLOCKS)),
        "fp8": (draw.pick(*fp8), draw.pick(*FP8_FORMATS)),
        "blockwise": ("fp8_1x128", "fp8_128x128"),
    }
    return pairs[draw.weighted({"float": 8, "any": 3, "fp8": 7, "blockwise": 3})]


def draw_dtype(draw):
    return draw.pick(*FLOAT_TYPES, *HALF_TYPES)


def activated(x, format, scale):
    """What `activations=` stands for."""
    return quantized_activations(x, format, scale) if format and x.numel() else x


def draw_algorithm(draw, names):
    """First the family, then a variant such as "split" or "swapped", or none, so that rare ones are met."""
    family = draw.weighted({family: FAMILY_WEIGHTS.get(family, 1) for family in (n.split("_")[0] for n in names)})
    variants = {name: re.findall(r"_([a-z]+)", name) or [None] for name in names if name.split("_")[0] == family}
    variant = draw.pick(*dict.fromkeys(word for words in variants.values() for word in words))
    return draw.pick(*(name for name, words in variants.items() if variant in words))


class Linear:
    """`arrangement` is "dense", "batched", "offsets" or "counts"."""

    def __init__(self, case, arrangement):
        draw = case.draw
        self.case, self.draw, self.buffers, self.keywords = case, draw, case.buffers, {}
        self.x_format, self.format = draw_formats(draw)
        self.activations = self.x_format if draw.chance(0.45) else None
        self.x_kind = draw_dtype(draw) if self.activations or not self.x_format else self.x_format

        has_ending = draw.chance(0.4)
        self.gate = draw_gate(draw) if has_ending and draw.chance(0.4) else {}
        self.out_format = draw.pick(*GROUP_FORMATS) if has_ending and draw.chance(0.3) else None
        has_epilogue = has_ending and (draw.chance(0.3) or not (self.gate or self.out_format))
        self.epilogue = Epilogue(draw) if has_epilogue else None

        # Sums too long to split. The contract gives their bound for an fp32 output.
        self.is_long = not self.out_format and draw.chance(0.015)
        self._draw_shapes(arrangement)
        self.data = Data(draw, draw.weighted(TAME if has_ending else ANY), self.w_shape[-1])
        self.data.spread_exponents((self.x_kind, self.activations), self.format)
        draw.note(x=self.x_kind, activations=self.activations, w=self.format, out_format=self.out_format)
        draw.note(x_shape=self.x_shape, w_shape=self.w_shape, data=self.data.kind)

    def _draw_shapes(self, arrangement):
        draw, halves = self.draw, 2 if self.gate else 1
        m, k = draw.rows(), draw.size(700, 9000, k_step(self.x_format, self.format))
        n = halves * draw.size(320 // halves, 1500 // halves, k_step(self.out_format))
        if self.is_long:
            m, n, k = m % 40, n % 70, 65536 - 32 * draw.between(0, 1200)
        elif {self.x_format, self.format} <= set(FP8_FORMATS) and draw.chance(0.25):
            m = 128 + m % 473  # From here on, operands may be swapped and weights folded.
        count = self.case.experts(MOST_ELEMENTS // (3 * max((m + 50) * max(k, n), n * k, 1)))
        self.groups, self.w_shape = None, (n, k) if arrangement == "dense" else (count, n, k)
        if arrangement == "dense":
            leading = draw.weighted({(m,): 12, (min(count, 3), m): 2, (2, min(count, 3), m // 2): 1, (): 1})
            self.rows = leading = (m,) if not leading and (self.x_format or self.out_format) else leading
        elif arrangement == "batched":
            leading, self.rows = draw.pick((count, m), (count, m), (1, m), (m,)), (count, m)
        else:
            self.groups = self.case.row_groups(count, m, arrangement == "counts")
            self.rows = leading = self.groups.shape
            self.keywords = {name: self.buffers.indices(name, index) for name, index in self.groups.keywords.items()}
            self.keywords["expected_rows"] = draw.pick(None, None, 1, 20, 100, 1000)
            draw.note(expected_rows=self.keywords["expected_rows"])
        self.x_shape, self.out_shape = (*leading, k), (*self.rows, n // halves)

    def _per_expert(self, format):
        """The groups, if a tensor of `format` can have a scale for each that its shape does not give it."""
        return self.groups if "offsets" in self.keywords and format != "fp8_128x128" else None

    def _x(self):
        """Returns the argument, and what the reference multiplies."""
        draw, groups, format = self.draw, self.groups, self.x_format
        scale = by_row = None
        if format:
            is_divisor, experts = bool(self.activations), self._per_expert(format)
            scale, by_row = self.data.tensor_scale("x.scale", "x", self.x_shape, format, experts, is_divisor)
        x = self.data.operand("x", self.x_shape, self.x_kind, by_row, self.activations)
        if self.x_kind in FLOAT_TYPES:
            self.keywords |= {"activations": format, "activation_scale": self.buffers.input("activation_scale", scale)}
            plain = activated(groups.filled(x, 0) if groups else x, format, by_row)
            return self.buffers.input("x", groups.filled(x) if groups else x), plain
        if not groups:
            return self.case.stored("x", x), x
        expert_scale = None if scale is by_row else scale
        layouts = ["linear"] * 2 + ["swizzled"] * (expert_scale is None)
        layout = draw.pick(*layouts, *(ROW_LAYOUTS if self._per_expert(format) else ()))
        draw.note(**{"x.layout": layout})
        return self.buffers.operand("x", groups.operand(x, layout, expert_scale), self.keywords.get("offsets")), x

    def _bias_and_alpha(self):
        draw, bias, alpha = self.draw, None, None
        if draw.chance(0.5):
            bias = self.data.addend(draw.pick(self.w_shape[:-1], self.w_shape[-2:-1]))
            draw.note(bias=(*bias.shape, bias.dtype))
        # Sums of integers must be made small to meet the curved part of an activation.
        is_small = self.data.is_exact and (self.gate or self.epilogue)
        if is_small or draw.chance(0.4):
            shape = draw.pick(None, (), (self.groups.experts,) if self.groups else (1,))
            alpha = self.data.factor(shape, -5 if is_small else 0) * draw.pick(1, 1, -1)
            draw.note(alpha=alpha if shape is None else shape)
        self.keywords |= {"bias": self.buffers.input("bias", bias), "alpha": self.buffers.input("alpha", alpha)}
        return bias, alpha

    def _aux(self, dtype):
        """Returns the operands of the epilogue, as they broadcast against the result."""
        draw, shape, placed, plain = self.draw, self.out_shape, [], []
        out = self.keywords.get("out")
        for number in range(self.epilogue.aux_count):
            sizes = draw.pick(shape, shape, (), shape[-1:], (*shape[:-1], 1), shape[-2:])
            is_per_expert = "offsets" in self.keywords and draw.chance(0.2)
            sizes = (self.groups.experts, 1, shape[-1]) if is_per_expert else sizes
            aux = self.data.addend(sizes, dtype if self.epilogue.is_usual else None)
            is_out = out is not None and number == 0 and sizes == shape and not is_per_expert and draw.chance(0.4)
            if self.groups and sizes == shape and not is_per_expert:
                aux = self.groups.filled(aux.to(dtype) if is_out else aux)
            aux = aux.to(dtype) if is_out else aux
            placed.append(out.copy_(aux) if is_out else self.buffers.input(f"aux{number}", aux))
            plain.append(self.groups.by_row(aux) if is_per_expert else aux)
            draw.note(**{f"aux{number}": "out" if is_out else (*sizes, aux.dtype)})
        self.keywords |= {"epilogue": self.epilogue, "aux": tuple(placed)}
        return plain

    def _out_scale(self):
        """Returns it as it broadcasts against the result."""
        scale = by_row = None
        while self.out_format == "nvfp4" and scale is None:
            experts = self._per_expert("nvfp4")
            scale, by_row = self.data.tensor_scale("out_scale", "x", self.out_shape, "nvfp4", experts)
        self.keywords |= {"out_format": self.out_format, "out_scale": self.buffers.input("out_scale", scale)}
        return by_row

    def _algorithm(self, x, w):
        """It is the last choice, as the only one that depends on the device."""
        has_workspace, is_default = self.draw.chance(0.5), self.draw.chance(0.25)
        names = bs.algorithms(x, w, **self.keywords)
        allowed = [name for name in names if name.backend in ("cpu", "cuda") or not self.data.has_zero_blocks]
        if allowed and is_default and allowed[0] == names[0]:
            self.case.algorithm = str(names[0])
            self.draw.note(is_default=True)
        elif allowed:
            self.case.algorithm = self.keywords["algorithm"] = str(draw_algorithm(self.draw, allowed))
        if has_workspace:
            self.keywords["workspace"] = self.buffers.workspace(bs.workspace_bytes(x, w, **self.keywords))

    def run(self):
        case, draw, data, groups = self.case, self.draw, self.data, self.groups
        x, plain_x = self._x()
        scale, _ = data.tensor_scale("w.scale", "w", self.w_shape, self.format)
        q = data.operand("w", self.w_shape, self.format, scale)
        w = case.weight("w", q, self.x_format)
        bias, alpha = self._bias_and_alpha()
        # It may round only NVFP4 weights.
        self.keywords |= self.gate | {"approximate": self.format != "nvfp4" and draw.chance(0.1)}

        default = self.x_kind if self.x_kind in FLOAT_TYPES else torch.bfloat16
        dtype = torch.float32 if self.is_long else draw.pick(default, torch.float32, draw_dtype(draw))
        if self.out_format:
            out_scale = self._out_scale()
        else:
            self.keywords |= case.output(self.out_shape, dtype, default)
        aux = self._aux(dtype) if self.epilogue else None
        if self.keywords.get("activations") != "fp8_128x128" and draw.chance(0.15):
            self.keywords["batch_invariant"] = True
            draw.note(batch_invariant=True)
        self._algorithm(x, w)
        y = case.call(bs.grouped_linear if groups else bs.linear, x, w, **self.keywords)

        if groups:
            expected = GroupedExpected(plain_x, q, groups, bias, alpha, gaussian=data.is_gaussian)
        else:
            expected = Expected(plain_x, q, bias, 1 if alpha is None else alpha, data.is_gaussian)
        radius = expected.bound(is_fp8(case.algorithm or ""))
        interval = Interval(expected.answer, torch.zeros_like(radius) if data.is_exact else radius)
        interval = after_gate(interval, **self.gate) if self.gate else interval
        interval = self.epilogue.after(interval, aux) if self.epilogue else interval
        live = groups.live if groups else None
        if not self.out_format:
            case.checks.floats(y, interval, dtype, live)
        elif math.prod(self.out_shape):
            case.checks.quantized(like(y, tensor_scale=out_scale), interval, live)
        else:
            assert y.shape == self.out_shape, f"wrong shape: {y.shape}"


def linear(case, arrangement):
    Linear(case, arrangement).run()
