"""Launches each kernel family on small ragged problems. Usage, for each tool of compute-sanitizer:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python tests/python/sanitize.py [PART ...]

With no part it runs them all, and `--help` lists them. Leave `bad_routing` out under initcheck, as bad routing may
leave unwritten what is read later.

Operands are made, and most results checked, on the CPU, so that the tools watch little but our kernels. Outputs are
filled beforehand, because initcheck does not see what TMA stores. They have no guards, which would hide a stray access.
"""

import argparse
import re
from itertools import product

import torch
from grouped_oracle import (
    FEW_PAIRS,
    ROW_LAYOUTS,
    ColumnGroups,
    GroupedExpected,
    Groups,
    WgradExpected,
    all_ones,
    bad_routing,
    bad_wgrad_offsets,
    exact_operands,
    gaussian,
    poison,
)
from moe_oracle import ExpectedMoe, half_exact_layer, prepared
from oracle import (
    BLOCKS,
    Expected,
    check_equal,
    integers_for_every_route,
    like,
    ones,
    quantized_activations,
    random_weight,
    raw,
    values,
)
from test_endings import GATES, Call, GroupedCall, assert_close, assert_same_bytes, gelu_and_residual
from torch import bfloat16, float16, float32

import blockscale as bs

FP8_PAIRS = [
    ("fp8_1x128", "fp8_128x128"),
    ("fp8_1x128", "mxfp4"),
    ("mxfp8", "mxfp8"),
    ("mxfp4", "mxfp4"),
    ("mxfp8", "fp8_1x128"),
]


def words_of(name):
    family, _, *words = name.split("_") if "_" in name else (name, "")
    return family, frozenset(word.rstrip("0123456789") for word in words)


class Launcher:
    """Runs calls whose arguments are on the CPU, with the algorithms of some families."""

    def __init__(self, device, families):
        self.device, self.families, self.names = device, families, []

    def moved(self, value):
        if isinstance(value, dict):
            return {name: self.moved(item) for name, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self.moved, value))
        return value.to(self.device, copy=True) if isinstance(value, (torch.Tensor, bs.QuantizedTensor)) else value

    def _choose(self, names):
        """The best of each way of sharing a tile, for narrow and for wide tiles, and one in half an SM."""
        if self.device == "cpu":
            return names[:1]
        kinds = {}
        for name in names:
            family, words = words_of(name)
            if family in self.families:
                is_wide = bool(re.match(r"\w+?_(96|\d{3})x", name))
                kinds.setdefault((family, is_wide, words - {"half"}), name)
                kinds.setdefault((family, "half" in words), name)
        return list(dict.fromkeys(kinds.values()))

    def results(self, x, q, bias=None, prepares=True, most=None, **keywords):
        """Yields each algorithm's name and result."""
        hint = keywords.get("activations") or getattr(x, "format", None)
        x, w, bias = self.moved((x, q, bias))
        w = bs.prepare(w, activations=hint) if prepares else w
        call = bs.grouped_linear if {"offsets", "counts"} & set(keywords) else bs.linear
        for name in self._choose(bs.algorithms(x, w, bias, **self.moved(keywords)))[:most]:
            self.names.append(name)
            yield name, call(x, w, bias, algorithm=name, **self.moved(keywords)).to("cpu")

    def multiply(self, x, q, dtype, expected=None, **keywords):
        bias = None if expected else torch.randn(q.shape[0])
        expected = expected or Expected(x, q, bias)
        for name, y in self.results(x, q, bias, out=poison(expected.answer.shape, dtype, "cpu"), **keywords):
            expected.check(y, f"{name} with {q}")

    def match_cpu(self, function, *arguments, **keywords):
        got = function(*self.moved(arguments), **self.moved(keywords)).cpu()
        check_equal(got, function(*arguments, **keywords), f"{arguments[1:]} {keywords}")


def few_rows(run):
    for format, dtype, layout, m, n, k in [
        ("nvfp4", bfloat16, "swizzled", 3, 77, 1216),
        ("nvfp4", float16, "linear", 2, 40, 80),
        ("mxfp4", bfloat16, "linear", 13, 72, 2880),
        ("fp8_1x128", bfloat16, "linear", 7, 33, 1040),
    ]:
        x, q = gaussian(dtype, (m, k), "cpu"), random_weight((n, k), format, "cpu", scale_layout=layout)
        run.multiply(x, q, dtype)
        run.multiply(x, q, dtype, prepares=False, most=2)


def long_rows(run):
    """Every ring goes round more than once, and one block takes the exact route."""
    x, q = gaussian(bfloat16, (1, 36864), "cpu"), random_weight((16, 36864), "mxfp8", "cpu")
    raw(q.scales)[5, 3] = 1
    run.multiply(x, q, float32, most=2)
    run.multiply(x, q, bfloat16, prepares=False, most=1)


