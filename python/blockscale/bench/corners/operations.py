"""How each operation is set up, called and checked. Each class holds what the cases of one series share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from math import ceil, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._algorithms import Algorithm, algorithms
from ..._formats import BLOCKS
from ..._quantize import quantize
from ..._quantized import QuantizedTensor
from ..._wgrad import grouped_wgrad
from ..cases import Pairing
from ..contenders import CONTENDERS, OURS, UNPREPARED, Layer, Linear, paired, prepared_for
from ..experts import contenders as experts
from ..experts.routing import Case, make_case
from ..experts.run import Bench
from ..peers import Multiply
from ..quantizers import CHECKED_ROWS, NVFP4_SCALE, matches_cpu
from ..run import APPROXIMATE_ERROR, copies_of, tolerance
from ..timing import Call
from .plan import Series

DTYPE = torch.bfloat16
GRAPH_MICROSECONDS, LONG_MICROSECONDS, MOST_CALLS = 150, 500, 64
"""A graph has calls for the first of these at the hardware limit. It has at least two, unless one takes the second."""
SAMPLED_ROWS, SAMPLED_COLUMNS = 4, 1024


@dataclass
class Setting:
    device: torch.device
    rows: Sequence[int]
    peers: Sequence[str] = ()
    unprepared: bool = False
    routing: str = "uniform"
    _values: Tensor = field(default_factory=lambda: torch.empty(0))

    def gaussians(self, count: int, *shape: int) -> tuple[Tensor, ...]:
        """Views that do not overlap, of values that are drawn once."""
        if (size := count * prod(shape)) > len(self._values):
            generator = torch.Generator(self.device).manual_seed(0)
            self._values = torch.randn(size, generator=generator, device=self.device, dtype=DTYPE)
        return self._values[:size].view(count, *shape).unbind()


class Trial(NamedTuple):
    calls: Sequence[Call]
    """Each has run, or needs no setting up, and their output is stale."""
    is_right: Callable[[], Tensor | bool]
    """Asked after the calls. A tensor spares the wait for the GPU."""
    algorithms: Sequence[str] = ()
    """The one that runs comes first."""


class Operation:
    takes_keywords = False

    def __init__(self, series: Series, setting: Setting) -> None:
        self.series, self.setting, self.pairing = series, setting, series.pairing
        self.peers: dict[str, str] = {}
        """The library of each contender that takes this series."""

    def work(self, m: int) -> tuple[float, int]:
        """The bytes that must move, and the arithmetic operations."""
        raise NotImplementedError

    def trial(self, m: int, count: int, contender: str = OURS, **keywords: Any) -> Trial:
        """With about `count` calls."""
        raise NotImplementedError

    def count(self, limit: float) -> int:
        if self.setting.device.type != "cuda" or limit > LONG_MICROSECONDS:
            return 1
        return min(max(ceil(GRAPH_MICROSECONDS / limit), 2), MOST_CALLS)


def _laps(calls: Sequence[Call], count: int) -> list[Call]:
    """Whole laps, so that no weight is read again sooner than the others."""
    return list(calls) * max(round(count / len(calls)), 1)


@cache
def _sample(size: int, count: int, device: torch.device) -> Tensor:
    return torch.linspace(0, size - 1, min(size, count), device=device).long()


def _is_close(y: Tensor, expected: Tensor, allowed: float) -> Tensor:
    return torch.dist(y.double(), expected).lt(allowed * expected.norm())


def _named_first(names: Sequence[Algorithm], keywords: dict[str, Any]) -> Sequence[Algorithm]:
    return [names[names.index(keywords["algorithm"])]] if "algorithm" in keywords else names


class Dense(Operation):
    takes_keywords = True

    def __init__(self, series: Series, setting: Setting) -> None:
        super().__init__(series, setting)
        # Not the values of x: a row times itself would outweigh all the other outputs in the check.
        generator = torch.Generator(setting.device).manual_seed(1)
        values = torch.empty(series.n, series.k, device=setting.device, dtype=DTYPE)
        q = quantize(values.normal_(std=0.02, generator=generator), self.pairing.format)
        self.layer = Layer(q, self.pairing, DTYPE, setting.rows)
        self.columns = _sample(series.n, SAMPLED_COLUMNS, setting.device)
        self.exact = q.dequantize()[self.columns].double().T
        self.row_bytes = paired(setting.gaussians(1, 1, series.k)[0], self.pairing).nbytes + series.n * DTYPE.itemsize
        self.peers = {name: name for name in setting.peers if CONTENDERS[name].takes(self.pairing)}
        self.copies: dict[tuple[str, Pairing], list[Multiply]] = {}

    def work(self, m: int) -> tuple[float, int]:
        return self.layer.q.nbytes + m * self.row_bytes, 2 * m * self.series.n * self.series.k

    def trial(self, m: int, count: int, contender: str = OURS, **keywords: Any) -> Trial:
        kind = CONTENDERS[UNPREPARED if contender == OURS and self.setting.unprepared else contender]
        layer = self.layer._replace(pairing=prepared_for(self.pairing, keywords))
        q, loaded = layer.q, self.copies.setdefault((contender, layer.pairing), [])
        wanted = min(count, copies_of(q.shape.numel() * DTYPE.itemsize if contender == "torch" else q.nbytes))
        loaded += [kind.load(layer) for _ in range(wanted - len(loaded))]
        copies = [replace(c, keywords=c.keywords | keywords) if isinstance(c, Linear) else c for c in loaded[:wanted]]

        x = kind.stage(self.setting.gaussians(1, m, self.series.k)[0], self.pairing)
        out = torch.empty(m + -m % kind.row_multiple, self.series.n, device=q.device, dtype=DTYPE)
        copies[0](x.operand, out)
        out.fill_(torch.nan)
        names: Sequence[Algorithm] = ()
        if isinstance(first := copies[0], Linear):
            names = _named_first(algorithms(x.operand, first.w, out=out, **first.keywords), keywords)
        allowed = tolerance(self.pairing, DTYPE, names[0].has_fp8_bounds if names else None)
        if names and self.pairing.approximate:
            allowed = APPROXIMATE_ERROR

        def is_right() -> Tensor:
            rows = _sample(m, SAMPLED_ROWS, q.device)
            return _is_close(out[rows[:, None], self.columns], x.floats()[rows].double() @ self.exact, allowed)

        return Trial(_laps([partial(copy, x.operand, out) for copy in copies], count), is_right, names)


_make_case = cache(make_case)


def _case(series: Series, setting: Setting, tokens: int) -> Case:
    return _make_case(series.experts, setting.routing, tokens, setting.device)


class Experts(Operation):
    """M counts tokens."""

    takes_keywords = True

    def __init__(self, series: Series, setting: Setting) -> None:
        super().__init__(series, setting)
        self.contenders = experts.OPERATIONS[series.layer]
        self.peers = {
            name: c.library
            for name, c in self.contenders.items()
            if c.library in setting.peers and c.takes(self.pairing) and c.most_tokens >= max(setting.rows)
        }
        self.benches: dict[str, Bench] = {}

    def _bench(self, library: str) -> Bench:
        if library not in self.benches:
            assert self.series.experts
            self.benches[library] = Bench(self.series.experts, self.pairing, self.setting.device)
        return self.benches[library]

    def work(self, m: int) -> tuple[float, int]:
        work = self._bench(OURS).work(_case(self.series, self.setting, m), self.series.layer)
        return work.weight_bytes + work.row_bytes, 2 * work.m * work.n * work.k

    def trial(self, m: int, count: int, contender: str = OURS, **keywords: Any) -> Trial:
        bench, layer = self._bench(self.contenders[contender].library), self.series.layer
        case = _case(self.series, self.setting, m)
        jobs, x = bench.jobs(case, layer, contender, **keywords)
        for job in jobs:
            job()
            job.out.fill_(torch.nan)
        names = _named_first(jobs[0].algorithms(), keywords) if jobs[0].algorithms else ()
        allowed = bench.allowed_error(layer, names[0] if names else None)
        return Trial(_laps(jobs, count), lambda: bench.error(case, layer, jobs, x, 2) < allowed, names)


class Wgrad(Operation):
    """M counts tokens. Each expert's are padded to whole blocks, and the padding counts as work."""

    def _offsets(self, m: int) -> Tensor:
        counts = _case(self.series, self.setting, m).routings[0].counts.cpu()
        return pad((counts + -counts % BLOCKS[self.pairing.format].columns).cumsum(0), (1, 0))

    def work(self, m: int) -> tuple[float, int]:
        offsets, n, k = self._offsets(m), self.series.n, self.series.k
        length, block = int(offsets[-1]), BLOCKS[self.pairing.format].columns
        block_bytes = quantize(torch.ones(1, block), self.pairing.format).nbytes
        return (n + k) * length / block * block_bytes + (len(offsets) - 1) * n * k * DTYPE.itemsize, 2 * n * k * length

    def trial(self, m: int, count: int, contender: str = OURS, **keywords: Any) -> Trial:
        offsets, n, k, format = self._offsets(m), self.series.n, self.series.k, self.pairing.format
        a, b = (quantize(x, format) for x in self.setting.gaussians(1, n + k, int(offsets[-1]))[0].split([n, k]))
        out = torch.empty(len(offsets) - 1, n, k, device=a.device, dtype=DTYPE)
        call = partial(grouped_wgrad, a, b, offsets=offsets.to(a.device), out=out)
        call()
        busiest = int(offsets.diff().argmax())
        sample, group = out[busiest, -SAMPLED_ROWS:].fill_(torch.nan), slice(*offsets[busiest : busiest + 2].tolist())

        def values(q: QuantizedTensor, rows: int) -> Tensor:
            return QuantizedTensor(q.data[-rows:], q.scales[-rows:], format).dequantize()[:, group].double()

        def is_right() -> Tensor:
            expected = values(a, SAMPLED_ROWS) @ values(b, SAMPLED_COLUMNS).T
            return _is_close(
                sample[:, -SAMPLED_COLUMNS:], expected, tolerance(self.pairing, DTYPE, has_fp8_bounds=True)
            )

        return Trial([call] * count, is_right)


