"""The gates and the mixture-of-experts layer in float64, stage by stage."""

import math

import torch
from grouped_oracle import GroupedExpected, Groups
from oracle import FP8_FORMATS, check_all, like, quantized_activations, random_weight, small_integers, upload, values

import blockscale as bs

LIMITS = {"silu": None, "gelu": None, "gelu_tanh": None, "gpt_oss": 7, "deepseek": 10}
GATES = tuple(LIMITS)
SATURATED = 20  # From this gate on, what it is multiplied by is 1 in fp32.
STEEPEST = 1.13  # No activation here has a greater slope.


def gate_factors(g, kind, limit=None):
    """The activation is their product: the gate, a share from 0 to 1, and up."""
    gate, up = g.double().chunk(2, -1)
    if limit := limit or LIMITS[kind]:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if kind == "gelu":
        return gate, torch.special.ndtr(gate), up
    if kind == "gelu_tanh":
        return gate, (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2, up
    return (gate, torch.sigmoid(1.702 * gate), up + 1) if kind == "gpt_oss" else (gate, torch.sigmoid(gate), up)


def gated(g, kind, limit=None):
    """The activation, and how far from it fp32 arithmetic may be.

    The share comes from an exponential that is within 2^-22, and about a dozen roundings of 2^-24: 2^-20 in all.
    """
    gate, share, up = gate_factors(g, kind, limit)
    return gate * share.where(gate < SATURATED, 1) * up, (gate * up).abs() * 2**-20 * (gate < SATURATED)


def gate_moved(g, radius, kind, limit=None):
    """How far the activation can move when g moves by `radius`."""
    (gate, share, up), (gate_radius, up_radius) = gate_factors(g, kind, limit), radius.chunk(2, -1)
    return STEEPEST * gate_radius * (up.abs() + up_radius) + (gate * share).abs() * up_radius


def rounded(middle, radius, dtype):
    """The middle and radius of an interval after rounding, which keeps the order of numbers."""
    low, high = ((middle + sign * radius).float().to(dtype).double() for sign in (-1, 1))
    return (low + high) / 2, (high - low) / 2


def sorted_pairs(ids, experts, device=None):
    """The groups, and for each of their rows its place in the flattened ids."""
    flat, device = ids.flatten().long(), device or ids.device
    places = ((flat >= 0) & (flat < experts)).nonzero()[:, 0]
    places = places[flat[places].argsort(stable=True)]
    counts = torch.bincount(flat[places], minlength=experts).tolist()
    return Groups(counts, device, rows=len(places)), upload(places, device)


class ExpectedMoe:
    """The interval that each element of `moe(**call)` lies in, with standard weights in `call`.

    The first `exact` multiplications have operands whose sums are exact. Rounding to a block-scaled format has no
    useful bound on its slope, so with `activations` the gated values must be known to the bit, or given as `h`.
    """

    def __init__(self, call, exact=1, h=None):
        x, weights = call["x"], call["expert_weights"]
        self._call, self._dtype, top_k = call, x.dtype, weights.shape[1]
        self.groups, self._places = sorted_pairs(call["expert_ids"], call["down"].shape[0], x.device)
        radius = None
        if h is None:
            g, radius = self._multiply("gate_up", x[self._places // max(top_k, 1)], None, exact >= 1)
            h, radius = self._gate(g, radius)
            if call.get("activations"):
                assert not (radius > 0).any(), "the test's gated values are not known to the bit"
                h, radius = h.to(x.dtype), None
        y, radius = self._multiply("down", h, radius, exact >= 2)

        def combine(rows, weights):
            terms = rows.new_zeros(weights.numel(), rows.shape[1])
            terms[self._places] = rows * weights.flatten()[self._places, None].double()
            return terms.view(*weights.shape, rows.shape[1]).sum(1)

        self.answer, self.radius = combine(y, weights), combine(radius, weights.abs())
        if exact < 2:  # Each term meets at most `top_k` roundings of 2^-24; one more covers their products.
            self.radius += combine(y.abs() + radius, weights.abs()) * (top_k + 1) * 2**-24

    def _multiply(self, name, x, radius, exact):
        q, activations = self._call[name], self._call.get("activations")
        if activations and isinstance(x, torch.Tensor):
            scale = self._call.get(f"{name}_activation_scale")
            if isinstance(scale, torch.Tensor) and scale.numel() > 1:
                scale = self.groups.by_row(scale)
            x = quantized_activations(x, activations, scale)
        expected = GroupedExpected(x, q, self.groups, self._call.get(f"{name}_bias"))
        bound = expected.bound(q.device.type == "cuda" and {activations, q.format} <= set(FP8_FORMATS)) * (not exact)
        if radius is not None:
            bound = bound + self.groups.product(radius, values(q).abs()) * (1 + 2**-13)
        return rounded(expected.answer, bound, self._dtype)

    def _gate(self, g, radius):
        kind, limit = self._call.get("gate", "silu"), self._call.get("gate_limit")
        h, error = gated(g, kind, limit)
        return rounded(h, error + gate_moved(g, radius, kind, limit), self._dtype)

    def check(self, y, note="moe"):
        assert y.shape == self.answer.shape, note
        low, high = ((self.answer + sign * self.radius).float().to(y.dtype) for sign in (-1, 1))
        good = torch.where(self.answer.isfinite(), (low <= y) & (y <= high), ~y.isfinite())
        if not good.all():
            tokens = (~good.all(1)).nonzero()[:, 0]
            experts = self._call["expert_ids"][tokens[:4]].tolist()
            counts = self.groups.counts[:32]
            check_all(
                good, y, self.answer, f"{note}: {len(tokens)} tokens, first on experts {experts} of {counts} rows"
            )


def random_routing(tokens, top_k, experts, device):
    """Skewed, with repeated ids and some that are no expert's."""
    ids = (torch.rand(tokens, top_k, device=device) ** 2 * experts).int()
    ids.view(-1)[5::11], ids.view(-1)[7::13] = -1, experts
    return {"expert_ids": ids, "expert_weights": torch.randint(-4, 9, (tokens, top_k), device=device) / 4}


def whole_layer(tokens, formats, device, dtype=torch.bfloat16, experts=6, top_k=3, hidden=288, inner=160):
    """Arguments of `moe` for which every stage is exact.

    g is whole, and its sums stay within 64 (six deviations), so gates saturate, h is whole and under 2^14, and the
    sums of y stay under 2^24.
    """
    gate_up_bias = torch.randint(-4, 5, (experts, 2 * inner), device=device).float()
    gate_up_bias[:, :inner] += 128
    down = small_integers((experts, hidden, inner), formats[1], device)
    return {
        "x": torch.randint(-1, 2, (tokens, hidden), device=device).to(dtype),
        "gate_up": small_integers((experts, 2 * inner, hidden), formats[0], device, most=1, steps=1),
        "down": like(down, tensor_scale=2.0 ** torch.randint(-7, -5, (experts, 1, 1), device=device)),
        "gate_up_bias": gate_up_bias,
        "down_bias": torch.randint(-99, 100, (experts, hidden), device=device).to(dtype),
        **random_routing(tokens, top_k, experts, device),
    }


def half_exact_layer(tokens, formats, device, dtype=torch.bfloat16, activations=None, saturated=False, experts=6):
    """Arguments of `moe` whose first multiplication is exact, with a deviation of 2 to 6. The second is Gaussian."""
    hidden, inner = 288, 160
    # A peak of 6 * 448 or 448, times a power of two, gives a scale that is a power of two.
    peak = 21 / 16 if activations == "nvfp4" else 7 / 4
    gate_up = small_integers((experts, 2 * inner, hidden), formats[0], device)
    gate_up_bias = torch.randint(-8, 9, (experts, 2 * inner), device=device) / 4
    gate_up_bias[:, :inner] += 64 * saturated
    return {
        "x": (torch.randint(-2, 3, (tokens, hidden), device=device) * peak / 2).to(dtype),
        "gate_up": like(gate_up, tensor_scale=2.0 ** torch.randint(-4, -2, (experts, 1, 1), device=device)),
        "down": random_weight((experts, hidden, inner), formats[1], device),
        "gate_up_bias": gate_up_bias,
        "down_bias": torch.randn(experts, hidden, device=device) * (64 if saturated else 4),
        "activations": activations,
        **random_routing(tokens, 3, experts, device),
    }


def prepared(call):
    return call | {name: bs.prepare(call[name], activations=call.get("activations")) for name in ("gate_up", "down")}