def many_rows(run):
    for format, dtype, m, n, k in [
        ("mxfp8", float16, 40, 136, 544),
        ("mxfp8_e5m2", float32, 5, 24, 160),
        ("fp8_128x128", bfloat16, 250, 200, 333),
    ]:
        q = random_weight((n, k), format, "cpu")
        if format == "mxfp8":
            raw(q.scales)[5, 3] = 1
        run.multiply(gaussian(dtype, (m, k), "cpu"), q, dtype)


def many_tiles(run):
    """More than there are SMs, so that blocks store one tile while they multiply the next."""
    x, q = gaussian(bfloat16, (1400, 256), "cpu"), random_weight((2104, 256), "fp8_128x128", "cpu")
    w, out = bs.prepare(run.moved(q)), run.moved(x.new_zeros(1400, 2104))
    name = next((name for name in bs.algorithms(run.moved(x), w) if name == "wgmma_160x128"), None)
    Expected(x, q).check(bs.linear(run.moved(x), w, out=out, algorithm=name).cpu())


def _fp8(run, pairs, m, n, k, dtype):
    for pair in pairs:
        x, q = integers_for_every_route(pair, m, n, k, "cpu")
        for name, y in run.results(x, q, out=poison((m, n), dtype, "cpu")):
            check_equal(y, values(x) @ values(q).T, f"{pair} {name}")


def narrow_fp8(run):
    _fp8(run, FP8_PAIRS, 37, 77, 2336, float32)


def wide_blockwise(run):
    _fp8(run, FP8_PAIRS[:2], 264, 200, 800, bfloat16)


def wide_mx(run):
    _fp8(run, FP8_PAIRS[2:], 264, 200, 800, bfloat16)


def converted(run):
    """An x that is quantized on the way or was before, NVFP4 on the FP8 kernels, and a transposed weight."""
    x = gaussian(bfloat16, (21, 544), "cpu")
    for format in ("mxfp8", "mxfp4", "fp8_1x128", "nvfp4"):
        q, quantized = random_weight((72, 544), format, "cpu"), quantized_activations(x, format)
        expected, transposed = Expected(quantized, q, gaussian=format != "nvfp4"), raw(q.data).T.contiguous().T
        run.multiply(x, q, bfloat16, expected, activations=format, approximate=True, most=1)
        swizzled = quantized.with_scale_layout("swizzled")
        run.multiply(swizzled, like(q, data=transposed), bfloat16, expected, prepares=False, most=1)


def vendor(run):
    x, q = random_weight((21, 544), "fp8_1x128", "cpu"), random_weight((72, 544), "fp8_128x128", "cpu")
    for prepares in (False, True):
        run.multiply(x, q, bfloat16, Expected(x, q, alpha=0.5), alpha=torch.tensor(0.5), prepares=prepares, most=1)


