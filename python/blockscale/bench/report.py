"""Results as tables and as a plot."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from rich import box
from rich.table import Table

from .cases import ROW_BANDS, Result
from .contenders import OURS

Case = dict[str, Result]
"""The results of one format and shape, by contender."""


def _cases(results: Iterable[Result]) -> list[Case]:
    cases: dict[tuple[str, int, int, int], Case] = defaultdict(dict)
    for result in results:
        cases[result.format, result.n, result.k, result.m][result.contender] = result
    return list(cases.values())


def _peers(results: Iterable[Result]) -> list[str]:
    return list(dict.fromkeys(result.contender for result in results if result.contender != OURS))


def _ratios(cases: Iterable[Case], peer: str) -> list[float]:
    """The peer's time over ours, where both were right."""
    pairs = [(case[peer], case[OURS]) for case in cases if peer in case]
    return [theirs.microseconds / ours.microseconds for theirs, ours in pairs if theirs.is_right and ours.is_right]


def _shares(cases: Iterable[Case], name: str = OURS) -> list[float]:
    results = [case[name] for case in cases if name in case]
    return [result.limit / result.microseconds for result in results if result.limit and result.is_right]


def _table(title: str, labels: Sequence[str], figures: Sequence[str]) -> Table:
    table = Table(*labels, title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def detail_table(results: Sequence[Result]) -> Table:
    names = [OURS, *_peers(results)]
    table = _table("Microseconds a call", ["format", "N x K"], ["rows", "limit", *names, "our error"])

    def cell(result: Result | None) -> str:
        return "-" if result is None else f"{result.microseconds:.1f}" if result.is_right else "[red]WRONG"

    for case in _cases(results):
        ours = case[OURS]
        least = f"{ours.limit:.1f}" if ours.limit else "-"
        times = [cell(case.get(name)) for name in names]
        table.add_row(ours.format, f"{ours.n} x {ours.k}", str(ours.m), least, *times, f"{ours.error:.1e}")
    return table


def summary_table(results: Sequence[Result]) -> Table:
    peers = _peers(results)
    title = "Geometric means, and in brackets the least. Ratios are their time over ours."
    table = _table(title, ["format", "rows"], ["share of limit", *peers])
    bands: dict[tuple[str, str], list[Case]] = defaultdict(list)
    for case in _cases(results):
        band = next(name for name, last in ROW_BANDS.items() if case[OURS].m <= last)
        bands[case[OURS].format, band].append(case)

    def cell(values: list[float], style: str) -> str:
        return f"{geometric_mean(values):{style}} ({min(values):{style}})" if values else "-"

    for labels, cases in bands.items():
        table.add_row(*labels, cell(_shares(cases), ".0%"), *(cell(_ratios(cases, peer), ".2f") for peer in peers))
    return table


def plot(results: Sequence[Result], device: str, path: Path) -> None:
    """One panel a format: the share of the hardware limit by rows of x, or the time where no limit is known."""
    from matplotlib.figure import Figure

    formats = list(dict.fromkeys(result.format for result in results))
    has_limit = all(result.limit for result in results)
    figure = Figure(figsize=(1 + 3.2 * len(formats), 3.4), layout="constrained")
    panels = figure.subplots(1, len(formats), sharey=True, squeeze=False)[0]
    for panel, format in zip(panels, formats, strict=True):
        for index, name in enumerate([OURS, *_peers(results)]):
            values: dict[int, list[float]] = defaultdict(list)
            for r in results:
                if (r.format, r.contender) == (format, name) and r.is_right:
                    values[r.m].append(100 * r.limit / r.microseconds if r.limit else r.microseconds)
            rows = sorted(values)
            means = [geometric_mean(values[m]) for m in rows]
            panel.plot(rows, means, marker="o", markersize=3, linewidth=2.5 if index == 0 else 1.2, label=name)
        panel.set(title=format, xlabel="rows of x")
        panel.set_xscale("log", base=4)
        panel.xaxis.set_major_formatter("{x:.0f}")
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("% of the hardware limit" if has_limit else "microseconds")
    panels[0].set_ylim(bottom=0)
    panels[0].legend()
    figure.suptitle(f"{device}: geometric means over the shapes", parse_math=False)
    figure.savefig(path, dpi=120)
