"""The figures of each cell, and their mean and spread over a row's seeds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from fedgen.benchmarks.cells import Bench, Row
from fedgen.benchmarks.store import Outcome, Store
from fedgen.metrics import Measure, headline
from fedgen.runs.result import Result

FIGURES = (
    "accuracy",
    "balanced_accuracy",
    "auroc",
    "seconds",
    "upload_bytes_per_site",
    "upload_bytes",
    "noise_multiplier",
)
# Means over the sites. `elsewhere` is on each other site's own test images.
SITE_FIGURES = (
    "site_alone",
    "site_federated",
    "site_adapted",
    "site_federated_elsewhere",
    "site_adapted_elsewhere",
)
QUALITY_FIGURES = ("frechet", "class_frechet", "coverage")


@dataclass(frozen=True)
class Spread:
    """`deviation` is the sample standard deviation, which one value does not have."""

    mean: float
    deviation: float | None


def figures(outcome: Outcome, site_measure: Measure | None = None) -> dict[str, float | None]:
    """The sites' figures are in the `site_measure`, by default the one that the run compared them by."""
    values: dict[str, float | None] = dict.fromkeys(FIGURES + SITE_FIGURES + QUALITY_FIGURES)
    if result := outcome.result:
        uploads = [client.upload_bytes for client in result.clients if client.status == "ok"]
        values |= {
            "accuracy": result.accuracy,
            "balanced_accuracy": result.metrics.get("balanced_accuracy"),
            "auroc": result.metrics.get("auroc"),
            "seconds": result.seconds,
            "upload_bytes_per_site": statistics.fmean(uploads),
            "upload_bytes": sum(uploads),
            "noise_multiplier": result.noise_multiplier,
        }
        values |= _at_home(result, site_measure or result.site_measure)
        values |= _elsewhere(result) if site_measure in (None, result.site_measure) else {}
    if outcome.quality:
        values |= {name: getattr(outcome.quality, name) for name in QUALITY_FIGURES}
    return values


def _at_home(result: Result, measure: Measure) -> dict[str, float]:
    scored = [client.comparison.metrics for client in result.clients if client.comparison]
    kinds = next(iter(scored), {})
    return {f"site_{kind}": statistics.fmean(one[kind][measure] for one in scored) for kind in kinds}


def _elsewhere(result: Result) -> dict[str, float]:
    scores = {client.name: client.scores for client in result.clients if client.scores}
    pairs = [
        (scores[site]["federated"], found["adapted"])
        for client in result.clients
        for site, found in (client.comparison.elsewhere if client.comparison else {}).items()
        if site in scores and "adapted" in found
    ]
    return dict(zip(SITE_FIGURES[-2:], map(statistics.fmean, zip(*pairs, strict=True)), strict=False))


def site_figures(summaries: Sequence["Summary"]) -> tuple[str, ...]:
    """Those that some row has."""
    return tuple(name for name in SITE_FIGURES if any(summary.spread(name) for summary in summaries))


def measure_of(summaries: Sequence["Summary"]) -> Measure:
    """The one measure by which all rows are compared."""
    return headline(uneven=any(one.measure != "accuracy" for summary in summaries for one in summary.results))


def site_measures(summaries: Sequence["Summary"]) -> set[Measure]:
    return {summary.site_measure for summary in summaries if summary.site_measure}


def epsilon_spent(result: Result) -> float:
    """The most that any site spent, which is infinite without privacy."""
    spent = [client.epsilon for client in result.clients if client.status == "ok"]
    return max(float("inf") if epsilon is None else epsilon for epsilon in spent)


def variant(result: Result) -> str:
    return ", ".join(f"{part}: {choice}" for part, choice in result.variant.items())


@dataclass(frozen=True)
class Summary:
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

    def spread(self, figure: str) -> Spread | None:
        found = (figures(outcome, self.site_measure)[figure] for outcome in self.outcomes)
        if not (values := [value for value in found if value is not None]):
            return None
        return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)

    def count(self, status: str) -> int:
        return sum(outcome.status == status for outcome in self.outcomes)

    @property
    def strategy(self) -> str:
        return self.row.cells[0].settings.strategy

    @property
    def variant(self) -> str:
        return "; ".join(dict.fromkeys(map(variant, self.results)))

    @property
    def epsilon(self) -> float | None:
        return max(map(epsilon_spent, self.results), default=None)

    @property
    def seeded(self) -> bool:
        """The noise was added, but from a seed, so that ε is no guarantee."""
        return any(not result.private and epsilon_spent(result) < float("inf") for result in self.results)

    @property
    def lost_sites(self) -> int:
        return sum(client.status != "ok" for result in self.results for client in result.clients)


def summarise(bench: Bench, store: Store) -> list[Summary]:
    return [
        Summary(row, tuple(store.outcome(cell, bench.quality) for cell in row.cells)) for row in bench.rows
    ]
