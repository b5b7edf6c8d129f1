"""A plan's table and plot."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from fedgen import files
from fedgen.benchmarks.csv_files import as_csv
from fedgen.benchmarks.planning import Forecast
from fedgen.benchmarks.plots import AXES, Line, Series, draw_on
from fedgen.errors import FedgenError
from fedgen.formatting import measure_name

_HEADER = "epsilon,sites,images_per_site,score,alone,federated,adapted,private\n"


def require_free(folder: Path) -> None:
    table = folder / "plan.csv"
    is_ours = table.is_file() and table.read_bytes().startswith(_HEADER.encode())
    if not is_ours and any(folder.glob("plan.*")):
        raise FedgenError(f"{folder} holds a plan.* that fedgen did not write; give --out another folder.")
    files.require_writable(table)


def write_plan(folder: Path, found: Forecast) -> None:
    lines = [
        {
            "epsilon": one.epsilon,
            "sites": one.sites,
            "images_per_site": found.site_size,
            "score": found.measure,
        }
        | {"alone": found.alone, "federated": one.federated, "adapted": one.adapted, "private": False}
        for one in found.points
    ]
    files.write_bytes(folder / "plan.csv", as_csv(lines).encode())
    figure = _plot(found)
    for kind in ("png", "pdf"):
        figure.savefig(content := io.BytesIO(), format=kind, dpi=150, bbox_inches="tight")
        files.write_bytes(folder / f"plan.{kind}", content.getvalue())


def _plot(found: Forecast) -> Figure:
    figure = Figure(figsize=(8.6, 3.8))
    figure.suptitle(f"Sites of {found.site_size:,} images each (one simulation; not private)")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, kind in zip(panels, ("federated", "adapted"), strict=True):
        lines: Series = {}
        for point in (point for point in found.points if point.federated is not None):
            line = lines.setdefault(f"{point.sites} sites", Line(len(lines)))
            line.points.append((point.epsilon, 100 * getattr(point, kind), 0))
        axes.axhline(100 * found.alone, color="#566472", linestyle="--", linewidth=1.2)
        axes.set(title=f"The {kind} classifier", xlabel=AXES["epsilon"][1])
        handles = draw_on(axes, lines, ticks=True)
    panels[0].set_ylabel(f"{measure_name(found.measure).capitalize()} (%)")
    panels[1].legend([*handles, panels[1].lines[0]], [*lines, "alone"], loc="lower right", frameon=False)
    return figure
