"""The two CSV files: a line for each cell, and a line for each row. Accuracies are fractions in both."""

import csv
import io
from collections.abc import Callable, Sequence
from typing import Any

from fedgen.benchmarks.cells import Bench
from fedgen.benchmarks.store import Outcome
from fedgen.benchmarks.summary import (
    FIGURES,
    QUALITY_FIGURES,
    Summary,
    epsilon_spent,
    figures,
    site_figures,
    variant,
)
from fedgen.config.loading import flat
from fedgen.formatting import csv_text, setting

Line = dict[str, Any]


def cell_lines(bench: Bench, summaries: Sequence[Summary]) -> list[Line]:
    names = FIGURES + site_figures(summaries)
    pairs = [(summary.row.case, outcome) for summary in summaries for outcome in summary.outcomes]
    return [{"case": case} | _cell(bench, outcome, names) for case, outcome in pairs]


def row_lines(bench: Bench, summaries: Sequence[Summary]) -> list[Line]:
    names = FIGURES + site_figures(summaries)
    return [_row(bench, summary, names) for summary in summaries]


def _cell(bench: Bench, outcome: Outcome, names: tuple[str, ...]) -> Line:
    cell, result, record, scores = outcome.cell, outcome.result, outcome.record, outcome.quality
    values, settings = figures(outcome), flat(cell.settings)
    settings |= {key: value for key, value in cell.defaults.items() if key in settings}
    if not cell.settings.partition.clients_are_known:
        settings["partition.clients"] = result and len(result.clients)
    line: Line = {
        "strategy": settings.pop("strategy"),
        "seed": settings.pop("seed"),
        "status": outcome.status,
    }
    line |= {name: values[name] for name in names}
    if "site_alone" in names:
        line["site_measure"] = result.site_measure if result and result.site_scores else None
    line |= {
        "sites_seconds": result and result.stages.get("sites"),
        "epsilon_spent": result and epsilon_spent(result),
        "private": result and result.private,
        "variant": result and variant(result),
        "evaluation": result and result.evaluation,
        "sites_used": result and sum(client.status == "ok" for client in result.clients),
    }
    if bench.quality:
        line |= {name: values[name] for name in QUALITY_FIGURES}
        line |= {f"quality_{name}": getattr(scores, name, None) for name in _ABOUT_QUALITY}
    line |= {"cause": record.cause if outcome.status == "failed" else None, "run": f"cells/{cell.name}"}
    line |= record.model_dump(include={"borrowed_from", "resumed", "workers", "threads", "hardware"})
    line["versions"] = result and " ".join(f"{name}={number}" for name, number in result.versions.items())
    return line | {key: value for key, value in settings.items() if key not in ("engine", "ray.address")}


_ABOUT_QUALITY = ("encoder", "size", "samples", "classes", "private")


def _row(bench: Bench, summary: Summary, names: tuple[str, ...]) -> Line:
    line: Line = {"case": summary.row.case, "strategy": summary.strategy} | summary.row.point
    line |= {"variant": summary.variant, "n": len(summary.results)}
    line |= {status: summary.count(status) for status in ("failed", "pending")}
    for name in names + (QUALITY_FIGURES if bench.quality else ()):
        spread = summary.spread(name)
        line |= {f"{name}_mean": spread and spread.mean, f"{name}_std": spread and spread.deviation}
    if "site_alone" in names:
        line["site_measure"] = summary.site_measure
    quotes = summary.row.quotes
    return line | {
        "epsilon_spent": summary.epsilon,
        "private": all(result.private for result in summary.results) if summary.results else None,
        "lost_sites": summary.lost_sites,
        "quoted_accuracy": "; ".join(f"{quote.accuracy / 100:.10g}" for quote in quotes),
        "quoted_source": "; ".join(quote.source for quote in quotes),
    }


def rewritten(lines: Sequence[Line], change: Callable[[str], str]) -> list[Line]:
    """With each text through `change`."""

    def field(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(field, value))
        return change(value) if isinstance(value, str) else value

    return [{name: field(value) for name, value in line.items()} for line in lines]


def as_csv(lines: Sequence[Line]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns := list({name: None for line in lines for name in line}))
    writer.writerows([_field(line.get(name)) for name in columns] for line in lines)
    return text.getvalue()


def _field(value: Any) -> str:
    if isinstance(value, str):
        return csv_text(" ".join(value.split()))
    if isinstance(value, float):
        return f"{value:.10g}"
    return "" if value is None else setting(value)
