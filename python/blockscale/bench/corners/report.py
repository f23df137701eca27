"""What the rows of a sweep show. The worst comes first in every list."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from statistics import geometric_mean
from typing import NamedTuple, TypeVar

from rich.table import Table
from rich.text import Text

from ..report import mean_cell, new_table
from .run import KEYWORDS, LABELS, PEERS

Row = dict[str, str]
Key = TypeVar("Key", bound=Hashable)

ALIGNMENT, LARGE_MB, LEAST_SHARE = 128, 8, 0.4
PEER_MARGIN, STEP_MARGIN, TUNING_MARGIN = 1.05, 1.25, 1.05
BANDS = [(1, 8), (9, 16), (17, 64), (65, 128), (129, 256), (257, 512), (513, 1024), (1025, 4095), (4096, 2**30)]


class Finding(NamedTuple):
    factor: float
    """How many times as long as it should the case takes."""
    row: Row
    note: str = ""


def _grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _ratio(row: Row, column: str) -> float | None:
    return float(row[column]) / float(row["us"]) if row[column] else None


def _distance(row: Row) -> float:
    return float(row["us"]) / float(row["limit"])


def large(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if float(row["MB"]) >= LARGE_MB]


def under_the_limit(rows: Iterable[Row]) -> Iterator[Finding]:
    for row in large(rows):
        if int(row["N"]) % ALIGNMENT == int(row["K"]) % ALIGNMENT == 0 and 1 / _distance(row) < LEAST_SHARE:
            yield Finding(_distance(row), row)


def _same_format_peers(row: Row) -> dict[str, float]:
    """torch multiplies in bf16, and Humming's FP8 x has one scale a row."""
    others = {"torch", "humming"} if " x " in row["formats"] else {"torch"}
    return {peer: float(row[peer]) for peer in PEERS if row[peer] and peer not in others}


def behind_a_peer(rows: Iterable[Row]) -> Iterator[Finding]:
    for row in rows:
        if times := _same_format_peers(row):
            best = min(times, key=times.__getitem__)
            if (factor := float(row["us"]) / times[best]) > PEER_MARGIN:
                yield Finding(factor, row, f"{best} {times[best]:.1f}")


def steps(rows: Iterable[Row]) -> Iterator[Finding]:
    for series in _grouped(rows, lambda row: tuple(row[label] for label in LABELS)).values():
        for before, row in pairwise(sorted(series, key=lambda row: int(row["M"]))):
            if (factor := _distance(row) / _distance(before)) > STEP_MARGIN:
                yield Finding(factor, row, f"M={before['M']} {float(before['us']):.1f} {before['algorithm']}")


def untuned_gaps(rows: Iterable[Row]) -> Iterator[Finding]:
    for row in rows:
        if others := [(float(time), name) for name, time in (e.rsplit("=", 1) for e in row["alternatives"].split())]:
            time, name = min(others)
            yield Finding(max(float(row["us"]) / time, 1), row, f"{name} {time:.1f}")


def keyword_costs(rows: Iterable[Row]) -> Iterator[Finding]:
    for row in rows:
        if factor := _ratio(row, KEYWORDS):
            yield Finding(factor, row, f"{row['keywords_algorithm']} {float(row[KEYWORDS]):.1f}")


def _list(title: str, findings: Iterable[Finding], most: int) -> Table:
    ranked = sorted(findings, key=lambda finding: -finding.factor)
    table = new_table(f"{title}: {len(ranked)}", [*LABELS, "algorithm"], ["M", "N x K", "µs", "share", "factor", ""])
    for factor, row, note in ranked[:most]:
        figures = f"{row['N']} x {row['K']}", f"{float(row['us']):.1f}", f"{1 / _distance(row):.0%}", f"{factor:.2f}"
        table.add_row(*map(Text, (*(row[name] for name in (*LABELS, "algorithm", "M")), *figures, note)))
    return table


def _means(title: str, rows: Iterable[Row], value: Callable[[Row], float | None], style: str) -> Table:
    headings = [f"{first}-{last}" for first, last in BANDS[:-1]]
    table = new_table(title, ["operation", "formats"], [*headings, f"{BANDS[-1][0]}+", "all"])
    for labels, group in sorted(_grouped(rows, lambda row: (row["operation"], row["formats"])).items()):
        if values := [(int(row["M"]), found) for row in group if (found := value(row))]:
            bands = [[v for m, v in values if first <= m <= last] for first, last in (*BANDS, (1, BANDS[-1][1]))]
            table.add_row(*map(Text, labels), *(mean_cell(band, style) for band in bands))
    return table


def _failures(rows: Sequence[Row], column: str, most: int) -> Table:
    failed = [row for row in rows if row[column]]
    table = new_table(f"Rows with a {column.replace('_', ' ')}: {len(failed)}", [*LABELS, "M", "message"], [])
    for labels, group in list(_grouped(failed, lambda row: tuple(row[label] for label in LABELS)).items())[:most]:
        table.add_row(*map(Text, (*labels, " ".join(row["M"] for row in group), group[0][column])))
    return table


def _mean(findings: Sequence[Finding]) -> str:
    return f"{geometric_mean(finding.factor for finding in findings):.3f} in the geometric mean of {len(findings)}"


def tables(every_row: Sequence[Row], most: int) -> Iterator[Table]:
    """Each list shows its `most` worst cases, and its title counts them all."""
    rows = [row for row in every_row if row["us"]]
    yield from (_failures(every_row, column, most) for column in ("failure", "peer_failure"))
    ranked = (Finding(_distance(row), row) for row in large(rows))
    yield _list(f"Of {len(rows)} cases, those of {LARGE_MB} MB or more by distance from the limit", ranked, most)
    yield _list(f"Aligned, {LARGE_MB} MB or more, under {LEAST_SHARE:.0%} of the limit", under_the_limit(rows), most)
    compared = sum(bool(_same_format_peers(row)) for row in rows)
    title = f"Of {compared} with a peer for the same formats, over {PEER_MARGIN - 1:.0%} behind it"
    yield _list(title, behind_a_peer(rows), most)
    yield _list(f"Steps in M that cost over {STEP_MARGIN - 1:.0%} more than the added work", steps(rows), most)
    if gaps := list(untuned_gaps(rows)):
        title = f"The default over the quickest algorithm is {_mean(gaps)}. Over {TUNING_MARGIN}"
        yield _list(title, (gap for gap in gaps if gap.factor > TUNING_MARGIN), most)
    if costs := list(keyword_costs(rows)):
        yield _list(f"With the keywords over without is {_mean(costs)}. Cases", costs, most)
        yield _means("The time without the keywords over that with them", rows, _without_keywords, ".2f")
    title = f"Share of the limit by M, from {LARGE_MB} MB: geometric means, and in brackets the least"
    yield _means(title, large(rows), lambda row: 1 / _distance(row), ".0%")
    for peer in PEERS:
        if any(row[peer] for row in rows):
            yield _means(f"The time of {peer} over ours", rows, partial(_ratio, column=peer), ".2f")


def _without_keywords(row: Row) -> float | None:
    return 1 / factor if (factor := _ratio(row, KEYWORDS)) else None
