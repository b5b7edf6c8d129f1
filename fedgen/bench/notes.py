"""The sentences below a table, which say how its figures were obtained."""

from collections.abc import Iterable, Iterator, Sequence

from fedgen.bench.cells import Bench, axis_value
from fedgen.bench.store import Outcome
from fedgen.bench.summary import Summary
from fedgen.config.loading import flat
from fedgen.quality.distances import NEIGHBOURS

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
