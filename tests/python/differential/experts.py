"""Cases of `moe` and `grouped_wgrad`."""

import torch
from grouped_oracle import GROUP_FORMATS, GroupedExpected, WgradExpected
from moe_oracle import GATES, LIMITS, ExpectedMoe, sorted_pairs
from oracle import BLOCKS, FLOAT_TYPES, like, upload

import blockscale as bs

from .checks import Interval
from .data import ANY, ORDINARY, Data, k_step
from .draw import MOST_ELEMENTS
from .endings import draw_gate
from .linear import activated, draw_dtype, draw_formats


def grouped_wgrad(case):
    draw, format = case.draw, case.draw.pick("mxfp8", "fp8_1x128")
    m, n = draw.rows(), draw.size(200, 1100)
    groups = case.column_groups(case.experts(MOST_ELEMENTS // (8 * m * n + 1)), format)
    data = Data(draw, draw.weighted(ANY), groups.cols)
    data.spread_exponents((format,), format)
    draw.note(format=format, sizes=(m, n, groups.cols), data=data.kind)
    offsets, plain, placed = case.buffers.indices("offsets", groups.index), [], []
    for role, rows in (("x", m), ("w", n)):
        scale, _ = data.tensor_scale(f"{role}.scale", role, (rows, groups.cols), format)
        plain.append(data.operand(role, (rows, groups.cols), format, scale))
        layout = draw.pick("linear", "swizzled", "swizzled_spaced_k")
        draw.note(**{f"{role}.layout": layout})
        placed.append(case.buffers.operand(role, groups.operand(plain[-1], layout), offsets))
    if any(q.offsets is not None for q in placed) and draw.chance(0.5):
        offsets = None
    dtype = draw.pick(*FLOAT_TYPES)
    output = case.output((len(groups.lengths), m, n), dtype, torch.bfloat16)
    y = case.call(bs.grouped_wgrad, *placed, offsets=offsets, **output)

    expected = WgradExpected(*plain, groups, gaussian=data.is_gaussian)
    case.checks.floats(y, Interval(expected.answer, expected.bound(y.is_cuda) * (not data.is_exact)), dtype)


def _routing(draw, tokens, top_k, experts):
    """The ids, on the CPU, are skewed and repeat. Those that are no expert's have a weight of NaN."""
    generator = torch.Generator().manual_seed(draw.between(0, 2**32))
    ids = (torch.rand(tokens, top_k, generator=generator) ** draw.pick(1, 2, 8) * experts).long()
    for stranger in (-1, experts, -(2**31), draw.pick(2**31 - 1, 2**32)) if draw.chance(0.5) else ():
        ids.view(-1)[draw.between(0, 20) :: draw.between(3, 30)] = stranger
    is_stranger = upload((ids < 0) | (ids >= experts), draw.device)
    weights = draw.normal((tokens, top_k)).masked_fill(is_stranger, torch.nan).to(draw.pick(*FLOAT_TYPES))
    return {"expert_ids": ids if (ids == 2**32).any() else ids.int(), "expert_weights": weights}


def _quantized_h(call, gate):
    """Rounding to a format has no useful slope, so g is exact, and h is what the gated quantizer makes of it."""
    x, format, top_k = call["x"], call["activations"], call["expert_ids"].shape[1]
    groups, places = sorted_pairs(call["expert_ids"], call["down"].shape[0], x.device)
    first, second = (call[f"{name}_activation_scale"] for name in ("gate_up", "down"))
    first, second = (groups.by_row(s) if isinstance(s, torch.Tensor) and s.dim() else s for s in (first, second))
    rows = activated(x[places // max(top_k, 1)], format, first)
    g = GroupedExpected(rows, call["gate_up"], groups, call["gate_up_bias"]).answer.float().to(x.dtype)
    if format == "nvfp4" and second is None and len(g):  # Each row derives its own, as a group of one row does.
        own = torch.arange(len(g) + 1, device=x.device)
        second = bs.quantize(g, format, offsets=own, **gate).tensor_scale[:, 0]
    return bs.quantize(g, format, tensor_scale=second, **gate)


def moe(case):
    draw, buffers = case.draw, case.buffers
    activations, format = draw_formats(draw, GROUP_FORMATS)
    activations = activations if draw.chance(0.7) else None
    formats = {"gate_up": format, "down": draw.pick(format, format, draw.pick(*BLOCKS))}
    tokens, top_k, dtype = draw.size(draw.pick(4, 30, 100), 300), draw.pick(1, 2, 2, 3, 4, 8), draw_dtype(draw)
    hidden = draw.size(400, 2100, k_step(activations, format))
    inner = draw.size(200, 800, k_step(activations, formats["down"]))
    experts = case.experts(MOST_ELEMENTS // (8 * hidden * inner + 1))
    data = Data(draw, "integers" if activations else draw.weighted(ORDINARY), hidden)
    # A clamp tells NaN from an infinity, and the contract does not.
    gate = draw_gate(draw, [gate for gate in GATES if not (LIMITS[gate] and data.kind == "non-finite")])
    draw.note(x=dtype, activations=activations, **formats, data=data.kind)
    draw.note(tokens=tokens, top_k=top_k, experts=experts, hidden=hidden, inner=inner)

    call = {"x": data.operand("x", (tokens, hidden), dtype, None, activations), "activations": activations, **gate}
    call |= _routing(draw, tokens, top_k, experts)
    second = Data(draw, "gaussian" if data.is_exact else data.kind, inner)
    for name, source, shape in (("gate_up", data, (2 * inner, hidden)), ("down", second, (hidden, inner))):
        scale, _ = source.tensor_scale(f"{name}.scale", "w", (experts, *shape), formats[name])
        call[name] = source.operand("w", (experts, *shape), formats[name], scale)
        if source.is_exact:  # So that g meets the curved part of the gate, and h fits fp16.
            size = 2.0 ** (source.exponents["w"] - 2)
            call[name] = like(call[name], tensor_scale=size * (1 if scale is None else scale))
        bias = source.addend(draw.pick((experts, shape[0]), shape[:1])) if draw.chance(0.5) else None
        divisor = None
        if activations and draw.chance(0.5):
            divisor = source.factor(draw.pick(None, (), (experts,)), -4 * (activations == "nvfp4"), source.is_exact)
        call |= {f"{name}_bias": bias, f"{name}_activation_scale": divisor}
        draw.note(**{f"{name}_bias": bias is not None, f"{name}_activation_scale": divisor is not None})

    placed = {name: case.weight(name, call[name], activations) for name in formats}
    placed["expert_ids"] = buffers.indices("expert_ids", call["expert_ids"])
    placed |= {name: buffers.input(name, value) for name, value in call.items() if name not in placed}
    out_dtype = draw.pick(dtype, torch.float32, draw_dtype(draw))
    placed |= case.output((tokens, hidden), out_dtype, dtype)
    placed["batch_invariant"] = draw.chance(0.15)
    draw.note(batch_invariant=placed["batch_invariant"])
    if draw.chance(0.5):
        placed["workspace"] = buffers.workspace(bs.moe_workspace_bytes(**placed))
    y = case.call(bs.moe, **placed)

    if hidden and inner:
        expected = ExpectedMoe(call, int(data.is_exact), _quantized_h(call, gate) if activations else None)
    else:  # Only the second bias is left.
        h = call["x"].new_zeros(len(sorted_pairs(call["expert_ids"], experts)[1]), inner)
        expected = ExpectedMoe(call | {"activations": None}, h=h)
    case.checks.floats(y, Interval(expected.answer, expected.radius), out_dtype)
