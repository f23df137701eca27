"""With `batch_invariant=True` a row has the same bits alone and anywhere in any batch.

Each batch is drawn from a small pool of rows, and every row of its result is compared with that row's result alone.
"""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from grouped_oracle import (
    FEW_PAIRS,
    MAIN_PAIRS,
    check_bits,
    pair_id,
)
from oracle import (
    BLOCKS,
    FLOAT_TYPES,
    MX,
    Expected,
    inside_poison,
    layouts,
    like,
    quantized_activations,
    random_weight,
    raw,
)

import blockscale as bs
from blockscale._algorithms import read_tuning_file
from blockscale._tune import keep_winner

INVARIANT = {"batch_invariant": True}
IN_FP32 = INVARIANT | {"out_dtype": torch.float32}
CALM, POOL = 3, 9  # The first rows of a pool are Gaussian.
ROW_FORMATS = [format for format in bs.FORMATS if format != "fp8_128x128"]
PAIRS = [*MAIN_PAIRS, (torch.float32, "mxfp8"), ("mxfp4", "mxfp4"), ("fp8_1x128", "mxfp4"), ("nvfp4", "nvfp4")]
pairs = pytest.mark.parametrize("pair", PAIRS, ids=pair_id)
few_pairs = pytest.mark.parametrize("pair", FEW_PAIRS, ids=pair_id)