class Quantizer(Operation):
    """Every call has an input and an output of its own."""

    def _quantize(self, x: Tensor) -> QuantizedTensor:
        return quantize(x, self.pairing.format, tensor_scale=NVFP4_SCALE if self.pairing.format == "nvfp4" else None)

    def work(self, m: int) -> tuple[float, int]:
        (x,) = self.setting.gaussians(1, m, self.series.k)
        return x.nbytes + self._quantize(x).nbytes, 0

    def trial(self, m: int, count: int, contender: str = OURS, **keywords: Any) -> Trial:
        inputs, results = self.setting.gaussians(count, m, self.series.k), dict[int, Any]()

        def calls(convert: Callable[[Any], object], sources: Sequence[Any]) -> list[Call]:
            def call(index: int) -> None:
                results[index] = convert(sources[index])

            convert(sources[0])
            return [partial(call, index) for index in range(count)]

        if self.series.operation == "quantize":
            return Trial(calls(self._quantize, inputs), lambda: matches_cpu(results[0], inputs[0], {}))
        quantized = list(map(self._quantize, inputs))

        def is_right() -> Tensor:
            expected = quantized[0].dequantize()[-CHECKED_ROWS:].to(DTYPE)
            return expected.eq(results[0][-CHECKED_ROWS:]).all()

        return Trial(calls(lambda q: q.dequantize(DTYPE), quantized), is_right)


KINDS: dict[str, type[Operation]] = {
    "linear": Dense,
    "grouped_linear": Experts,
    "moe": Experts,
    "grouped_wgrad": Wgrad,
    "quantize": Quantizer,
    "dequantize": Quantizer,
}
