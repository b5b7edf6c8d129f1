"""The table that people read, as plain text in columns. `markup` writes it for each format."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fedgen import formats
from fedgen.bench import notes
from fedgen.bench.cells import Bench, axis_value
from fedgen.bench.summary import Spread, Summary

_BLANK = "–"
_AXES = {"privacy.epsilon": "ε", "partition.alpha": "α", "partition.clients": "Clients"}


@dataclass(frozen=True)
class Column:
    header: str
    cells: tuple[str, ...]
    left: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[Column, ...]
    notes: tuple[str, ...]

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))


def axis_name(key: str) -> str:
    return _AXES.get(key, key)


def build_table(bench: Bench, summaries: Sequence[Summary]) -> Table:
    def column(header: str, text: Callable[[Summary], str], left: bool = False) -> Column:
        return Column(header, tuple(text(summary) or _BLANK for summary in summaries), left)

    def figure(header: str, name: str, text: Callable[[Spread], str]) -> Column:
        return column(header, lambda summary: text(spread) if (spread := summary.spread(name)) else "")

    sources = list(dict.fromkeys(quote.source for row in bench.rows for quote in row.quotes))

    def quoted(summary: Summary) -> str:
        quotes = summary.row.quotes
        return ", ".join(f"{quote.accuracy} [{sources.index(quote.source) + 1}]" for quote in quotes)

    first = bench.rows[0]
    columns = [column("Case", lambda summary: summary.row.case, left=True)] if first.case else []
    if "strategy" in first.point or not first.case:
        columns.append(column("Strategy", lambda summary: summary.strategy, left=True))
    columns += [
        Column(axis_name(key), tuple(axis_value(row.point[key]) for row in bench.rows))
        for key in first.point
        if key != "strategy"
    ]
    if any(result.uneven for summary in summaries for result in summary.results):
        columns.append(figure("Balanced accuracy (%)", "balanced_accuracy", _percent))
        columns.append(figure("AUROC", "auroc", lambda spread: _plus_minus(spread, 1, 3)))
    columns += [figure("Accuracy (%)", "accuracy", _percent), column("n", _seeds)]
    if sources:
        columns.append(column("Quoted (%)", quoted))
    columns += [
        column("ε spent", _spent),
        figure("DP-SGD noise", "noise_multiplier", lambda spread: f"{spread.mean:#.3g}"),
        figure("Time", "seconds", lambda spread: formats.duration(spread.mean)),
        figure("Upload per site", "upload_bytes_per_site", lambda spread: formats.size(round(spread.mean))),
    ]
    if bench.quality:
        columns += [
            figure("Fréchet ‡", "frechet", _distance),
            figure("Class Fréchet ‡", "class_frechet", _distance),
            figure("Coverage (%) ‡", "coverage", _percent),
        ]
    columns.append(column("Variant", lambda summary: summary.variant, left=True))
    return Table(bench.title, tuple(columns), tuple(notes.below_table(bench, summaries, sources)))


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
        others.append(f"{formats.counted(summary.lost_sites, 'site')} lost")
    return f"{len(summary.results)} ({', '.join(others)})" if others else str(len(summary.results))


def _spent(summary: Summary) -> str:
    if summary.epsilon is None:
        return ""
    return "off" if math.isinf(summary.epsilon) else formats.at_most(summary.epsilon) + "†" * summary.seeded
