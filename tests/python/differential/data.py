"""The values of operands. They stay within the ranges that docs/numerics.md gives for the GPU."""

import torch
from grouped_oracle import bits
from oracle import BLOCKS, FLOAT_TYPES, FP4, MX, from_codes, like, shifted

import blockscale as bs

ORDINARY = {"gaussian": 4, "positive": 2, "varied": 2, "zeros": 1, "non-finite": 2, "integers": 8}
TAME = ORDINARY | {"outliers": 2}  # A product of two sums still fits fp32.
ANY = TAME | {"extreme": 3, "wide": 3}
# With integers, a run of 32 columns may be huge in one operand, as it is zero in the other.
HUGE_RUN, ZERO_RUN = {"x": 1, "w": 6}, {"x": 6, "w": 1}


def k_step(*kinds):
    """What K must be a multiple of, for these formats and dtypes."""
    return max(32 if kind in MX else 16 if kind == "nvfp4" else 1 for kind in kinds)


class Data:
    """Makes operands of one kind, in the role of "x" or "w". Each is about 2^exponents[role] in size."""

    def __init__(self, draw, kind, k=1):
        self.draw, self.kind = draw, kind
        self.is_exact, self.is_gaussian = kind == "integers", kind in ("gaussian", "positive")
        self.exponents = {"x": 0, "w": -(k.bit_length() // (1 if kind == "positive" else 2))}
        self._takes_every_route = self.is_exact and draw.chance(0.4)

    def spread_exponents(self, x_kinds, format):
        """For extreme data: as far from one as the dtype and formats of x, and the format of w, allow."""
        if self.kind != "extreme":
            return
        x = self.draw.between(-14, 8) if torch.float16 in x_kinds else self.draw.between(-80, 80)
        least, most = (-80, 80) if "nvfp4" in (*x_kinds, format) else (-135, 115)
        least, most = max(least, -70 - x), min(most, 70 - x)
        self.exponents = {"x": x, "w": self.draw.pick(least, most, self.draw.between(least, most))}
        self.draw.note(exponents=tuple(self.exponents.values()))

    @property
    def has_zero_blocks(self):
        """Their scales are tiny, for which only our own kernels make an exception."""
        return self.kind in ("zeros", "wide") or self.exponents["w"] < -120

    def _runs(self, shape, width, make):
        """`make(shape)` gives a value for each `width` columns."""
        return make((*shape[:-1], -(-shape[-1] // width))).repeat_interleave(width, -1)[..., : shape[-1]]

    def _integers(self, role, shape):
        codes = self.draw.integers(shape, -2, 2)
        codes[..., ::16] = codes[..., ::16] % 2 * 4 - 2  # No block is zero, and all have the same peak.
        if self._takes_every_route:
            codes[..., 32 * ZERO_RUN[role] :][..., :32] = 0
        return codes

    def floats(self, role, shape, dtype=torch.float32, activations=None):
        draw, kind = self.draw, self.kind
        if self.is_exact:
            # A peak of 6 * 448 or 448, times a power of two, gives a scale that is a power of two.
            unit = 21 / 32 if activations == "nvfp4" else 7 / 8 if activations else 1
            return (self._integers(role, shape) * float(unit)).to(dtype)
        x = draw.normal(shape) * draw.powers((*shape[:-1], 1), -2, 1)
        if kind == "positive":
            x = x.abs()
        elif kind == "varied":
            x *= self._runs(shape, 16, lambda runs: draw.powers(runs, -3, 2))
        elif kind == "outliers":
            size = draw.pick(100, 1000, 2.0**20)
            x[..., draw.between(0, 40) :: draw.pick(37, 300)] *= size
            draw.element(x).mul_(size if size < 2**20 else 1)
        elif kind == "wide":
            top, span = draw.between(-4, 10), draw.pick(5, 8, 14, 22, 24, 30)
            x *= self._runs(shape, draw.pick(32, 128), lambda runs: draw.powers(runs, top - span, top))
            if role == "x" and draw.chance(0.5):  # So that the bound of large blocks does not hide small ones.
                x *= self._runs(shape, 32, lambda runs: draw.integers(runs, 0, runs[-1] // 2) == 0)
        elif kind == "zeros":
            x *= self._runs(shape, draw.pick(32, 128, 1 << 9), lambda runs: draw.integers(runs, 0, 2) > 0)
        largest = torch.finfo(dtype).max
        x = (x * 2.0 ** self.exponents[role]).clamp(-largest, largest).to(dtype)
        for _ in range(draw.between(0, 2) if kind == "non-finite" else 0):
            draw.element(x).fill_(draw.pick(torch.nan, torch.inf, -torch.inf))
        return x

    def factor(self, shape, exponent=0, is_power=False):
        """About 2^exponent: a number if `shape` is None. With integers it keeps a product exact."""
        least, most = (4, 4) if is_power else (1, 7) if self.is_exact else (1 << 14, (1 << 16) - 1)
        unit = 2.0 ** (exponent - (2 if self.is_exact else 15))
        if shape is None:
            return self.draw.between(least, most) * unit
        factors = self.draw.integers(shape, least, most) * unit
        return factors * self.draw.powers(shape, -1, 1) if is_power else factors

    def tensor_scale(self, name, role, shape, format, experts=None, is_divisor=False):
        """Returns it as a call takes it, and as it broadcasts against `shape`: they differ if it is for `experts`.

        NVFP4 needs one to carry an extreme exponent, unless the call derives it, which it does for a divisor.
        """
        shapes = {"number": None, "one value": (), "rows": (*shape[:-1], 1)}
        if len(shape) > 2:
            shapes["matrices"] = (*shape[:-2], 1, 1)
        if experts:
            shapes["experts"] = (experts.experts, 1, 1)
        is_needed = format == "nvfp4" and self.kind == "extreme" and not is_divisor
        if not is_needed and self.draw.chance(0.25 if format == "nvfp4" else 0.6):
            return None, None
        kind = self.draw.pick(*shapes)
        self.draw.note(**{name: kind})
        exponent = max(self.exponents[role] - 6, -120) if format == "nvfp4" and not self.is_exact else 0
        scale = self.factor(shapes[kind], exponent, is_divisor and self.is_exact)
        return scale, experts.by_row(scale) if kind == "experts" else scale

    def quantized(self, role, shape, format, tensor_scale=None):
        """With linear scales."""
        draw = self.draw
        if self.is_exact:
            q = from_codes(self._integers(role, shape), format)
            exponents = draw.integers(q.scales.shape, 0, 1)
            if self._takes_every_route:
                exponents[..., 1::53, :] -= 5 if format == "nvfp4" else 16
                if format in MX:
                    exponents[..., 20::101, HUGE_RUN[role] :][..., :1] += 30
            return like(shifted(q, exponents), tensor_scale=tensor_scale)
        q = bs.quantize(self.floats(role, shape), format, tensor_scale=1.0 if tensor_scale is None else tensor_scale)
        if self.kind == "non-finite" and format not in FP4 and draw.chance(0.5):
            draw.element(bits(q.data)).fill_(draw.pick(-1, 0x7F, 0x7C if format == "mxfp8_e5m2" else -1))
        return like(q, tensor_scale=tensor_scale)

    def operand(self, role, shape, kind, tensor_scale=None, activations=None):
        """`kind` is a format or a dtype. Sometimes all its rows or matrices are the same memory."""
        is_quantized = kind in BLOCKS
        x = self.quantized(role, shape, kind, tensor_scale) if is_quantized else None
        x = x if is_quantized else self.floats(role, shape, kind, activations)
        if len(shape) < 2 or not self.draw.chance(self.draw.untidiness / 8):
            return x
        axis = self.draw.between(0, len(shape) - 2)
        self.draw.note(**{f"{role}.broadcast": axis})

        def repeat(tensor):
            return tensor[(*[slice(None)] * axis, slice(1))].expand(tensor.shape)

        return like(x, data=repeat(x.data), scales=repeat(x.scales)) if is_quantized else repeat(x)

    def addend(self, shape, dtype=None):
        """A bias or an operand of an epilogue, about as large as the sums."""
        if self.is_exact:
            return (self.draw.integers(shape, -16, 16) / 4).to(dtype or self.draw.pick(*FLOAT_TYPES))
        if self.kind == "extreme":
            size = 2.0 ** sum(self.exponents.values())
            return self.draw.normal(shape, size).to(self.draw.pick(torch.bfloat16, torch.float32))
        return self.draw.normal(shape).to(dtype or self.draw.pick(*FLOAT_TYPES))
