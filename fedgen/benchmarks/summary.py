"""The figures of each cell, and their mean and spread over a row's seeds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fedgen.benchmarks.cells import Bench, Row
from fedgen.benchmarks.store import Outcome, Store
from fedgen.metrics import OVERALL, Measure, headline
from fedgen.runs.result import Result

FIGURES = (*OVERALL, "seconds", "upload_bytes_per_site", "upload_bytes", "noise_multiplier")
# Means over the sites. `elsewhere` is on each other site's own test images.
SITE_FIGURES = (
    "site_alone",
    "site_federated",
    "site_adapted",
    "site_federated_elsewhere",
    "site_adapted_elsewhere",
)
PICTURE_SCORE = "picture_score"
QUALITY_FIGURES = ("frechet", "class_frechet", "coverage")


@dataclass(frozen=True)
class Spread:
    """`deviation` is the sample standard deviation, which one value does not have."""

    mean: float
    deviation: float | None


def _figures(outcome: Outcome, site_measure: Measure | None) -> dict[str, float | None]:
    if not (result := outcome.result):
        return {}
    uploads = [client.upload_bytes for client in result.used]
    values = {name: result.metrics.get(name) for name in OVERALL}
    values |= result.model_dump(include={"accuracy", "seconds", "noise_multiplier"})
    values |= {"upload_bytes_per_site": statistics.fmean(uploads), "upload_bytes": sum(uploads)}
    values[PICTURE_SCORE] = result.pictures.accuracy if result.pictures else None
    values |= _of_sites(result, site_measure) if site_measure else {}
    return values | {name: getattr(outcome.quality, name, None) for name in QUALITY_FIGURES}


def _of_sites(result: Result, measure: Measure) -> dict[str, float]:
    """The scores elsewhere are stored in one measure only."""
    scores = defaultdict(list)
    for comparison in result.comparisons.values():
        for kind, found in comparison.metrics.items():
            scores[f"site_{kind}"].append(found[measure])
        for site, found in comparison.elsewhere.items():
            if measure == comparison.measure and site in result.comparisons and "adapted" in found:
                scores["site_federated_elsewhere"].append(result.comparisons[site].accuracies["federated"])
                scores["site_adapted_elsewhere"].append(found["adapted"])
    return {name: statistics.fmean(values) for name, values in scores.items()}


def further_figures(summaries: Sequence["Summary"]) -> tuple[str, ...]:
    """Those of the sites and the pictures that some row has."""
    return tuple(
        name for name in (*SITE_FIGURES, PICTURE_SCORE) if any(summary.spread(name) for summary in summaries)
    )


def measure_of(summaries: Sequence["Summary"]) -> Measure:
    """The one measure by which all rows are compared."""
    return headline(uneven=any(one.measure != "accuracy" for summary in summaries for one in summary.results))


def site_measures(summaries: Sequence["Summary"]) -> set[Measure]:
    return {summary.site_measure for summary in summaries if summary.site_measure}


@dataclass(frozen=True)
class Summary:
    """Of a row's cells, or of one of them."""

    row: Row
    outcomes: tuple[Outcome, ...]

    @cached_property
    def results(self) -> list[Result]:
        return [outcome.result for outcome in self.outcomes if outcome.result]

    @cached_property
    def site_measure(self) -> Measure | None:
        """None if no sites were compared. Runs that were stored at different times may differ in it."""
        held = [result.site_measure for result in self.results if result.site_scores]
        return headline(uneven="balanced_accuracy" in held) if held else None

    @cached_property
    def figures(self) -> list[dict[str, float | None]]:
        return [_figures(outcome, self.site_measure) for outcome in self.outcomes]

    def spread(self, figure: str) -> Spread | None:
        if not (values := [value for one in self.figures if (value := one.get(figure)) is not None]):
            return None
        return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)

    def count(self, status: str) -> int:
        return sum(outcome.status == status for outcome in self.outcomes)

    @property
    def strategy(self) -> str:
        return self.row.cells[0].settings.strategy

    @property
    def variant(self) -> str:
        variants = (", ".join(map(": ".join, result.variant.items())) for result in self.results)
        return "; ".join(dict.fromkeys(variants))

    @property
    def epsilon(self) -> float | None:
        """The most that any site spent, which is infinite without privacy."""
        spent = (client.epsilon for result in self.results for client in result.used)
        return max((math.inf if epsilon is None else epsilon for epsilon in spent), default=None)

    @property
    def private(self) -> bool | None:
        return all(result.private for result in self.results) if self.results else None

    @property
    def seeded(self) -> bool:
        """The noise was added, but from a seed, so that ε is no guarantee."""
        return self.private is False and self.epsilon != math.inf

    @property
    def lost_sites(self) -> int:
        return sum(client.status != "ok" for result in self.results for client in result.clients)


def summarise(bench: Bench, store: Store) -> list[Summary]:
    return [
        Summary(row, tuple(store.outcome(cell, bench.quality) for cell in row.cells)) for row in bench.rows
    ]