def _end(run, call):
    x, q, sums = call.x, call.w.unpack(), call.sums()
    residual = torch.randn_like(sums, dtype=bfloat16)
    for epilogue in (gelu_and_residual, torch.maximum):  # The first has code of its own.
        ending = {"epilogue": epilogue, "aux": (residual,), "out": torch.zeros_like(residual)}
        for name, y in run.results(x, q, most=2, **call.keywords, **ending):
            assert_close(y, epilogue(sums, residual.double()), name)
    out = torch.zeros(len(sums), sums.shape[1] // 2)
    for name, gated in run.results(x, q, gate="silu", out=out, most=1, **call.keywords):
        assert_close(gated, GATES["silu"](*sums.chunk(2, -1)), name)
        for other, y in run.results(x, q, gate="silu", out_format="mxfp8", **call.keywords):
            assert_same_bytes(y, bs.quantize(gated, "mxfp8"), other)


def _pairing(run):
    return FP8_PAIRS[0] if "wgmma8" in run.families else (bfloat16, "nvfp4")


def endings(run):
    for m, n, k in ((5, 192, 640), (140, 256, 256)):
        _end(run, Call(_pairing(run), (m,), n, k, "cpu"))


def gate_in_a_pass(run):
    """No tile can hold the same rows of two halves this wide."""
    call = Call(_pairing(run), (5,), 200, 256, "cpu")
    for name, y in run.results(call.x, call.w.unpack(), gate="silu", out=torch.zeros(5, 100), most=1, **call.keywords):
        assert_close(y, GATES["silu"](*call.sums().chunk(2, -1)), name)


def grouped_endings(run):
    _end(run, GroupedCall(_pairing(run), (3, 0, 70), 192, 256, "cpu"))


def groups(run):
    """The last tile ends where x does."""
    for pair, counts, masked, n, dtype, most in [
        (FEW_PAIRS[0], (0, 3, 150, 0, 17), False, 136, bfloat16, None),
        (FEW_PAIRS[1], (0, 3, 150, 0, 17), False, 136, bfloat16, None if "wgmma8" in run.families else 1),
        (FEW_PAIRS[2], (70, 0, 1, 200), True, 200, bfloat16, None if "wgmma8" in run.families else 1),
        ((float32, "nvfp4"), (5, 0, 70), True, 77, float32, 1),
        (("mxfp8", "mxfp8"), [expert % 3 for expert in range(300)], False, 24, float32, 1),
    ]:
        rows = Groups(counts, "cpu", masked, max(counts) if masked else sum(counts))
        x, q = exact_operands(pair, rows, n, 288 if most else 544)
        bias, out = torch.ones(len(counts), n), poison((*rows.shape, n), dtype, "cpu")
        expected = GroupedExpected(x, q, rows, bias, exact=True)
        for name, y in run.results(x, q, bias, most=most, out=out, **rows.keywords):
            expected.check(y, f"{pair} {name}")
            rows.check_unwritten(y, f"{pair} {name}")


def converted_groups(run):
    rows, x = Groups((3, 0, 130, 1), "cpu", rows=134), gaussian(bfloat16, (134, 160), "cpu")
    q = random_weight((4, 72, 160), "mxfp4", "cpu")
    for format, layout in zip(("fp8_1x128", "nvfp4", "mxfp8"), ("linear", *ROW_LAYOUTS), strict=True):
        keywords = {"prepares": False, "most": 1, "out": x.new_zeros(134, 72)}
        for name, y in run.results(x, q, activations=format, **keywords, **rows.keywords):
            GroupedExpected(rows.quantized(x, format), q, rows).check(y, f"{format} {name}")
        stored = bs.quantize(run.moved(x), format, tensor_scale=1.0, scale_layout=layout, **run.moved(rows.keywords))
        y = bs.grouped_linear(stored, run.moved(q), out=run.moved(keywords["out"]))
        name = bs.algorithms(stored, run.moved(q))[0]
        GroupedExpected(bs.quantize(x, format, tensor_scale=1.0), q, rows).check(y.cpu(), f"{layout} {name}")


def wgrad(run):
    for format in ("mxfp8", "fp8_1x128"):
        cols = ColumnGroups([count * BLOCKS[format][1] for count in (1, 0, 6, 3)], "cpu")
        a, b = integers_for_every_route((format, format), 133, 72, cols.cols, "cpu")
        for layout, dtype in (("linear", float32), ("swizzled_spaced_k", bfloat16)):
            out, offsets = poison((4, 133, 72), dtype, "cpu"), cols.index if layout == "linear" else None
            y = bs.grouped_wgrad(
                *run.moved((cols.operand(a, layout), b)), **run.moved({"offsets": offsets, "out": out})
            )
            WgradExpected(a, b, cols, exact=True).check(y.cpu(), f"{format} {layout}")


def moe(run):
    """With ids of no expert. The pairs of the last case are sorted by a cluster."""
    recipes = [(None, "mxfp4"), ("mxfp8", "mxfp4"), ("fp8_1x128", "fp8_128x128"), ("nvfp4", "nvfp4")]
    for (activations, format), tokens in [*product(recipes, (1, 40)), (recipes[0], 400)]:
        call = half_exact_layer(tokens, (format, format), "cpu", activations=activations, saturated=True, experts=3)
        call["expert_ids"][40:-4] = -1
        arguments = prepared(run.moved(call | {"out": torch.zeros_like(call["x"])}))
        workspace = run.moved(torch.zeros(bs.moe_workspace_bytes(**arguments), dtype=torch.uint8))
        y = bs.moe(**arguments, workspace=workspace)
        ExpectedMoe(run.moved(call)).check(y, f"{activations} {format}")


def _there_and_back(x, format, other_layout="swizzled", **keywords):
    return bs.quantize(x, format, **keywords).with_scale_layout(other_layout).dequantize()


def quantizers(run):
    x = gaussian(bfloat16, (352, 136), "cpu").T
    for format in bs.FORMATS:
        run.match_cpu(_there_and_back, x, format)
        run.match_cpu(_there_and_back, x[:9, :320].float(), format, "linear", gate="silu", scale_layout="swizzled")
        q = random_weight((2, 40, 160), format, "cpu")
        for hint in (None, "mxfp8"):
            run.match_cpu(lambda q, hint: bs.prepare(q, activations=hint).unpack().dequantize(bfloat16), q, hint)
    for format, rounding in (("nvfp4", "search"), ("mxfp4", "search"), ("nvfp4", "torchao")):
        run.match_cpu(_there_and_back, x[:9].half(), format, rounding=rounding)
    run.match_cpu(lambda x, bias: bs.linear(x, bs.quantize(x, "mxfp4"), bias), torch.ones(5, 0), torch.randn(5))


def grouped_quantizers(run):
    x, rows = gaussian(bfloat16, (20, 320), "cpu"), torch.randint(-1, 21, (134,))
    offsets, counts = Groups((3, 0, 130, 1), "cpu").index, torch.tensor([10, 10])
    for format, layout in zip(("fp8_1x128", "nvfp4", "mxfp8"), ("linear", *ROW_LAYOUTS), strict=True):
        keywords = {"gate": "gpt_oss", "rows": rows, "offsets": offsets, "scale_layout": layout}
        run.match_cpu(_there_and_back, x, format, "swizzled_packed", **keywords)
        run.match_cpu(_there_and_back, x.view(2, 10, 320), format, counts=counts)
    along_k = {"offsets": torch.tensor([0, 32, 32, 320]), "scale_layout": "swizzled_spaced_k"}
    run.match_cpu(_there_and_back, x, "mxfp8", "linear", **along_k)


def bad_routings(run):
    """These have no right answer."""
    cases = ["negative", "every group is everything", "far too many", "negative start"]
    for number, case in enumerate([*cases, "negative count", "count of far too many"]):
        (routing, shape), (kind, format) = bad_routing(case, "cpu"), FEW_PAIRS[number % 3]
        x, q = all_ones(kind, (*shape, 160), "cpu"), ones((4, 72, 160), format, "cpu")
        list(run.results(x, q, most=2, **routing))
        list(Launcher(run.device, ["mma"]).results(x, q, most=1, **routing))
        layout, routing = ROW_LAYOUTS[number % 2] if "offsets" in routing else "swizzled", run.moved(routing)
        quantized = bs.quantize(run.moved(torch.ones(*shape, 160)), "nvfp4", scale_layout=layout, **routing)
        bs.grouped_linear(quantized, run.moved(q), **routing)
    for format, picked in (("mxfp8", slice(1, None, 2)), ("fp8_1x128", slice(2, None, 2))):
        x = run.moved(torch.ones(40, 10 * BLOCKS[format][1]))
        for offsets in bad_wgrad_offsets(format, run.device)[picked]:
            a = bs.quantize(x, format, offsets=offsets, scale_layout="swizzled_spaced_k")
            bs.grouped_wgrad(a, bs.quantize(x, format))
    torch.cuda.synchronize()


# The kernel families of each part, its steps, and the words that its algorithms' names must have on Hopper.
PARTS = {
    "stream": ("stream", [few_rows, long_rows, endings], "stream split half then"),
    "wgmma_narrow": ("wgmma", [few_rows, long_rows], "wgmma ways split half exact"),
    "wgmma_wide": ("wgmma", [many_rows, converted], "wgmma split"),
    "wgmma_persistent": ("wgmma", [many_tiles], ""),
    "wgmma_endings": ("wgmma", [endings, grouped_endings], "wgmma split then"),
    "wgmma_groups": ("wgmma", [groups, converted_groups], "wgmma ways split half"),
    "wgmma8_narrow": ("wgmma8", [narrow_fp8, converted], "wgmma8 ways split half"),
    "wgmma8_blockwise": ("wgmma8", [wide_blockwise], "wgmma8 split pair swapped folded"),
    "wgmma8_mx": ("wgmma8", [wide_mx], "wgmma8 split pair folded"),
    "wgmma8_endings": ("wgmma8", [endings, grouped_endings], "wgmma8 pair swapped then"),
    "wgmma8_groups": ("wgmma8", [groups, converted_groups], "wgmma8 ways split pair swapped"),
    "portable": (
        "mma",
        [few_rows, long_rows, many_rows, groups, endings, gate_in_a_pass, grouped_endings],
        "mma ways then",
    ),
    "vendors": ("cublaslt cutlass", [vendor], "cublaslt"),
    "wgrad": ("", [wgrad], ""),
    "moe": ("", [moe], ""),
    "conversions": ("", [quantizers, grouped_quantizers], ""),
    "bad_routing": ("wgmma wgmma8", [bad_routings], "wgmma"),
}


def run_part(part, device="cuda"):
    families, steps, wanted = PARTS[part]
    torch.manual_seed(0)
    run = Launcher(device, families.split())
    for step in steps:
        step(run)
    seen = {word for family, words in map(words_of, run.names) for word in (family, *words)}
    if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert set(wanted.split()) <= seen, f"{part} launched only {run.names}"
    print(f"{part}: passed, with {len(run.names)} calls of named algorithms", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    chosen = parser.parse_args().parts or PARTS
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"no part is named {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    for part in chosen:
        run_part(part)
