"""Times the same calls through Python, torch.compile, the modules, the adapters and C++, in a graph and eagerly.

    python benchmarks/interfaces.py --cpp build/dev/interfaces

Each line has microseconds a call, and their ratio to the plain Python call, whose bits every interface must give.
Inductor takes about half a minute to start; `--backend none` leaves torch.compile out.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import blockscale as bs
from blockscale.bench import timing
from blockscale.bench.quantizers import NVFP4_SCALE
from blockscale.cli.info import chosen_device, describe
from blockscale.interop import quack, sglang

BF16 = torch.bfloat16
PERIOD, GROUP_MULTIPLE, FEW_ROWS, LAPS_OF_FEW_ROWS = 1_000_003, 128, 16, 10
PYTHON, COMPILED, CPP = "Python", "torch.compile", "C++"


class Sizes(NamedTuple):
    n: int
    k: int
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    copies: int
    """Of each weight, which the calls take in turn."""


SIZES = {"cuda": Sizes(7680, 5120, 60, 4, 2048, 1408, 10), "cpu": Sizes(256, 384, 3, 2, 128, 192, 2)}
"""On a GPU, the qkv of Phi-4 and the experts of Qwen1.5-MoE."""
ROWS = {"cuda": [4, 2048], "cpu": [4, 20]}


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: Sequence[tuple[Any, ...]]
    """For each copy."""
    others: dict[str, Sequence[timing.Call]]
    is_adapted: bool = False
    """Such a case is not compiled, and is not in the C++ program."""


class Operands:
    """The same values as in interfaces.cpp."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.sizes = device, SIZES[device.type]
        self.values = torch.randn(PERIOD, generator=torch.Generator().manual_seed(0)).to(device, BF16)
        self.weight, self.layers = cache(self._weight), cache(self._layers)

    def floats(self, *shape: int) -> Tensor:
        return self.values.repeat(prod(shape) // PERIOD + 1)[: prod(shape)].view(shape).detach()

    def quantized(self, format: str, *shape: int, **keywords: Any) -> bs.QuantizedTensor:
        scale = NVFP4_SCALE if format == "nvfp4" else None
        return bs.quantize(self.floats(*shape), format, **{"tensor_scale": scale, **keywords})

    def offsets(self, length: int, multiple: int) -> Tensor:
        groups = self.sizes.experts
        return (length // multiple * torch.arange(groups + 1, device=self.device) // groups * multiple).int()

    def _weight(self, format: str, *shape: int, **keywords: Any) -> list[bs.QuantizedTensor]:
        q = self.quantized(format, *shape, **keywords)
        return [q.to(self.device, copy=True) for _ in range(self.sizes.copies)]

    def _layers(self) -> tuple[list[bs.nn.Linear], list[bs.nn.Experts]]:
        n, k, experts, _, hidden, intermediate, copies = self.sizes
        w = self.quantized("nvfp4", n, k)
        gate_up = self.quantized("mxfp4", experts, 2 * intermediate, hidden)
        down = self.quantized("mxfp4", experts, hidden, intermediate)
        linears = [bs.nn.Linear.from_quantized(w) for _ in range(copies)]
        return linears, [bs.nn.Experts.from_quantized(gate_up, down) for _ in range(copies)]


def native_cases(operands: Operands, m: int) -> Iterator[Case]:
    """nvfp4 and mxfp4 weights, prepared, with a bf16 x; the rest in mxfp8."""
    _, k, experts, top_k, hidden, intermediate, copies = operands.sizes
    linears, layers = operands.layers()
    inputs = [operands.floats(m, k) for _ in range(copies)]
    modules = {"nn.Linear": [partial(layer, inputs[0]) for layer in linears]}
    yield Case("linear", lambda x, w: bs.linear(x, w), [(inputs[0], layer.prepared) for layer in linears], modules)
    yield Case("quantize", lambda x: bs.quantize(x, "mxfp8"), [(x,) for x in inputs], {})
    yield Case("dequantize", lambda q: q.dequantize(BF16), [(bs.quantize(x, "mxfp8"),) for x in inputs], {})

    rows = m * top_k
    x, offsets = operands.floats(rows, hidden), operands.offsets(rows, 1)
    arguments = [(x, layer.gate_up, offsets) for layer in layers]
    yield Case("grouped_linear", lambda x, w, offsets: bs.grouped_linear(x, w, offsets=offsets), arguments, {})

    x, weights = operands.floats(m, hidden), operands.floats(m, top_k)
    ids = (torch.arange(rows, device=x.device) % experts).view(m, top_k).int()
    arguments = [(x, layer.gate_up, layer.down, ids, weights) for layer in layers]
    modules = {"nn.Experts": [partial(layer, x, ids, weights) for layer in layers]}
    yield Case("moe", lambda *arguments: bs.moe(*arguments), arguments, modules)

    length = rows + -rows % GROUP_MULTIPLE
    a, b = (operands.quantized("mxfp8", size, length) for size in (2 * intermediate, hidden))
    arguments = [(a, b, operands.offsets(length, GROUP_MULTIPLE))]
    yield Case("grouped_wgrad", lambda a, b, offsets: bs.grouped_wgrad(a, b, offsets=offsets), arguments, {})


def adapted_cases(operands: Operands, m: int) -> Iterator[Case]:
    """The plain call has the adapter's operands, so its weights are not prepared."""
    n, k, experts, top_k, hidden, intermediate, copies = operands.sizes
    one = torch.ones(1, device=operands.device)
    swizzled = {"scale_layout": "swizzled", "tensor_scale": 1.0}

    def case(name: str, function: Any, adapter: Any, sources: Sequence[Any], adapt: Callable[[Any], Any]) -> Case:
        label = f"{adapter.__module__.split('.')[2]}.{adapter.__name__}"
        calls = [partial(adapter, *adapt(source)) for source in sources]
        return Case(name, function, [(source,) for source in sources], {label: calls}, is_adapted=True)

    x, weights = operands.quantized("nvfp4", m, k, **swizzled), operands.weight("nvfp4", n, k, **swizzled)
    yield case(
        "linear, nvfp4 x nvfp4", partial(bs.linear, x, alpha=one), sglang.cutlass_scaled_fp4_mm, weights,
        lambda w: (x.data, w.data, x.scales, w.scales, one, BF16),
    )  # fmt: skip
    x, weights = operands.quantized("fp8_1x128", m, k), operands.weight("fp8_128x128", n, k)
    yield case(
        "linear, blockwise", partial(bs.linear, x), sglang.fp8_blockwise_scaled_mm, weights,
        lambda w: (x.data, w.data.T, x.scales, w.scales.T, BF16),
    )  # fmt: skip
    x, weights = operands.quantized("mxfp8", m, k), operands.weight("mxfp8", n, k)
    yield case(
        "linear, mxfp8 x mxfp8", partial(bs.linear, x), quack.mxfp8_gemm, weights,
        lambda w: (x.data, w.data.T, x.scales, w.scales.T),
    )  # fmt: skip

    offsets, alphas = operands.offsets(m * top_k, 1), one.repeat(experts)
    x = operands.quantized(
        "nvfp4", m * top_k, hidden, tensor_scale=1.0, scale_layout="swizzled_packed", offsets=offsets
    )
    counts = offsets.diff()
    padded = counts + -counts % GROUP_MULTIPLE
    sizes = torch.stack([counts, *(torch.full_like(counts, size) for size in (2 * intermediate, hidden))], dim=1)
    starts = (padded.cumsum(0) - padded).int()
    params = {"expert_offsets": offsets[:-1], "blockscale_offsets": starts, "problem_sizes": sizes}
    yield case(
        "grouped_linear, nvfp4 x nvfp4", partial(bs.grouped_linear, x, alpha=alphas), sglang.cutlass_fp4_group_mm,
        operands.weight("nvfp4", experts, 2 * intermediate, hidden, **swizzled),
        lambda w: (x.data, w.data, x.scales, w.scales, alphas, BF16, params),
    )  # fmt: skip

    inputs = [operands.floats(m, k) for _ in range(copies)]
    function = partial(bs.quantize, format="nvfp4", tensor_scale=one, scale_layout="swizzled")
    yield case("quantize, nvfp4", function, sglang.scaled_fp4_quant, inputs, lambda x: (x, one))
    function = partial(bs.quantize, format="mxfp8", rounding="floor")
    yield case("quantize, mxfp8", function, quack.mxfp8_quantize, inputs, lambda x: (x,))


def output_bytes(result: Any) -> Tensor:
    """Of the codes, if the result is quantized."""
    return (result[0] if isinstance(result, tuple) else result.data).view(torch.uint8).flatten()


def run_cpp(program: Path, operands: Operands, rows: Sequence[int]) -> dict[tuple[str, int], list[float]]:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(operands.values.view(torch.uint8).cpu().numpy().tobytes())
        command = [program.absolute(), operands.device.type, file.name, *map(str, (*operands.sizes, *rows))]
        lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    return {(name, int(m)): list(map(float, rest)) for name, m, *rest in map(str.split, lines)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    parser.add_argument("--cpp", type=Path, help="the program built from interfaces.cpp")
    backends = ["inductor", "aot_eager", "none"]
    parser.add_argument("--backend", choices=backends, default=backends[0], help="of torch.compile")
    args = parser.parse_args()
    device = chosen_device(args.device)
    operands, rows, failures = Operands(device), ROWS[device.type], 0
    from_cpp = run_cpp(args.cpp, operands, rows) if args.cpp else {}

    def measure(calls: Sequence[timing.Call], m: int, expected: Tensor) -> tuple[float, float, bool]:
        is_right = torch.equal(output_bytes(calls[-1]()), expected)
        calls = list(calls) * (LAPS_OF_FEW_ROWS if m <= FEW_ROWS else 1)
        eager = timing.eager(calls, device)
        return timing.in_graph(calls, 0, 3) if device.type == "cuda" else eager, eager, is_right

    def read_cpp(name: str, m: int, expected: Tensor) -> tuple[float, float, bool]:
        graph, eager, *last = from_cpp[name, m]
        return graph, eager, expected[-len(last) :].tolist() == last

    print(f"{describe(device)}\n{'case':31}{'rows':>5}  {'interface':32}{'graph':>9}{'':6}{'eager':>9}")
    cases = ((m, case) for m in rows for make in (native_cases, adapted_cases) for case in make(operands, m))
    for m, case in cases:
        functions = {PYTHON: case.function}
        if args.backend != "none" and not case.is_adapted:
            functions[COMPILED] = torch.compile(case.function, fullgraph=True, dynamic=True, backend=args.backend)
        ways = {name: [partial(function, *one) for one in case.arguments] for name, function in functions.items()}
        timers = {name: partial(measure, calls) for name, calls in (ways | case.others).items()}
        if args.cpp and not case.is_adapted:
            timers[CPP] = partial(read_cpp, case.name)
        expected, plain = output_bytes(ways[PYTHON][-1]()), None
        for name, timer in timers.items():
            try:
                *times, is_right = timer(m, expected)
                plain = plain or times
                cells = "".join(f"{time:9.1f}{time / base:6.2f}" for time, base in zip(times, plain, strict=True))
            except Exception as failure:
                cells, is_right = f"{type(failure).__name__}: {failure}"[:300], False
            print(f"{case.name:31}{m:5}  {name:32}{cells}{'' if is_right else '  WRONG'}", flush=True)
            failures += not is_right
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
