"""The table that people read, and the notes below it, as plain text. `markup` writes each format."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from fedgen import formatting
from fedgen.benchmarks.cells import Bench, axis_value
from fedgen.benchmarks.store import Outcome
from fedgen.benchmarks.summary import SITE_FIGURES, Spread, Summary, site_figures
from fedgen.config.loading import flat
from fedgen.quality.distances import NEIGHBOURS

_BLANK = "–"
_AXES = {"privacy.epsilon": "ε", "partition.alpha": "α", "partition.clients": "Clients"}
_SITE_KINDS = ("Alone", "Federated", "Adapted", "Federated elsewhere", "Adapted elsewhere")
_SITE_HEADERS = {name: f"{kind} (%)" for name, kind in zip(SITE_FIGURES, _SITE_KINDS, strict=True)}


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
    columns += [figure(_SITE_HEADERS[name], name, _percent) for name in site_figures(summaries)]
    if sources:
        columns.append(column("Quoted (%)", quoted))
    columns += [
        column("ε spent", _spent),
        figure("DP-SGD noise", "noise_multiplier", lambda spread: f"{spread.mean:#.3g}"),
        figure("Time", "seconds", lambda spread: formatting.duration(spread.mean)),
        figure(
            "Upload per site", "upload_bytes_per_site", lambda spread: formatting.size(round(spread.mean))
        ),
    ]
    if bench.quality:
        columns += [
            figure("Fréchet ‡", "frechet", _distance),
            figure("Class Fréchet ‡", "class_frechet", _distance),
            figure("Coverage (%) ‡", "coverage", _percent),
        ]
    columns.append(column("Variant", lambda summary: summary.variant, left=True))
    return Table(bench.title, tuple(columns), tuple(below_table(bench, summaries, sources)))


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
    return (
        "off" if math.isinf(summary.epsilon) else formatting.at_most(summary.epsilon) + "†" * summary.seeded
    )


_SETUP = ("data.source", "partition.clients", "partition.alpha", "privacy.epsilon", "privacy.delta")
_SCORED_ON = {"test": "test", "validation": "validation", "held_out": "held-out"}
_MOST_FAILURES = 10


def below_table(bench: Bench, summaries: Sequence[Summary], sources: Sequence[str]) -> Iterator[str]:
    outcomes = list({o.cell.name: o for summary in summaries for o in summary.outcomes}.values())
    finished = [outcome for outcome in outcomes if outcome.result]
    settings = [flat(row.cells[0].settings) for row in bench.rows]
    shared = [key for key in _SETUP if len({values[key] for values in settings}) == 1]
    seeds = axis_value([cell.settings.seed for cell in bench.rows[0].cells])
    yield f"{', '.join([*(f'{key}={axis_value(settings[0][key])}' for key in shared), f'seeds {seeds}'])}."
    if bench.overrides:
        yield f"Changed from the suite file: {' '.join(bench.overrides)}."
    if splits := [_SCORED_ON[o.result.evaluation] for o in finished if o.result and o.result.evaluation]:
        yield (
            f"Accuracy is on the {_either(splits)} images: mean ± sample standard deviation over n seeds. "
            "ε spent is the most that any site spent in one run, and upload covers all rounds."
        )
    if site_figures(summaries):
        yield (
            "Alone, federated and adapted are mean accuracies over the sites, each on its own test images "
            "or else on all. Elsewhere is on the other sites' own. Alone and adapted are not private."
        )
    if finished:
        yield _timing(finished)
    if encoders := [o.result.encoder.name for o in finished if o.result and o.result.encoder]:
        yield f"What the pretrained encoder ({_either(encoders)}) was trained on counts as public data."
    if any(summary.seeded for summary in summaries):
        yield "† The noise was seeded (privacy.reproducible), so these runs are not private."
    if scores := [outcome.quality for outcome in outcomes if outcome.quality]:
        yield (
            f"‡ Not private, as these read real images. Features of {scores[0].encoder} at "
            f"{_either(s.size for s in scores)} pixels, for {_either(s.samples for s in scores)} synthetic "
            "images and as many real ones. Class Fréchet is the mean over "
            f"{_either(s.classes for s in scores)} classes; coverage has k={NEIGHBOURS}. "
            "Compare only at equal sizes, and not with FID."
        )
    if sources:
        cited = " ".join(f"[{number}] {source.rstrip('.')}." for number, source in enumerate(sources, 1))
        yield f"Quoted figures were published by others and not measured here: {cited}"
    if any(summary.lost_sites for summary in summaries):
        yield "A lost site failed or was rejected, and its run went on without it."
    failed = [outcome for outcome in outcomes if outcome.status == "failed"]
    for outcome in failed[:_MOST_FAILURES]:
        yield f"Failed ({outcome.cell.label}): {outcome.record.cause}"
    if len(failed) > _MOST_FAILURES:
        yield f"{bench.name}-results.csv has the causes of all {len(failed)} failures."


def _timing(finished: Sequence[Outcome]) -> str:
    text = "Time is the mean wall time of a whole run, with its sites trained one after another"
    if records := [outcome.record for outcome in finished if outcome.record.workers]:
        text += (
            f"; cells at once: {_either(r.workers for r in records)}; threads per cell: "
            f"{_either(r.threads for r in records)}; {_either(r.hardware for r in records)}"
        )
    text += "."
    if any(record.borrowed_from for record in records):
        text += " A run that reused another's releases is charged that run's time at the sites."
    if resumed := sum(record.resumed for record in records):
        text += f" Runs that were resumed ({resumed}) may lack the time of the stage that was cut short."
    return text


def _either(values: Iterable[object]) -> str:
    return " or ".join(sorted(set(map(str, values)), key=lambda text: (len(text), text)))
