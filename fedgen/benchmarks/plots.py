"""Accuracy against ε, α, the number of clients and the bytes sent."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from fedgen.benchmarks.cells import axis_value
from fedgen.benchmarks.markup import one_line
from fedgen.benchmarks.summary import Summary
from fedgen.benchmarks.table import axis_name
from fedgen.config.loading import flat
from fedgen.formatting import shorten

AXES = {
    "epsilon": ("privacy.epsilon", "Privacy budget ε"),
    "alpha": ("partition.alpha", "Dirichlet α (lower is more skewed)"),
    "clients": ("partition.clients", "Number of clients"),
    "upload": ("", "Bytes sent per site"),
}
# Okabe and Ito's colours, which stay apart for colour-blind readers. Markers tell the rest apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "osD^vPX*<>"
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "svg.hashsalt": "fedgen", "pdf.fonttype": 42}

# Each line's points: x, mean accuracy and its standard deviation, both in percent.
Series = dict[str, list[tuple[float, float, float]]]


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    svg: bytes
    pdf: bytes


def plots(summaries: Sequence[Summary]) -> Iterator[Plot]:
    for name, (key, label) in AXES.items():
        varies = not key or len({flat(summary.row.cells[0].settings)[key] for summary in summaries}) > 1
        if varies and (lines := series(summaries, key)):
            with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing")
                figure = draw(lines, label, ticks=bool(key))
                svg, pdf = _saved(figure, "svg", "Date"), _saved(figure, "pdf", "CreationDate")
            yield Plot(name, f"Accuracy against {label[0].lower()}{label[1:]}", svg, pdf)


def series(summaries: Sequence[Summary], key: str) -> Series:
    """A line for each case and each point on the other axes. With no `key`, x is the upload."""
    lines: Series = {}
    for summary in summaries:
        row, accuracy, upload = (
            summary.row,
            summary.spread("accuracy"),
            summary.spread("upload_bytes_per_site"),
        )
        if accuracy and upload:
            others = [
                axis_value(value) if axis == "strategy" else f"{axis_name(axis)}={axis_value(value)}"
                for axis, value in row.point.items()
                if axis != key
            ]
            name = ", ".join(filter(None, [row.case, *others])) or summary.strategy
            x = flat(row.cells[0].settings)[key] if key else upload.mean
            lines.setdefault(name, []).append((x, 100 * accuracy.mean, 100 * (accuracy.deviation or 0)))
    return lines


def draw(lines: Series, label: str, *, ticks: bool) -> Figure:
    figure = Figure(figsize=(5.2, 3.6))
    axes = figure.add_subplot(xlabel=label, ylabel="Accuracy (%)")
    handles = draw_on(axes, lines, ticks=ticks)
    bottom, top = axes.get_ylim()
    axes.set_ylim(max(bottom, -2), min(top, 102))
    columns = math.ceil(len(lines) / 20)
    legend = axes.legend(
        handles,
        ["-"] * len(lines),
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize=8,
        ncols=columns,
    )
    # Set afterwards, as a legend leaves out labels that start with an underscore.
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set_text(shorten(one_line(name), 60))
    return figure


def draw_on(axes: Axes, lines: Series, *, ticks: bool) -> list[Line2D]:
    """Gives each line's marker, for a legend."""
    axes.set_xscale("log")
    places = _places(axes, sorted({x for points in lines.values() for x, _, _ in points}), ticks)
    handles = []
    for index, points in enumerate(lines.values()):
        colour, marker = _COLOURS[index % len(_COLOURS)], _MARKERS[index % len(_MARKERS)]
        xs, means, deviations = zip(*sorted(points), strict=True)
        at, finite = [places[x] for x in xs], sum(map(math.isfinite, xs))
        axes.errorbar(at, means, deviations, fmt="none", color=colour, capsize=2, elinewidth=0.8)
        # "off" is not on the scale, so the line to it is dotted.
        axes.plot(at[:finite], means[:finite], color=colour, linewidth=1.3)
        axes.plot(at[max(finite - 1, 0) :], means[max(finite - 1, 0) :], ":", color=colour, linewidth=1.3)
        handles += axes.plot(at, means, marker, color=colour, markersize=5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e3e7eb")
    axes.set_axisbelow(True)
    return handles


def _places(axes: Axes, xs: Sequence[float], ticks: bool) -> dict[float, float]:
    """Where each x is drawn, with infinity a step beyond the rest and set off by a rule."""
    places = {x: x for x in xs if math.isfinite(x)}
    if math.inf in xs:
        low, high = min(places, default=1), max(places, default=1)
        step = max(2, (high / low) ** 0.3)
        places[math.inf] = high * step
        axes.axvline(high * math.sqrt(step), color="#9aa5b1", linewidth=0.8, linestyle="--")
    low, high = min(places.values()), max(places.values())
    if ticks:
        axes.set_xticks(list(places.values()), [axis_value(x) for x in places])
        axes.minorticks_off()
    else:
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 50 * low else (1,)))
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    margin = max(1.15 if ticks else 1.7, (high / low) ** 0.06)
    axes.set_xlim(low / margin, high * margin)
    return places


def _saved(figure: Figure, kind: str, date_field: str) -> bytes:
    """Without a date, so that equal results give equal files."""
    content = io.BytesIO()
    figure.savefig(content, format=kind, bbox_inches="tight", metadata={date_field: None})
    return content.getvalue()
