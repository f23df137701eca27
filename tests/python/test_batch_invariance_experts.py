"""`batch_invariant=True` for `grouped_linear` and `moe`: no other row and no routing changes a row's bits."""

from functools import partial

import pytest
import torch
from grouped_oracle import (
    EVERY_WIDTH,
    FEW_ROWS,
    GroupedExpected,
    Groups,
    check_bits,
    pair_id,
)
from moe_oracle import ExpectedMoe, half_exact_layer, prepared, random_routing
from oracle import (
    FLOAT_TYPES,
    random_weight,
)
from test_batch_invariance import (
    CALM,
    IN_FP32,
    INVARIANT,
    POOL,
    batches,
    canonical,
    check_invariant,
    pairs,
    pool_of,
    rows_alone,
    sizes,
    suited,
    take,
    uneven_weight,
)

import blockscale as bs

arrangements = pytest.mark.parametrize("masked", [False, True], ids=["offsets", "counts"])
EXPERTS = len(EVERY_WIDTH)
BUSY = (1, 3, 4, 5, 10)  # The experts whose rows are compared.


def routings(device, masked):
    few = (*FEW_ROWS, *[0] * (EXPERTS - len(FEW_ROWS)))
    even = [[count] * EXPERTS for count in ((2, 70) if device == "cuda" else (2,))]
    crowded = [1500 if device == "cuda" else 40] * 2 + [0] * (EXPERTS - 2)
    return [Groups(counts, device, masked) for counts in (few, *even, crowded, *[EVERY_WIDTH] * (device == "cuda"))]


def check_groups(pool, w, masked, bias=None, each_algorithm=False, **keywords):
    """Returns `[expert, row of the pool, column]`, and the name of the algorithm that gave it."""
    device = w.device.type
    alone = {}
    for expert in BUSY:
        groups = Groups([int(other == expert) for other in range(EXPERTS)], device, masked, rows=1)
        results = []
        for row in range(POOL):
            x = take(pool, torch.full(groups.shape, row, device=device))
            results.append(
                canonical(bs.grouped_linear(x, w, bias, **groups.keywords, **keywords))[groups.slices[expert]]
            )
        alone[expert] = torch.cat(results)
        assert alone[expert][:CALM].isfinite().all()
    name = bs.algorithms(x, w, bias, **groups.keywords, **keywords)[0]

    for groups in routings(device, masked):
        for rows, hint in ((CALM, None), (POOL, None), (POOL, 500)):
            index = torch.randint(rows, groups.shape, device=device)
            x, call = groups.operand(take(pool, index)), groups.keywords | keywords | {"expected_rows": hint}
            has_others = each_algorithm and hint and groups.counts[0] == 0
            for algorithm in bs.algorithms(x, w, bias, **call) if has_others else [None]:
                y = canonical(bs.grouped_linear(x, w, bias, algorithm=algorithm, **call))
                got = torch.cat([y[groups.slices[expert]] for expert in BUSY])
                wanted = torch.cat([alone[expert][index[groups.slices[expert]]] for expert in BUSY])
                check_bits(got, wanted, f"{algorithm} with {w}, counts {groups.counts[:11]}, {hint=}")
    return torch.stack(list(alone.values())), name


@pairs
@arrangements
def test_groups(pair, masked, device):
    pool, q = pool_of(pair[0], 672, device), uneven_weight((EXPERTS, 72, 672), pair[1], device)
    bias = torch.randn(EXPERTS, 72, device=device)
    groups = Groups([POOL * (expert in BUSY) for expert in range(EXPERTS)], device, rows=POOL * len(BUSY))
    expected = GroupedExpected(take(pool, torch.arange(POOL, device=device).repeat(len(BUSY))), q, groups, bias)
    for w in (q, suited(q, pair[0])):
        y, name = check_groups(pool, w, masked, bias, each_algorithm=device == "cuda" and w is not q, **IN_FP32)
        calm = (torch.arange(len(BUSY) * POOL, device=device) % POOL < CALM)[:, None]
        groups.check(
            expected.is_close(y.flatten(0, 1), name.has_fp8_bounds) | ~calm, y.flatten(0, 1), expected.answer, name
        )


