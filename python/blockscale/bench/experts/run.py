"""Checks and times every contender on every case."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._algorithms import Algorithm
from ..._quantize import quantize
from ..._quantized import QuantizedTensor
from .. import timing
from ..cases import Pairing, Result, limit
from ..contenders import OURS, paired, prepared_for
from ..run import relative_error, tolerance
from . import reference
from .contenders import LAYER, LOADERS, OPERATIONS
from .peers import Job
from .routing import Case, Model

CHECKED_ROWS = 32
CHECKED_TOKENS = 8

LAYER_ERRORS = {None: 0.02, "mxfp8": 0.1, "fp8_1x128": 0.1, "mxfp8_e5m2": 0.2, "nvfp4": 0.35, "mxfp4": 0.35}
"""By the format of the activations, which the reference does not round: each library does that in its own way."""


@dataclass(frozen=True)
class ExpertResult(Result):
    """M counts the rows of all experts. The whole layer does the work of one GEMM with N = 3 I and K = H."""

    model: Model
    routing: str
    tokens: int
    operation: str
    weight_bytes: float
    """Of the experts that have rows: the mean over the routings, in the quantized format."""

    @property
    def is_ours(self) -> bool:
        return OPERATIONS[self.operation][self.contender].library == OURS

    @property
    def terabytes_per_second(self) -> float:
        return self.weight_bytes / self.microseconds / 1e6

    @property
    def teraflops(self) -> float:
        return 2 * self.m * self.n * self.k / self.microseconds / 1e6

    def as_json(self) -> dict[str, object]:
        rates = {"terabytes_per_second": self.terabytes_per_second, "teraflops": self.teraflops}
        return {**super().as_json(), "model": self.model.name, **rates}


class Work(NamedTuple):
    m: int
    n: int
    k: int
    weight_bytes: float
    row_bytes: int


class Bench:
    """A model's weights in one pairing, which all its cases share. The gate is SiLU, and floats are bf16."""

    def __init__(self, model: Model, pairing: Pairing, device: torch.device, mode: str = "graph") -> None:
        self.model, self.pairing, self.device, self.mode = model, pairing, device, mode
        self.weights = {
            name: quantize(self._gaussian(model.experts, *shape, std=0.02, seed=seed), pairing.format)
            for seed, (name, shape) in enumerate(model.shapes.items(), start=1)
        }
        self._library = OURS
        self._copies: dict[tuple[Pairing, int], dict[str, object]] = {}

    def _gaussian(self, *shape: int, std: float = 1, seed: int = 0) -> Tensor:
        values = torch.empty(shape, dtype=torch.bfloat16, device=self.device)
        return values.normal_(std=std, generator=torch.Generator(self.device).manual_seed(seed))

    def _used(self, operation: str) -> dict[str, QuantizedTensor]:
        return {name: q for name, q in self.weights.items() if operation in (name, LAYER)}

    def _x(self, case: Case, operation: str) -> Tensor:
        if operation == LAYER:
            return self._gaussian(case.tokens, self.model.hidden)
        return self._gaussian(case.tokens * self.model.top_k, self.model.shapes[operation][1])

    def load(self, library: str, copy: int = 0, **keywords: Any) -> dict[str, object]:
        """For calls with `keywords`. The copies of only one library are kept."""
        if library != self._library:
            self._library, self._copies = library, {}
        pairing = prepared_for(self.pairing, keywords)
        if (pairing, copy) not in self._copies:
            self._copies[pairing, copy] = {name: LOADERS[library](q, pairing) for name, q in self.weights.items()}
        return self._copies[pairing, copy]

    def jobs(self, case: Case, operation: str, name: str = OURS, **keywords: Any) -> tuple[list[Job], Tensor]:
        """A call for each routing, and the values of their x. `keywords` go to our `grouped_linear` or `moe`."""
        contender = OPERATIONS[operation][name]
        x, jobs = contender.stage(self._x(case, operation), self.pairing), []
        if (operation, name) == (LAYER, OURS):
            keywords["activations"] = self.pairing.activations
        for routing in case.routings:
            loaded = self.load(contender.library, routing.copy, **keywords)
            jobs.append(contender.job(*(loaded[w] for w in self._used(operation)), x.operand, routing, **keywords))
        return jobs, x.floats()

    def error(self, case: Case, operation: str, jobs: Sequence[Job], x: Tensor, checked: int) -> float:
        """Of a sample of rows that has some from every call; infinite if a row was not written."""
        y = torch.cat([job.result() for job in jobs])
        if not y.isfinite().all():
            return math.inf
        count = max(checked, len(jobs))
        rows = torch.linspace(0, len(y) - 1, min(len(y), count), device=self.device).round().long()
        x = x[rows % len(x)]
        if operation == LAYER:
            ids, weights = torch.cat([r.ids for r in case.routings]), torch.cat([r.weights for r in case.routings])
            expected = reference.layer(self.weights["gate_up"], self.weights["down"], x, ids[rows], weights[rows])
        else:
            expected = reference.gemm(
                self.weights[operation], x, torch.cat([r.row_experts for r in case.routings])[rows]
            )
        return relative_error(y[rows], expected)

    def work(self, case: Case, operation: str) -> Work:
        model, size = self.model, torch.bfloat16.itemsize
        m, active = case.tokens * model.top_k, fmean(routing.active for routing in case.routings)
        weight_bytes = sum(q.nbytes for q in self._used(operation).values()) * active / model.experts
        if operation == LAYER:
            return Work(m, 3 * model.intermediate, model.hidden, weight_bytes, 2 * case.tokens * model.hidden * size)
        n, k = model.shapes[operation]
        row = torch.ones(1, k, dtype=torch.bfloat16, device=self.device)
        return Work(m, n, k, weight_bytes, m * (paired(row, self.pairing).nbytes + n * size))

    def allowed_error(self, operation: str, algorithm: Algorithm | None) -> float:
        if operation == LAYER:
            return LAYER_ERRORS[self.pairing.activations]
        return tolerance(self.pairing, torch.bfloat16, algorithm.has_fp8_bounds if algorithm else None)

    def run(self, case: Case, operation: str, name: str = OURS) -> ExpertResult:
        jobs, x = self.jobs(case, operation, name)
        for job in jobs:  # Each may compile another kernel.
            job()
            job.out.fill_(torch.nan)
        microseconds = timing.measure(jobs, self.device, self.mode)
        error = self.error(case, operation, jobs, x, CHECKED_TOKENS if operation == LAYER else CHECKED_ROWS)
        algorithm = jobs[0].algorithms()[0] if jobs[0].algorithms else None

        m, n, k, weight_bytes, row_bytes = self.work(case, operation)
        least = limit(self.pairing, weight_bytes + row_bytes, 2 * m * n * k, self.device)
        measured = name, microseconds, error, error < self.allowed_error(operation, algorithm), least, algorithm
        routed = self.model, case.distribution, case.tokens, operation, weight_bytes
        return ExpertResult(self.pairing, m, n, k, *measured, *routed)


def run_library(
    bench: Bench, library: str, cases: Sequence[Case], warn: Callable[[str], None]
) -> Iterator[ExpertResult]:
    is_loaded = False
    for case, (operation, contenders) in product(cases, OPERATIONS.items()):
        for name, contender in contenders.items():
            if (
                contender.library != library
                or not contender.takes(bench.pairing)
                or case.tokens > contender.most_tokens
            ):
                continue
            try:
                bench.load(library)
                is_loaded = True
                yield bench.run(case, operation, name)
            except Exception as failure:
                if library == OURS:
                    raise
                what = f"{bench.pairing} {bench.model.name} {operation} at {case.tokens} tokens"
                warn(f"{name} did not run {what}: {type(failure).__name__}: {failure}")
                if not is_loaded:
                    return
