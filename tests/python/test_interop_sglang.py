"""SGLang's entry points keep their layouts, rounding and return order."""

from itertools import accumulate

import pytest
import torch
from interop_oracle import (
    E4M3,
    FP4,
    FP8,
    Handed,
    decode,
    encode,
    grouped_rows,
    nibbles,
    refused,
    same,
    uneven,
    unswizzle,
)
from oracle import raw, small_integers, swizzle, values

from blockscale.interop import sglang

COUNTS = [3, 0, 130, 5]


def check_recipe(x, g, data, scales):
    """`scales` are linear. Only a value within 2^-20 of a tie may go either way, as with approximate reciprocals."""

    def check(got, exact, kind):
        low, high = (encode(exact * (1 + step), kind) for step in (-(2**-20), 2**-20))
        assert ((got == low) | (got == high)).all()

    blocks = x.cpu().double().unflatten(-1, (-1, 16))
    check(scales, float(g) * blocks.abs().amax(-1) / 6, FP8)
    scale = decode(scales, FP8)[..., None]
    codes = nibbles(data).unflatten(-1, (-1, 16))
    check(codes, torch.where(scale > 0, blocks * float(g) / scale, 0), FP4)


def activation(x):
    gate, up = x.double().chunk(2, -1)
    return (gate * gate.sigmoid() * up).to(x.dtype)