def pool_of(kind, k, device):
    """After the calm rows come those that could send their neighbours down another route."""
    x = torch.randn(POOL, k, device=device)
    x[3] *= 2.0**10
    x[4] *= 2.0**-10
    x[5, 40::200] *= 2.0**13
    x[6] *= 2.0 ** torch.randint(-14, 13, (k // 32,), device=device).repeat_interleave(32)
    x[6, 32:160] = 0
    if kind != "fp8_128x128":  # There the rows share their scales.
        x[7, 70], x[8, k - 1] = torch.nan, torch.inf
    return bs.quantize(x, kind) if kind in BLOCKS else x.to(kind)


def take(pool, index):
    if isinstance(pool, torch.Tensor):
        return pool[index]
    if pool.format == "fp8_128x128":
        scales = pool.scales.repeat(*index.shape[:-1], -(-index.shape[-1] // 128), 1)
    else:
        scales = raw(pool.scales)[index].view(pool.scales.dtype)
    return like(pool, data=raw(pool.data)[index], scales=scales)


def uneven_weight(shape, format, device):
    """Some rows have a block that cannot be folded, so that they and their neighbours take the exact routes."""
    q = random_weight(shape, format, device)
    if format in MX:
        raw(q.scales)[..., 70::150, 1] += 18
    return q


def sizes(device):
    return (2, 8, 9, 16, 17, 33, 64, 65, 128, 200, 257, 1100) if device == "cuda" else (2, 5, 17, 70)


def batches(counts, device):
    """For each size, calm rows only, and then any."""
    return [torch.randint(rows, (m,), device=device) for m in counts for rows in (CALM, POOL)]


def canonical(y):
    """A NaN's sign and payload do not count."""
    y = y.dequantize() if isinstance(y, bs.QuantizedTensor) else y
    return y.where(~y.isnan(), torch.nan)


def rows_alone(call, device, rows=POOL):
    """`call` takes the indices of a batch."""
    alone = torch.cat([canonical(call(index)) for index in torch.arange(rows, device=device)[:, None]])
    assert alone[:CALM].isfinite().all()
    return alone


def check_invariant(call, indices, note, rows=POOL):
    alone = rows_alone(call, indices[0].device, rows)
    for index in indices:
        check_bits(canonical(call(index)), alone[index], f"{note}, {list(index.shape)} of {int(index.max()) + 1} rows")
    return alone


def suited(q, kind):
    return bs.prepare(q, activations=kind if kind in BLOCKS else None)


def check_linear(pool, w, indices, bias=None, **keywords):
    """Returns the pool's results, and the name of the algorithm that gave them."""
    name = bs.algorithms(take(pool, indices[0][:1]), w, bias, **keywords)[0]
    return check_invariant(lambda index: bs.linear(take(pool, index), w, bias, **keywords), indices, f"{w}"), name


@pytest.mark.parametrize("format", bs.FORMATS)
@pytest.mark.parametrize("kind", [*FLOAT_TYPES, *bs.FORMATS], ids=str)
def test_every_pairing(kind, format, device):
    pool, q = pool_of(kind, 1184, device), uneven_weight((200, 1184), format, device)
    expected = Expected(pool, q, gaussian=False)
    for w in layouts(q).values():
        expected.check(*check_linear(pool, w, batches(sizes(device), device), **IN_FP32))


@pairs
@pytest.mark.parametrize(("n", "k"), [(256, 8192), (24, 36864), (4360, 384), (1, 160)])
def test_long_sums_and_wide_weights(pair, n, k, device):
    n = n if device == "cuda" else min(n, 256)
    pool, q = pool_of(pair[0], k, device), random_weight((n, k), pair[1], device)
    indices = batches((2, 17, 33, 128, 257, 3000) if device == "cuda" else (2, 17, 33), device)
    expected = Expected(pool, q, gaussian=False)
    for out_dtype in FLOAT_TYPES if device == "cuda" else (torch.float32,):
        y, name = check_linear(pool, suited(q, pair[0]), indices, alpha=2.0**-12, out_dtype=out_dtype, **INVARIANT)
        if out_dtype == torch.float32:
            expected.check(y * 2.0**12, name)


@pairs
@pytest.mark.parametrize("k", [640, 8192])
def test_gaussian_data_meets_the_tighter_bounds(pair, k, device):
    x, q = torch.randn(70, k, device=device), random_weight((136, k), pair[1], device)
    x = bs.quantize(x, pair[0]) if pair[0] in BLOCKS else x.to(pair[0])
    y, name, expected = bs.linear(x, q, **IN_FP32), bs.algorithms(x, q, **IN_FP32)[0], Expected(x, q)
    expected.check(y, name)
    assert expected.relative_error(y) < (1e-3 if name.has_fp8_bounds else 1e-4)


@pairs
@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_algorithm(pair, out_dtype, device):
    """A GPU lists others for each size, so all must agree. The CPU lists the same ones, each with its own bits."""
    pool, w = pool_of(pair[0], 1184, device), suited(uneven_weight((200, 1184), pair[1], device), pair[0])
    keywords, alone = INVARIANT | {"out_dtype": out_dtype}, {}

    def call(index, name):
        return bs.linear(take(pool, index), w, algorithm=name, **keywords)

    for index in [torch.randint(POOL, (m,), device=device) for m in ((1, 16, 300) if device == "cuda" else (5, 70))]:
        for name in bs.algorithms(take(pool, index), w, **keywords):
            key = name if device == "cpu" else None
            if key not in alone:
                alone[key] = rows_alone(partial(call, name=key), device)
            check_bits(canonical(call(index, name)), alone[key][index], f"{name} for {len(index)} rows")


@few_pairs
def test_tuning_changes_no_bit(pair, device, tmp_path):
    """Each size can have a winner of its own, and so can the same call without `batch_invariant`."""
    pool, w = pool_of(pair[0], 1184, device), suited(random_weight((72, 1184), pair[1], device), pair[0])
    index = torch.randint(POOL, (33,), device=device)
    x = take(pool, index)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("BLOCKSCALE_CACHE", str(tmp_path))
            read_tuning_file()
            for keywords in ({"out_dtype": torch.float32}, IN_FP32):
                names = bs.algorithms(x, w, **keywords)
                for name in names[:: -(-len(names) // 6)]:
                    keep_winner({name: 1.0}, x, w, **keywords)
                    check_linear(pool, w, [index], **IN_FP32)
            if pair is FEW_PAIRS[0]:
                assert bs.tune(x, w, **IN_FP32) in bs.algorithms(x, w, **IN_FP32)
                check_linear(pool, w, [index], **IN_FP32)
    finally:
        read_tuning_file()


@pytest.mark.parametrize("activations", ROW_FORMATS)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_128x128"])
def test_x_quantized_on_the_way(activations, format, device):
    pool, q = pool_of(torch.bfloat16, 1184, device), uneven_weight((200, 1184), format, device)
    for scale in (None, 0.75):
        keywords = IN_FP32 | {"activations": activations, "activation_scale": scale}
        y, name = check_linear(pool, suited(q, activations), batches(sizes(device), device), **keywords)
        Expected(quantized_activations(pool, activations, scale), q, gaussian=False).check(y, name)


def test_blocks_that_span_rows_are_refused(device):
    x, q = pool_of(torch.bfloat16, 256, device), random_weight((8, 256), "mxfp4", device)
    with pytest.raises(ValueError, match="fp8_128x128"):
        bs.linear(x, q, activations="fp8_128x128", **INVARIANT)


@pytest.mark.parametrize("kind", [torch.bfloat16, "nvfp4"], ids=str)
def test_approximate(kind, device):
    """By default only many rows are rounded to FP8."""
    n = 4096 if device == "cuda" else 64
    pool, w = pool_of(kind, 2048, device), bs.prepare(random_weight((n, 2048), "nvfp4", device))
    check_linear(pool, w, batches((16, 2048) if device == "cuda" else (70,), device), approximate=True, **IN_FP32)


ENDINGS = {
    "alpha and bias": {"alpha": 0.37, "out_dtype": torch.float32},
    "usual epilogue": {"epilogue": lambda y, residual: F.gelu(y) + residual, "out_dtype": torch.bfloat16},
    "any epilogue": {"epilogue": lambda y, other: torch.tanh(y) * other + y / 3, "out_dtype": torch.float32},
    "gate": {"gate": "silu", "out_dtype": torch.float32},
    "quantized": {"out_format": "nvfp4", "out_scale": 0.3},
    "gated and quantized": {"gate": "gpt_oss", "out_format": "fp8_1x128"},
}


@pairs
@pytest.mark.parametrize("ending", ENDINGS)
def test_endings(pair, ending, device):
    pool, q = pool_of(pair[0], 1184, device), uneven_weight((256, 1184), pair[1], device)
    q = like(q, tensor_scale=torch.rand(256, 1, device=device) + 0.5)
    w, bias, keywords = suited(q, pair[0]), torch.randn(256, device=device), ENDINGS[ending] | INVARIANT
    residual = torch.randn(POOL, 256, device=device, dtype=torch.bfloat16)

    def call(index):
        aux = (residual[index],) if "epilogue" in keywords else ()
        return bs.linear(take(pool, index), w, bias, aux=aux, **keywords)

    check_invariant(call, batches(sizes(device), device), ending)


def placed(x, **where):
    if isinstance(x, torch.Tensor):
        return inside_poison(x, **where)
    return like(x, data=inside_poison(x.data, **where), scales=inside_poison(x.scales, **where))


@pairs
@pytest.mark.parametrize("out_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strides_and_leading_axes(pair, out_dtype, device):
    pool, q = pool_of(pair[0], 1184, device), uneven_weight((200, 1184), pair[1], device)
    keywords, bias = INVARIANT | {"out_dtype": out_dtype}, torch.randn(200, device=device)
    for w in (q, suited(q, pair[0])):
        alone = rows_alone(lambda index: bs.linear(take(pool, index), w, bias, **keywords), device)  # noqa: B023
        for shape in [(1,), (7,), (4, 8), (2, 70)]:
            index = torch.randint(POOL, shape, device=device)
            for before, after, transposed in [(0, 16, False), (1, 2, False), (0, 0, True)]:
                where = {"before": before, "after": after, "transposed": transposed}
                out = placed(torch.zeros(*shape, 200, device=device, dtype=out_dtype), **where)
                bs.linear(placed(take(pool, index), **where), w, bias, out=out, **keywords)
                check_bits(canonical(out), alone[index], f"{shape} by {w}, {where}")


@few_pairs
def test_a_batch_of_weights(pair, device):
    pool, w = pool_of(pair[0], 1184, device), suited(uneven_weight((3, 136, 1184), pair[1], device), pair[0])
    check_invariant(
        lambda index: bs.linear(take(pool, index), w, **IN_FP32).transpose(0, 1),
        batches(sizes(device), device),
        "batch",
    )


def test_a_call_that_wants_a_gradient(device):
    pool, w = pool_of(torch.float32, 1184, device), bs.prepare(random_weight((200, 1184), "nvfp4", device))
    alone = rows_alone(lambda index: bs.linear(pool[index], w, **INVARIANT), device)
    for index in batches(sizes(device), device):
        y = bs.linear(pool[index].requires_grad_(), w, **INVARIANT)
        check_bits(canonical(y.detach()), alone[index], f"{len(index)} rows")
