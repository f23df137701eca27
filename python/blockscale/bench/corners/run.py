"""Turns a series into rows of the table, and waits for the GPU once, at its end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..cases import h100_limit
from ..contenders import OURS
from ..timing import Queue
from .operations import KINDS, Operation, Setting
from .plan import Series

PEERS = ["torch", "cublas", "humming", "deepgemm"]
LABELS = ["operation", "formats", "model", "layer"]
COLUMNS = [
    *[*LABELS, "M", "N", "K", "algorithm", "us", "limit", "MB", *PEERS],
    *["keywords_us", "keywords_algorithm", "alternatives", "failure", "peer_failure"],
]
"""Times are in microseconds, and the limit is the H100's. `alternatives` is a list of name=time."""
KEYWORDS, ALTERNATIVE = "keywords_us", "alternatives"
LONGEST_MESSAGE = 300

Row = dict[str, Any]


class Pending(NamedTuple):
    row: Row
    column: str
    algorithms: Sequence[str]
    microseconds: Callable[[], float]
    is_right: Tensor | bool


def _fail(row: Row, column: str, message: str) -> None:
    where = "peer_failure" if column in PEERS else "failure"
    message = " ".join(message.split())[:LONGEST_MESSAGE]
    row[where] = f"{row.get(where, '')} {'' if column == 'us' else f'[{column}] '}{message}".strip()


@contextmanager
def _noting(row: Row, column: str = "us") -> Iterator[None]:
    try:
        yield
    except Exception as failure:
        _fail(row, column, f"{type(failure).__name__}: {failure}")


def _settle(pending: Pending) -> None:
    """A wrong result has no time."""
    row, column, name = pending.row, pending.column, "".join(pending.algorithms[:1])
    microseconds = round(pending.microseconds(), 2)
    if not pending.is_right:
        _fail(row, column, f"WRONG {name}")
    elif column == ALTERNATIVE:
        row[column] = f"{row.get(column, '')} {name}={microseconds}".strip()
    else:
        row[column] = min(microseconds, row.get(column, microseconds))


@dataclass
class Sweep:
    setting: Setting
    keywords: dict[str, Any]
    """If there are any, each case that takes them is also timed with them."""
    alternatives: int
    longest: float
    """A case whose limit is more microseconds than this is left out."""
    queue: Queue
    _yardsticks: dict[object, float] = field(default_factory=dict)
    """The times of torch in bf16, which all the pairings of a shape share."""

    @staticmethod
    def _shape(series: Series, m: int) -> object:
        return series.operation, series.n, series.k, series.experts, m

    def _start(self, operation: Operation, row: Row) -> Iterator[Pending]:
        m, count = row["M"], operation.count(row["limit"])

        def start(column: str, contender: str = OURS, **keywords: Any) -> Pending:
            trial = operation.trial(m, count, contender, **keywords)
            return Pending(row, column, trial.algorithms, self.queue.add(trial.calls), trial.is_right())

        yield (default := start("us"))
        row["algorithm"] = "".join(default.algorithms[:1])
        for name in default.algorithms[1 : 1 + self.alternatives]:
            with _noting(row, ALTERNATIVE):
                yield start(ALTERNATIVE, algorithm=str(name))
        if self.keywords and operation.takes_keywords:
            with _noting(row, KEYWORDS):
                yield (other := start(KEYWORDS, **self.keywords))
                row["keywords_algorithm"] = "".join(other.algorithms[:1])
        for name, library in list(operation.peers.items()):
            if library == "torch" and (known := self._yardsticks.get(self._shape(operation.series, m))):
                row[library] = known
                continue
            with _noting(row, library):
                if library in ("humming", "deepgemm"):  # After a failure these would compile again for every M.
                    del operation.peers[name]
                yield start(library, name)
                operation.peers[name] = library

    def run(self, series: Series) -> list[Row]:
        """Whatever fails is noted in its row."""
        formats = f"{series.pairing}{', unprepared' * (self.setting.unprepared and series.operation == 'linear')}"
        common: Row = dict(zip(LABELS, (series.operation, formats, series.model, series.layer), strict=True))
        common |= {"N": series.n, "K": series.k}
        rows, started = list[Row](), list[Pending]()
        with _noting(common):
            operation = KINDS[series.operation](series, self.setting)
        if "failure" in common:
            return [common]
        for m in self.setting.rows:
            row = common | {"M": m}
            with _noting(row):
                moved, flops = operation.work(m)
                if (limit := h100_limit(series.pairing, moved, flops)) > self.longest:
                    continue
                row |= {"limit": float(f"{limit:.5g}"), "MB": round(moved / 1e6, 3)}
                started += self._start(operation, row)
            rows.append(row)
        for pending in started:
            with _noting(pending.row, pending.column):
                _settle(pending)
        self._yardsticks |= {self._shape(series, row["M"]): row["torch"] for row in rows if "torch" in row}
        return rows
