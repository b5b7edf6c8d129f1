"""The tables that people read, as plain text. `markup` writes each format."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fedgen import formatting
from fedgen.benchmarks.cells import Bench
from fedgen.benchmarks.notes import below_table, quoted_sources
from fedgen.benchmarks.summary import (
    PICTURE_SCORE,
    QUALITY_FIGURES,
    SITE_FIGURES,
    Spread,
    Summary,
    further_figures,
    measure_of,
    site_measures,
)
from fedgen.errors import FedgenError

_BLANK = "–"
_AXES = {
    "privacy.epsilon": "ε",
    "partition.alpha": "α",
    "partition.clients": "Clients",
    "data.source": "Data",
}


@dataclass(frozen=True)
class Column:
    header: str
    cells: tuple[str, ...]
    left: bool = False
    bold: frozenset[int] = frozenset()

    def at(self, rows: Sequence[int | None]) -> "Column":
        cells = tuple(_BLANK if row is None else self.cells[row] for row in rows)
        return replace(
            self, cells=cells, bold=frozenset(at for at, row in enumerate(rows) if row in self.bold)
        )


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[Column, ...]
    notes: tuple[str, ...]

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))

    def marked(self, plain: Callable[[str], str], bold: str) -> list[list[str]]:
        """The rows, with each text through `plain`, and put for the %s of `bold` where it is the best."""
        return [
            [(bold if at in column.bold else "%s") % plain(column.cells[at]) for column in self.columns]
            for at in range(len(self.columns[0].cells))
        ]


def axis_name(key: str) -> str:
    return _AXES.get(key, key)


def tables_of(bench: Bench, summaries: Sequence[Summary]) -> dict[str, Table]:
    """The `table` has a line for each row. A suite that varies a setting has a `paper` before it."""
    labels = _labels(bench, summaries)
    figures = _figures(bench, summaries)
    notes = tuple(below_table(bench, summaries))
    tables = {}
    if axes := [key for key in bench.rows[0].point if key != "strategy" or key == bench.layout.across]:
        across = bench.layout.across if bench.layout.across in axes else axes[-1]
        shown = [figures[name] for name in bench.layout.columns or (measure_of(summaries), "quoted")]
        tables["paper"] = Table(f"{bench.title}: {shown[0].header}", _pivoted(labels, across, *shown), notes)
    chosen = bench.layout.columns or _usual(bench, summaries, list(figures))
    tables["table"] = Table(bench.title, (*labels.values(), *(figures[name] for name in chosen)), notes)
    return tables


def _pivoted(labels: dict[str, Column], across: str, lead: Column, *others: Column) -> tuple[Column, ...]:
    """The methods down, and the values of one setting across."""
    values = labels[across].cells
    down = [column for key, column in labels.items() if key != across]
    lines: dict[tuple[str, ...], dict[str, int]] = {}
    # The methods that compete stand together.
    tasks = [[one.cells[at] for one in down if not one.left] for at in range(len(values))]
    for at in sorted(range(len(values)), key=lambda at: tasks.index(tasks[at])):
        lines.setdefault(tuple(column.cells[at] for column in down), {})[values[at]] = at
    columns = [column.at([min(line.values()) for line in lines.values()]) for column in down]
    for value in dict.fromkeys(values):
        rows = [line.get(value) for line in lines.values()]
        heading = f"{axis_name(across)}={value}"
        columns.append(replace(lead.at(rows), header=heading))
        beside = (replace(one.at(rows), header=f"{one.header}, {heading}") for one in others)
        columns += [column for column in beside if set(column.cells) != {_BLANK}]
    return tuple(columns)


def _labels(bench: Bench, summaries: Sequence[Summary]) -> dict[str, Column]:
    first = bench.rows[0]
    columns = {}
    if first.case:
        columns["case"] = Column("Case", tuple(row.case for row in bench.rows), left=True)
    if "strategy" in first.point or not first.case:
        columns["strategy"] = Column("Strategy", tuple(one.strategy for one in summaries), left=True)
    return columns | {
        key: Column(axis_name(key), tuple(bench.shown(row, key) for row in bench.rows))
        for key in first.point
        if key != "strategy"
    }


def _figures(bench: Bench, summaries: Sequence[Summary]) -> dict[str, Column]:
    """Every column that can be chosen, by its name."""

    def column(header: str, text: Callable[[Summary], str], left: bool = False) -> Column:
        return Column(header, tuple(text(summary) or _BLANK for summary in summaries), left)

    def figure(header: str, name: str, text: Callable[[Spread], str], better: int = 0) -> Column:
        found = column(header, lambda summary: text(spread) if (spread := summary.spread(name)) else "")
        return replace(found, bold=_best(summaries, found, better)) if better else found

    def of_sites(name: str) -> Column:
        is_mixed = len(site_measures(summaries)) > 1

        def text(summary: Summary) -> str:
            mark = " §" if is_mixed and summary.site_measure == "accuracy" else ""
            return _percent(spread) + mark if (spread := summary.spread(name)) else ""

        return column(f"{name.removeprefix('site_').replace('_', ' ').capitalize()} (%)", text)

    def quoted(summary: Summary) -> str:
        quotes = summary.row.quotes
        return ", ".join(f"{quote.accuracy} [{sources.index(quote.source) + 1}]" for quote in quotes)

    sources = quoted_sources(bench)
    figures = {
        "balanced_accuracy": figure("Balanced accuracy (%)", "balanced_accuracy", _percent, 1),
        "auroc": figure("AUROC", "auroc", lambda spread: _plus_minus(spread, 1, 3), 1),
        "accuracy": figure("Accuracy (%)", "accuracy", _percent, 1),
        PICTURE_SCORE: figure("Picture score (%)", PICTURE_SCORE, _percent, 1),
        "n": column("n", _seeds),
        **{name: of_sites(name) for name in SITE_FIGURES},
        "quoted": column("Quoted (%)", quoted),
        "epsilon_spent": column("ε spent", _spent),
        "noise": figure("DP-SGD noise", "noise_multiplier", lambda spread: f"{spread.mean:#.3g}"),
        "time": figure("Time", "seconds", lambda spread: formatting.duration(spread.mean)),
        "upload": figure(
            "Upload per site", "upload_bytes_per_site", lambda spread: formatting.size(round(spread.mean))
        ),
        "frechet": figure("Fréchet ‡", "frechet", _distance, -1),
        "class_frechet": figure("Class Fréchet ‡", "class_frechet", _distance, -1),
        "coverage": figure("Coverage (%) ‡", "coverage", _percent, 1),
        "variant": column("Variant", lambda summary: summary.variant, left=True),
    }
    for name in (name for name in bench.layout.columns if name not in figures):
        raise FedgenError(f"There is no column {name!r}; choose from {', '.join(figures)}.")
    return figures


def _usual(bench: Bench, summaries: Sequence[Summary], names: Sequence[str]) -> list[str]:
    shown = dict.fromkeys(("balanced_accuracy", "auroc"), measure_of(summaries) == "balanced_accuracy")
    shown |= {name: name in further_figures(summaries) for name in (*SITE_FIGURES, PICTURE_SCORE)}
    shown |= dict.fromkeys(QUALITY_FIGURES, bool(bench.quality)) | {"quoted": bool(quoted_sources(bench))}
    return [name for name in names if shown.get(name, True)]


def _best(summaries: Sequence[Summary], column: Column, sign: int) -> frozenset[int]:
    """The rows whose mean, as shown, is the best of two or more with the same data, partition and budget."""
    tasks: dict[object, dict[int, float]] = {}
    for at, (summary, text) in enumerate(zip(summaries, column.cells, strict=True)):
        if text != _BLANK:
            one = summary.row.cells[0].settings
            task = one.data, one.partition, one.privacy.epsilon, one.privacy.delta, one.privacy.unit
            tasks.setdefault(task, {})[at] = sign * float(text.partition(" ")[0])
    rivals = [means for means in tasks.values() if len(means) > 1]
    return frozenset(at for means in rivals for at, mean in means.items() if mean == max(means.values()))


def _percent(spread: Spread) -> str:
    return _plus_minus(spread, 100, 1)


def _distance(spread: Spread) -> str:
    return _plus_minus(spread, 1, 1 if spread.mean >= 10 else 3)


def _plus_minus(spread: Spread, scale: float, decimals: int) -> str:
    values = (value for value in (spread.mean, spread.deviation) if value is not None)
    return " ± ".join(f"{value * scale:.{decimals}f}" for value in values)


def _seeds(summary: Summary) -> str:
    others = [
        f"{summary.count(status)} {status}" for status in ("failed", "pending") if summary.count(status)
    ]
    if summary.lost_sites:
        others.append(f"{formatting.counted(summary.lost_sites, 'site')} lost")
    return f"{len(summary.results)} ({', '.join(others)})" if others else str(len(summary.results))


def _spent(summary: Summary) -> str:
    if summary.epsilon is None:
        return ""
    if math.isinf(summary.epsilon):
        return "off"
    return formatting.at_most(summary.epsilon) + ("†" if summary.seeded else "")