@pytest.mark.parametrize(
    ("kind", "format", "k", "keywords"),
    [
        (torch.bfloat16, "nvfp4", 8192, {"out_dtype": torch.float32}),
        (torch.bfloat16, "nvfp4", 672, {"activations": "nvfp4", "out_dtype": torch.float32}),
        (torch.bfloat16, "mxfp4", 672, {"activations": "mxfp8", "gate": "silu", "out_dtype": torch.float32}),
        (torch.float16, "fp8_128x128", 672, {"activations": "fp8_1x128", "gate": "silu", "out_format": "mxfp8"}),
        ("fp8_1x128", "fp8_128x128", 2048, {}),
        ("mxfp8", "mxfp8", 672, {"epilogue": torch.tanh, "out_dtype": torch.float32}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else str(value),
)
@arrangements
def test_groups_with_options(kind, format, k, keywords, masked, device):
    k = k if device == "cuda" else min(k, 1184)
    w = suited(uneven_weight((EXPERTS, 128, k), format, device), keywords.get("activations", kind))
    check_groups(pool_of(kind, k, device), w, masked, **keywords, **INVARIANT)


RECIPES = [(None, "mxfp4"), (None, "nvfp4"), ("mxfp8", "mxfp4"), ("fp8_1x128", "fp8_128x128"), ("nvfp4", "nvfp4")]
recipes = pytest.mark.parametrize("recipe", RECIPES, ids=pair_id)


class Layer:
    """A pool of tokens with their routing. Rounding to 16 bits hides most changes of order, so the pool is larger."""

    TOKENS = 4 * POOL

    def __init__(self, recipe, dtype, device, experts=6, hidden=1184, inner=320):
        self.x = torch.cat([pool_of(dtype, hidden, device) for _ in range(4)])
        self.routing = random_routing(self.TOKENS, 3, experts, device)
        self.routing["expert_weights"] += torch.rand_like(self.routing["expert_weights"])
        self.standard = {
            "gate_up": random_weight((experts, 2 * inner, hidden), recipe[1], device),
            "down": random_weight((experts, hidden, inner), recipe[1], device),
            "down_bias": torch.randn(experts, hidden, device=device),
            "activations": recipe[0],
        }

    def __call__(self, weights, index):
        routing = {name: tensor[index] for name, tensor in self.routing.items()}
        return bs.moe(self.x[index], **weights, **routing, **IN_FP32)


@recipes
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_moe(recipe, dtype, device):
    layer = Layer(recipe, dtype, device)
    counts = (2, 7, 40, 300, 2100) if device == "cuda" else (2, 7, 250)
    indices = [torch.randint(rows, (m,), device=device) for m in counts for rows in (1, CALM, layer.TOKENS)]
    for weights in (prepared(layer.standard), layer.standard)[: 2 if dtype == torch.bfloat16 else 1]:
        check_invariant(partial(layer, weights), indices, "moe", layer.TOKENS)


@recipes
@pytest.mark.parametrize("tokens", [1, 90])
def test_moe_is_right(recipe, tokens, device):
    call = half_exact_layer(tokens, (recipe[1],) * 2, device, activations=recipe[0], saturated=True)
    ExpectedMoe(call).check(bs.moe(**prepared(call), **INVARIANT))


def test_under_torch_compile(device):
    pool, w = pool_of(torch.bfloat16, 1184, device), bs.prepare(uneven_weight((200, 1184), "mxfp4", device))
    layer = Layer(RECIPES[2], torch.bfloat16, device)
    weights = prepared(layer.standard)

    def call(index):
        offsets = (torch.arange(7, device=device) > 2) * index.shape[0]
        results = [
            bs.linear(pool[index], w, **IN_FP32),
            bs.grouped_linear(pool[index], weights["gate_up"], offsets=offsets, activations="mxfp8", **IN_FP32),
            layer(weights, index),
        ]
        return torch.cat(results, 1)

    alone, compiled = rows_alone(call, device), torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for index in batches(sizes(device), device):
        check_bits(canonical(compiled(index)), alone[index], f"{len(index)} rows")
