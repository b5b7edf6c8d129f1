"""The two CSV files: a line for each cell, and a line for each row. Accuracies are fractions in both."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from fedgen.benchmarks.cells import Bench
from fedgen.benchmarks.summary import FIGURES, QUALITY_FIGURES, Summary, further_figures
from fedgen.config.loading import flat
from fedgen.formatting import csv_text, setting

Line = dict[str, Any]


def lines_of(bench: Bench, summaries: Sequence[Summary]) -> tuple[list[Line], list[Line]]:
    """Those of the rows, and those of the cells."""
    names = FIGURES + further_figures(summaries)
    singles = (Summary(summary.row, (outcome,)) for summary in summaries for outcome in summary.outcomes)
    return [_row(bench, one, names) for one in summaries], [_cell(bench, one, names) for one in singles]


def _cell(bench: Bench, summary: Summary, names: tuple[str, ...]) -> Line:
    (outcome,) = summary.outcomes
    cell = outcome.cell
    result = outcome.result
    record = outcome.record
    settings = flat(cell.settings)
    settings |= {key: value for key, value in cell.defaults.items() if key in settings}
    if not cell.settings.partition.clients_are_known:
        settings["partition.clients"] = result and len(result.clients)
    line: Line = {
        "case": summary.row.case,
        "strategy": settings.pop("strategy"),
        "seed": settings.pop("seed"),
        "status": outcome.status,
    }
    line |= {name: summary.figures[0].get(name) for name in names}
    if "site_alone" in names:
        line["site_measure"] = summary.site_measure
    line |= {
        "sites_seconds": result and result.stages.get("sites"),
        "epsilon_spent": summary.epsilon,
        "private": summary.private,
        "variant": result and summary.variant,
        "evaluation": result and result.evaluation,
        "sites_used": result and len(result.used),
    }
    if bench.quality:
        line |= {name: summary.figures[0].get(name) for name in QUALITY_FIGURES}
        line |= {f"quality_{name}": getattr(outcome.quality, name, None) for name in _ABOUT_QUALITY}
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
        "private": summary.private,
        "lost_sites": summary.lost_sites,
        "quoted_accuracy": "; ".join(f"{quote.accuracy / 100:.10g}" for quote in quotes),
        "quoted_source": "; ".join(quote.source for quote in quotes),
    }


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