def routing(counts, device):
    """Where each expert's rows start, and its rows of scales. Both are `[E + 1]`."""
    padded = [-(-count // 128) * 128 for count in counts]
    return [torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device) for sizes in (counts, padded)]


def group_params(counts, n, k, device):
    offsets, scale_offsets = routing(counts, device)
    return {
        "ab_strides": torch.full((len(counts),), k, device=device),
        "c_strides": torch.full((len(counts),), n, device=device),
        "problem_sizes": torch.tensor([[count, n, k] for count in counts], dtype=torch.int32, device=device),
        "expert_offsets": offsets[:-1].clone(),
        "blockscale_offsets": scale_offsets[:-1].clone(),
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(80,), (0, 64), (130, 80), (2, 3, 2, 64)])
def test_quantizer(device, shape, dtype):
    x, g = uneven(*shape, dtype=dtype), torch.tensor(173.3)
    data, scales = sglang.scaled_fp4_quant(x.to(device), g.to(device))
    rows, k = x.numel() // shape[-1], shape[-1]
    assert (data.dtype, data.shape) == (torch.uint8, (rows, k // 2))
    linear = unswizzle(scales, rows, k // 16)
    check_recipe(x.view(rows, k), g, data, linear)
    same(scales, swizzle(linear).view(E4M3))


def test_ties_go_to_even_and_scales_have_no_floor(device):
    x = torch.zeros(5, 16)
    x[0, :8] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5]) / 2
    x[1, 0], x[2, 0], x[3] = 3 * 2**-9, 2**-14, 3000
    data, scales = sglang.scaled_fp4_quant(x.bfloat16().to(device), torch.tensor([2.0], device=device))
    assert unswizzle(scales, 5, 1).flatten().tolist() == [0x38, 0x01, 0x00, 0x7E, 0x00]
    assert nibbles(data)[0, :8].tolist() == [7, 0, 2, 2, 4, 4, 6, 14]
    assert nibbles(data)[1:, 0].tolist() == [7, 0, 7, 0]


def test_suggested_scale_uses_the_whole_range(device):
    x = torch.tensor([[1.0, -4.0] * 8], dtype=torch.bfloat16, device=device)
    g = sglang.suggest_nvfp4_global_scale(x)
    same(g, torch.tensor(672.0))
    assert unswizzle(sglang.scaled_fp4_quant(x, g)[1], 1, 1).item() == 0x7E


@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("is_gated", [False, True])
def test_packed_quantizers(device, is_gated, gathers):
    k, topk, total = 80, 2, sum(COUNTS)
    x = uneven(total // topk if gathers else total, 2 * k if is_gated else k)
    rows = torch.randperm(total).int() // topk
    g = torch.tensor([300.7, 1.0, 55.1, 1234.5])
    offsets, scale_offsets = routing(COUNTS, device)
    function = sglang.silu_and_mul_scaled_fp4_experts_quant_packed if is_gated else sglang.scaled_fp4_experts_quant
    gather = rows.to(device) if gathers else None
    data, scales = function(x.to(device), g.to(device), offsets, scale_offsets, topk, gather)
    assert (data.dtype, data.shape) == (torch.uint8, (total, k // 2))
    assert (scales.dtype, scales.shape) == (E4M3, (65536 * topk, 8))
    x = activation(x) if is_gated else x
    parts = zip((x[rows] if gathers else x).split(COUNTS), data.split(COUNTS), strict=True)
    for expert, (part, codes) in enumerate(parts):
        check_recipe(part, g[expert], codes, unswizzle(scales[int(scale_offsets[expert]) :], len(part), k // 16))


def test_scale_buffer_follows_the_environment_but_always_fits(monkeypatch):
    x, g = uneven(sum(COUNTS), 64), torch.ones(4)
    for limit, rows in ((1000, 2000), (70, 640)):
        monkeypatch.setenv("MODELOPT_MAX_TOKENS_PER_EXPERT", str(limit))
        assert sglang.scaled_fp4_experts_quant(x, g, *routing(COUNTS, "cpu"), 2)[1].shape == (rows, 4)


@pytest.mark.parametrize("is_gated", [False, True])
def test_masked_quantizers(device, is_gated):
    m, k, g = 130, 80, torch.tensor([300.7, 1.0, 55.1, 1234.5])
    x = uneven(4, m, 2 * k if is_gated else k)
    for matrix, count in zip(x, COUNTS, strict=True):
        matrix[count:] = torch.nan
    function = sglang.silu_and_mul_scaled_fp4_grouped_quant if is_gated else sglang.scaled_fp4_grouped_quant
    data, scales = function(x.to(device), g.to(device), torch.tensor(COUNTS, dtype=torch.int32, device=device))
    assert (data.dtype, data.shape, data.stride()) == (torch.uint8, (m, k // 2, 4), (k // 2, 1, m * k // 2))
    assert (scales.dtype, scales.shape, scales.stride()) == (E4M3, (32, 4, 2, 4, 2, 4), (16, 4, 1024, 1, 512, 2048))
    x = activation(x) if is_gated else x
    for index, count in enumerate(COUNTS):
        r, c = torch.arange(count)[:, None], torch.arange(k // 16)
        linear = raw(scales).cpu()[r % 32, r // 32 % 4, r // 128, c % 4, c // 4, index]
        check_recipe(x[index, :count], g[index], data[:count, :, index], linear)


@pytest.mark.parametrize(("m", "dtype"), [(0, torch.bfloat16), (1, torch.float16), (133, torch.bfloat16)])
def test_nvfp4_product(device, m, dtype):
    a, b = (small_integers((rows, 80), "nvfp4", device) for rows in (m, 136))
    a_scales, b_scales = (swizzle(q.scales, 0xFF).view(E4M3) for q in (a, b))
    y = sglang.cutlass_scaled_fp4_mm(a.data, b.data, a_scales, b_scales, torch.tensor(0.25, device=device), dtype)
    same(y, (0.25 * values(a) @ values(b).T).to(dtype))


@pytest.mark.parametrize("spare_tiles", [0, 9])
@pytest.mark.parametrize("counts", [COUNTS, [0, 128, 0, 0]])
def test_grouped_product(device, counts, spare_tiles):
    n, k, total = 136, 80, sum(counts)
    a, b = small_integers((total + 2, k), "nvfp4", device), small_integers((4, n, k), "nvfp4", device)
    offsets, scale_offsets = (bounds.tolist() for bounds in routing(counts, "cpu"))
    tiles = [row // 128 for row in scale_offsets]
    a_scales = grouped_rows(a.scales, offsets, tiles, tiles[-1] + spare_tiles).view(E4M3)
    alphas = torch.tensor([0.5, 3, -1, 2], device=device)
    params = group_params(counts, n, k, device)
    y = sglang.cutlass_fp4_group_mm(a.data, b.data, a_scales, swizzle(b.scales, 0xFF), alphas, torch.float16, params)
    assert y.shape == (total + 2, n)
    parts = zip(alphas, values(a)[:total].split(counts), values(b), strict=True)
    same(y[:total], torch.cat([alpha * x @ w.T for alpha, x, w in parts]).half())


def test_groups_may_lie_apart(device):
    n, k, counts, starts, scale_starts = 136, 256, [3, 0, 130, 5], [2, 9, 9, 150], [256, 384, 520, 1024]
    a, b = small_integers((160, k), "nvfp4", device), small_integers((4, n, k), "nvfp4", device)
    a_scales = torch.full((1200, k // 16), 0xFF, dtype=torch.uint8, device=device)
    for count, start, scale_start in zip(counts, starts, scale_starts, strict=True):
        if count:
            tiles = swizzle(a.scales[start : start + count], 0xFF).view(-1, k // 16)
            a_scales[scale_start : scale_start + len(tiles)] = tiles
    bounds = {"expert_offsets": starts, "blockscale_offsets": scale_starts}
    params = group_params(counts, n, k, device) | {name: torch.tensor(v, device=device) for name, v in bounds.items()}
    alphas = torch.ones(4, device=device)
    y = sglang.cutlass_fp4_group_mm(a.data, b.data, a_scales, swizzle(b.scales), alphas, torch.float16, params)
    for count, start, w in zip(counts, starts, values(b), strict=True):
        same(y[start : start + count], (values(a)[start : start + count] @ w.T).half())


def test_quantizer_puts_scales_where_it_is_told(device):
    x, g = uneven(sum(COUNTS), 128).to(device), torch.ones(4, device=device)
    offsets, packed = routing(COUNTS, device)
    spread = 3 * packed + 128
    (data, scales), (same_data, moved) = (
        sglang.scaled_fp4_experts_quant(x, g, offsets, s, 1) for s in (packed, spread)
    )
    same(same_data, data)
    for start, end, to in zip(packed.tolist(), packed[1:].tolist(), spread.tolist(), strict=False):
        same(moved.view(torch.uint8)[to : to + end - start], scales.view(torch.uint8)[start:end])


@pytest.mark.parametrize(("m", "n", "k"), [(0, 128, 128), (1, 256, 384), (133, 384, 256), (5, 192, 144)])
def test_blockwise_product(device, m, n, k):
    a, b = small_integers((m, k), "fp8_1x128", device), small_integers((n, k), "fp8_128x128", device, steps=4)
    y = sglang.fp8_blockwise_scaled_mm(a.data, b.data.T, a.scales.T.contiguous().T, b.scales.T, torch.bfloat16)
    same(y, (values(a) @ values(b).T).bfloat16())


def test_weights_are_not_copied():
    x, g = uneven(sum(COUNTS), 128), torch.ones(4)
    a, a_scales = sglang.scaled_fp4_experts_quant(x, g, *routing(COUNTS, "cpu"), 1)
    experts, w = small_integers((4, 128, 128), "nvfp4", "cpu"), small_integers((128, 128), "fp8_128x128", "cpu")
    b, b_scales = experts.data, swizzle(experts.scales).view(E4M3)
    with Handed() as handed:
        sglang.cutlass_fp4_group_mm(a, b, a_scales, b_scales, g, x.dtype, group_params(COUNTS, 128, 128, "cpu"))
        sglang.cutlass_scaled_fp4_mm(a[:3], b[1], a_scales[:128], b_scales[1], g[0], x.dtype)
        sglang.fp8_blockwise_scaled_mm(x.to(E4M3), w.data.T, torch.ones(len(x), 1), w.scales.T, x.dtype)
    assert {tensor.data_ptr() for tensor in (b, b_scales, b[1], b_scales[1], w.data, w.scales)} <= handed.addresses


def layers(device):
    """Every entry point, as a function of x and its routing, and two sets of arguments for that."""
    n, k = 128, 128
    w, blockwise = small_integers((4, n, k), "nvfp4", device), small_integers((n, k), "fp8_128x128", device)
    w_data, w_scales, b, b_scales = w.data, swizzle(w.scales).view(E4M3), blockwise.data.T, blockwise.scales.T
    g = torch.tensor([30.7, 1.0, 55.1, 123.5], device=device)

    def layer(x, offsets, scale_offsets, sizes, rows):
        sglang.prewarm_nvfp4_jit_modules(include_expert_quant=True, include_blockwise_moe=True)
        params = {"problem_sizes": sizes, "expert_offsets": offsets[:-1], "blockscale_offsets": scale_offsets[:-1]}
        both, results = torch.cat((x, x), -1), []
        for data, scales in (
            sglang.scaled_fp4_experts_quant(x, g, offsets, scale_offsets, 1, rows),
            sglang.silu_and_mul_scaled_fp4_experts_quant_packed(both, g, offsets, scale_offsets, 1),
        ):
            results.append(sglang.cutlass_fp4_group_mm(data, w_data, scales, w_scales, g, x.dtype, params))
        data, scales = sglang.scaled_fp4_quant(x, g[0])
        results.append(sglang.cutlass_scaled_fp4_mm(data, w_data[1], scales, w_scales[1], g[2], x.dtype))
        results.append(sglang.fp8_blockwise_scaled_mm(x.to(E4M3), b, x[:, :1].float(), b_scales, x.dtype))
        results += sglang.scaled_fp4_grouped_quant(x[None], g[:1], offsets[-1:])
        return *results, *sglang.silu_and_mul_scaled_fp4_grouped_quant(both[None], g[:1], offsets[-1:])

    def arguments(counts):
        sizes = group_params(counts, n, k, device)["problem_sizes"]
        rows = torch.randperm(sum(counts), device=device)
        return uneven(sum(counts), k).to(device), *routing(counts, device), sizes, rows

    return layer, arguments


def test_one_graph_serves_every_batch():
    layer, arguments = layers("cpu")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for counts in ([3, 0, 130, 5], [70, 71, 2, 7]):
            given = arguments(counts)
            for got, wanted in zip(compiled(*given), layer(*given), strict=True):
                same(got, wanted)


@pytest.mark.gpu
def test_a_captured_graph_follows_its_routing():
    layer, arguments = layers("cuda")
    given, graph = arguments([3, 0, 130, 5]), torch.cuda.CUDAGraph()
    layer(*given)
    with torch.cuda.graph(graph):
        results = layer(*given)
    for tensor, other in zip(given, arguments([0, 129, 8, 1]), strict=True):
        tensor.copy_(other)
    graph.replay()
    for got, wanted in zip(results, layer(*given), strict=True):
        same(got, wanted)


def test_errors_name_the_entry_point_and_its_argument():
    x, g, half = uneven(138, 64), torch.ones(4), torch.float16
    offsets, scale_offsets = routing(COUNTS, "cpu")
    a, scales = sglang.scaled_fp4_quant(x, g[0])
    refused(ValueError, "input must have a K that is a multiple of 16", sglang.scaled_fp4_quant, x[:, :24], g[0])
    refused(ValueError, "input_global_scale must hold 1 value,", sglang.scaled_fp4_quant, x, g)
    refused(TypeError, "input_global_scale must be float32", sglang.scaled_fp4_quant, x, g[0].half())
    refused(TypeError, "input must be bfloat16", sglang.scaled_fp4_quant, x.double(), g[0])

    mm = sglang.cutlass_scaled_fp4_mm
    refused(ValueError, "block_scale_b must be 1024 contiguous", mm, a, a, scales, scales[:138], g[0], half)
    refused(TypeError, "block_scale_a must be", mm, a, a, scales.view(torch.float8_e8m0fnu), scales, g[0], half)
    refused(ValueError, "alpha must not require", mm, a, a, scales, scales, torch.ones(1, requires_grad=True), half)
    refused(TypeError, "out_dtype must be", mm, a, a, scales, scales, g[0], torch.float64)

    packed = sglang.scaled_fp4_experts_quant
    refused(ValueError, "blockscale_offsets must leave each group whole tiles", packed, x, g, offsets, offsets, 1)
    refused(ValueError, "expert_map must have shape [276]", packed, x, g, offsets, scale_offsets, 2, offsets)
    refused(ValueError, "expert_offsets must be from 0 to 100", packed, x[:100], g, offsets, scale_offsets, 1)
    refused(ValueError, "mask must be from 0 to 138", sglang.scaled_fp4_grouped_quant, x[None], g[0], offsets[-1:] + 1)
    refused(TypeError, "mask must be a tensor", sglang.scaled_fp4_grouped_quant, x[None], g[0], None)

    a, a_scales = packed(x, g, offsets, scale_offsets, 1)
    b, params = small_integers((4, 128, 64), "nvfp4", "cpu"), group_params(COUNTS, 128, 64, "cpu")
    for message, given_scales, changes in (
        ("blockscale_offsets must keep each group within the 1536 scales", a_scales[:384], {}),
        ("expert_offsets must have shape [4]", a_scales, {"expert_offsets": offsets}),
        ("blockscale_offsets must leave each group whole tiles", a_scales, {"blockscale_offsets": offsets[:-1]}),
        ("blockscale_offsets must start each", a_scales, {"blockscale_offsets": scale_offsets + 4}),
        ("expert_offsets must start groups that follow", a_scales, {"expert_offsets": torch.tensor([0, 4, 4, 133])}),
        ("problem_sizes must have an N of 128", a_scales, {"problem_sizes": params["problem_sizes"] // 2}),
    ):
        operands = a, b.data, given_scales, swizzle(b.scales)
        refused(ValueError, message, sglang.cutlass_fp4_group_mm, *operands, g, half, params | changes)

    w, blockwise = small_integers((256, 384), "fp8_128x128", "cpu"), sglang.fp8_blockwise_scaled_mm
    ones = torch.ones(256, 3)
    refused(ValueError, "scales_b.T must have shape [2, 3]", blockwise, w.data, w.data.T, ones, w.scales, half)
    refused(TypeError, "scales_a must be float32", blockwise, w.data, w.data.T, ones.double(), w.scales.T, half)
    refused(TypeError, "mat_a must be", blockwise, w.data.view(torch.float8_e5m2), w.data.T, ones, w.scales.T, half)
