"""A plan's table and plot."""

from pathlib import Path
from typing import Any

from fedgen import files
from fedgen.benchmarks.csv_files import as_csv
from fedgen.benchmarks.planning import Forecast
from fedgen.benchmarks.plots import AXES, Line, Series, draw, saved
from fedgen.errors import FedgenError
from fedgen.formatting import measure_name

_HEADER = "epsilon,sites,images_per_site,score,alone,federated,adapted,private"
_PANELS = ("Federated, with local noise", "Federated, with shared noise", "Adapted, with local noise")
_GREY = -1  # the last look


def require_free(folder: Path) -> None:
    table = folder / "plan.csv"
    is_ours = table.is_file() and table.read_bytes().startswith(_HEADER.encode())
    if not is_ours and any(folder.glob("plan.*")):
        raise FedgenError(f"{folder} holds a plan.* that fedgen did not write; give --out another folder.")
    files.require_writable(table)


def write_plan(folder: Path, found: Forecast) -> None:
    def margin(score: float) -> float:
        low, high = found.interval(score)
        return 100 * max(high - score, score - low)

    rows: list[dict[str, Any]] = []
    alone = [(point.epsilon, 100 * found.alone, margin(found.alone)) for point in found.points]
    panels: dict[str, Series] = {}
    for point in found.points:
        facts = {"epsilon": point.epsilon, "sites": point.sites, "images_per_site": found.site_size}
        scores = {"federated": point.federated, "adapted": point.adapted}
        rows.append(
            facts
            | {"score": found.measure, "alone": found.alone}
            | scores
            | {"private": False, "shared": point.shared}
        )
        for kind in ("alone", "federated", "adapted", "shared"):
            ends = (None, None) if (score := rows[-1][kind]) is None else found.interval(score)
            rows[-1] |= zip((f"{kind}_low", f"{kind}_high"), ends, strict=True)
        for title, score in zip(_PANELS, (point.federated, point.shared, point.adapted), strict=True):
            lines = panels.setdefault(title, {"alone": Line(_GREY, 1, alone)})
            if score is not None:
                line = lines.setdefault(f"{point.sites} sites", Line(len(lines) - 1))
                line.points.append((point.epsilon, 100 * score, margin(score)))
    files.write_bytes(folder / "plan.csv", as_csv(rows).encode())
    figure = draw(panels, AXES["epsilon"][1], ticks=True, score=measure_name(found.measure).capitalize())
    figure.suptitle(
        f"Sites of {found.site_size:,} images each (one simulation, bars cover 95% intervals; not private)",
        y=1.03,
    )
    for kind in ("png", "pdf"):
        files.write_bytes(folder / f"plan.{kind}", saved(figure, kind))
