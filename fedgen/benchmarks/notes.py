"""The notes below a table: every setting that differs from its default, and how the figures came about."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fedgen.benchmarks.cells import Bench, Row, axis_value
from fedgen.benchmarks.store import Outcome
from fedgen.benchmarks.summary import Summary, measure_of, site_measures
from fedgen.config.baselines import caveat
from fedgen.config.loading import flat
from fedgen.config.settings import Settings
from fedgen.formatting import counted, measure_name, protected, setting
from fedgen.quality.distances import NEIGHBOURS
from fedgen.runs.changes import identity

_SCORED_ON = {"test": "test", "validation": "validation", "held_out": "held-out"}
_MOST_FAILURES = 10


def quoted_sources(bench: Bench) -> list[str]:
    return list(dict.fromkeys(quote.source for row in bench.rows for quote in row.quotes))


def below_table(bench: Bench, summaries: Sequence[Summary]) -> Iterator[str]:
    outcomes = list({o.cell.name: o for summary in summaries for o in summary.outcomes}.values())
    finished = [outcome for outcome in outcomes if outcome.result]
    yield from _settings(bench)
    if splits := [_SCORED_ON[o.result.evaluation] for o in finished if o.result and o.result.evaluation]:
        score = measure_name(measure_of(summaries)).capitalize()
        yield (
            f"{score} is on the {_either(splits)} images: mean ± sample standard deviation over the seeds. "
            "Bold is the best mean for the same data, partition and budget. "
            "ε spent is the most that any site spent in one run, and upload covers all rounds."
        )
    if measures := site_measures(summaries):
        measure = "balanced accuracy (plain where marked §)" if len(measures) > 1 else measure_name(*measures)
        yield (
            f"Alone, federated and adapted are the mean {measure} over the sites, each on its own test "
            "images or else on all. Elsewhere is on the other sites' own. Alone and adapted are not private."
        )
    yield from _units(summaries)
    if finished:
        yield _timing(finished)
    if encoders := [o.result.encoder.name for o in finished if o.result and o.result.encoder]:
        yield f"What the pretrained encoder ({_either(encoders)}) was trained on counts as public data."
    if note := caveat(summary.strategy for summary in summaries):
        yield note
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
    if sources := quoted_sources(bench):
        cited = " ".join(f"[{number}] {source.rstrip('.')}." for number, source in enumerate(sources, 1))
        yield f"Quoted figures are plain accuracies, published by others and not measured here: {cited}"
    if any(summary.lost_sites for summary in summaries):
        yield "A lost site failed or was rejected, and its run went on without it."
    if pending := sum(outcome.status == "pending" for outcome in outcomes):
        yield f"Still to run: {pending:,} of {counted(len(outcomes), 'cell')}."
    failed = [outcome for outcome in outcomes if outcome.status == "failed"]
    for outcome in failed[:_MOST_FAILURES]:
        yield f"Failed ({outcome.cell.label}): {outcome.record.cause}"
    if len(failed) > _MOST_FAILURES:
        yield f"{bench.name}-results.csv has the causes of all {len(failed)} failures."


def _settings(bench: Bench) -> Iterator[str]:
    """Those that all rows share, and then each case's. The table itself shows the axes of the grid."""

    def words(values: dict[str, Any]) -> list[str]:
        return [
            f"{key}={f'{value:.12g}' if isinstance(value, float) else setting(value)}"
            for key, value in values.items()
        ]

    def shared(rows: Sequence[Row]) -> dict[str, Any]:
        first, *others = (_stated(row.cells[0].settings) for row in rows)
        alike = {key: one for key, one in first.items() if all(other.get(key) == one for other in others)}
        return {key: value for key, value in alike.items() if key not in rows[0].point}

    common = shared(bench.rows)
    seeds = axis_value([cell.settings.seed for cell in bench.rows[0].cells])
    if federated := [row for row in bench.rows if row.cells[0].settings.strategy != "central"]:
        common |= {key: value for key, value in shared(federated).items() if key.startswith("partition.")}
    yield f"{', '.join([*words(common), f'seeds {seeds}'])}. Settings that no note names have their defaults."
    for source, name in bench.source_names.items():
        if name != source:
            yield f"{name}: data.source={source}."
    for case in dict.fromkeys(row.case for row in bench.rows if row.case):
        own = shared([row for row in bench.rows if row.case == case])
        if differing := words({key: value for key, value in own.items() if key not in common}):
            yield f"{case}: {', '.join(differing)}."


def _stated(settings: Settings) -> dict[str, Any]:
    """The task, as far as it applies, and whatever else is not the default."""
    data = settings.data
    values = flat(settings)
    is_dealt = not (data.sites or data.has_sites or settings.strategy == "central")
    applies = {
        "data.source": not data.sites,
        "partition.scheme": is_dealt,
        "partition.clients": is_dealt and settings.partition.clients_are_known,
        "partition.alpha": is_dealt and settings.partition.is_dirichlet,
        "privacy.epsilon": True,
        "privacy.delta": True,
    }
    defaults = flat(Settings())
    keys = [key for key in identity(settings) if key not in (*applies, "seed")]
    changed = [key for key in keys if values[key] != defaults.get(key)]
    return {key: values[key] for key in (*filter(applies.get, applies), *changed)}


def _units(summaries: Sequence[Summary]) -> Iterator[str]:
    """A simulation protects people wherever its data names them, so no setting need show the unit."""
    sources: dict[str, set[str]] = {}
    for summary in summaries:
        data = summary.row.cells[0].settings.data
        for result in (result for result in summary.results if result.epsilon is not None):
            sources.setdefault(result.unit, set()).add(setting(data.sites or data.source))
    for unit, names in sources.items():
        yield f"ε is for {protected(unit)}{f' in rows on {_either(names)}' if len(sources) > 1 else ''}."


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
