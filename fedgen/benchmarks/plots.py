"""The headline measure against ε, α, the number of clients and the bytes sent."""

import io
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from fedgen.benchmarks.cells import Bench, axis_value
from fedgen.benchmarks.markup import one_line
from fedgen.benchmarks.summary import Summary, measure_of
from fedgen.benchmarks.table import axis_name
from fedgen.config.loading import flat
from fedgen.formatting import measure_name, shorten
from fedgen.metrics import class_sizes, headline

AXES = {
    "epsilon": ("privacy.epsilon", "Privacy budget ε"),
    "alpha": ("partition.alpha", "Dirichlet α (lower is more skewed)"),
    "clients": ("partition.clients", "Number of clients"),
    "upload": ("", "Bytes sent per site"),
}
# Okabe and Ito's colours and a grey, which colour-blind readers can tell apart. Markers tell the rest apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c8c")
_MARKERS = "osD^vPX*<>"
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "svg.hashsalt": "fedgen", "pdf.fonttype": 42}
_DASHES = ("-", "--", "-.", (0, (1, 1)), (0, (5, 1, 1, 1, 1, 1)))
# Each has the colour and marker at its position, in every suite.
_METHODS = ("feddiff", "fedavg", "fedavg in rounds", "dense", "fedcvae", "ensemble", "central", "statistics")

# x, mean accuracy and its standard deviation, both in percent.
Point = tuple[float, float, float]


@dataclass(frozen=True)
class Line:
    """`look` is the position of its colour and marker. `quoted` are published points."""

    look: int
    dashes: int = 0
    points: list[Point] = field(default_factory=list)
    quoted: list[tuple[float, float]] = field(default_factory=list)


Series = dict[str, Line]


def plots(
    bench: Bench, summaries: Sequence[Summary], shortened: Callable[[Any], Any]
) -> Iterator[tuple[str, str, Figure]]:
    """Each one's name, caption and figure. Titles and legends are `shortened` of their paths."""
    score = measure_name(measure_of(summaries)).capitalize()
    for name, (key, label) in AXES.items():
        varies = not key or len({flat(summary.row.cells[0].settings)[key] for summary in summaries}) > 1
        if varies and (panels := series(summaries, key)):
            titled = {bench.source_names.get(source, source): lines for source, lines in panels.items()}
            figure = draw(shortened(titled), label, ticks=bool(key), score=score)
            yield name, f"{score} against {label[0].lower()}{label[1:]}", figure


def series(summaries: Sequence[Summary], key: str) -> dict[str, Series]:
    """A panel for each data set of the grid, with a line for each case and each point on the other axes.

    With no `key`, x is the upload.
    """
    panels: dict[str, Series] = {}
    looks = _looks(summaries)
    variations = dict[str, int]()
    measure = measure_of(summaries)
    for summary in summaries:
        row = summary.row
        method = _method(summary)
        if (accuracy := summary.spread(measure)) and (upload := summary.spread("upload_bytes_per_site")):
            others = ", ".join(
                f"{axis_name(axis)}={axis_value(value)}"
                for axis, value in row.point.items()
                if axis not in (key, "strategy", "data.source")
            )
            variation = variations.setdefault(others, len(variations))
            style = (looks[method], variation) if len(looks) > 1 else (looks[method] + variation, 0)
            lines = panels.setdefault(row.point.get("data.source", ""), {})
            line = lines.setdefault(", ".join(filter(None, [method, others])), Line(*style))
            x = flat(row.cells[0].settings)[key] if key else upload.mean
            line.points.append((x, 100 * accuracy.mean, 100 * (accuracy.deviation or 0)))
            # Quoted accuracies are plain ones, which stand for balanced ones only on even classes.
            if key and headline(*(class_sizes(one.metrics) for one in summary.results)) == "accuracy":
                line.quoted.extend((x, quote.accuracy) for quote in row.quotes)
    return panels


def _method(summary: Summary) -> str:
    is_named = summary.row.case and "strategy" not in summary.row.point
    return summary.row.case if is_named else ", ".join(filter(None, [summary.row.case, summary.strategy]))


def _looks(summaries: Sequence[Summary]) -> dict[str, int]:
    """The first case of each built-in method has that method's. The rest take those that are left."""
    firsts: dict[str, str] = {}
    for one in summaries:
        kind = f"{one.strategy} in rounds" if one.row.cells[0].settings.rounds > 1 else one.strategy
        firsts.setdefault(kind, _method(one))
    fixed = {firsts[kind]: look for look, kind in enumerate(_METHODS) if kind in firsts}
    free = (look for look in itertools.count() if look not in fixed.values())
    return {
        name: fixed[name] if name in fixed else next(free) for name in dict.fromkeys(map(_method, summaries))
    }


@matplotlib.rc_context(_STYLE)
def draw(panels: dict[str, Series], label: str, *, ticks: bool, score: str = "Accuracy") -> Figure:
    figure = Figure(figsize=(1 + 4.2 * len(panels), 3.6))
    handles = dict[str, Line2D]()
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, lines) in zip(row, panels.items(), strict=True):
        axes.set(xlabel=label, title=shorten(one_line(title), 40))
        handles |= dict(zip(lines, _draw_on(axes, lines, ticks=ticks), strict=True))
    if any(line.quoted for lines in panels.values() for line in lines.values()):
        handles["hollow: quoted"] = Line2D([], [], ls="", marker="o", color="#566472", fillstyle="none")
    bottom, top = row[0].get_ylim()
    row[0].set(ylabel=f"{score} (%)", ylim=(max(bottom, -2), min(top, 102)))
    legend = row[-1].legend(
        handles.values(),
        ["-"] * len(handles),
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize=8,
        handlelength=3,
        ncols=math.ceil(len(handles) / 20),
    )
    # Set afterwards, as a legend leaves out labels that start with an underscore.
    for text, name in zip(legend.get_texts(), handles, strict=True):
        text.set_text(shorten(one_line(name), 60))
    return figure


def _draw_on(axes: Axes, lines: Series, *, ticks: bool) -> list[Line2D]:
    """Gives each line's handle, for a legend."""
    axes.set_xscale("log")
    places = _places(axes, sorted({x for line in lines.values() for x, _, _ in line.points}), ticks)
    handles = []
    for line in lines.values():
        colour = _COLOURS[line.look % len(_COLOURS)]
        marker = _MARKERS[(line.look + line.dashes) % len(_MARKERS)]
        dashes: Any = _DASHES[line.dashes % len(_DASHES)]
        xs, means, deviations = zip(*sorted(line.points), strict=True)
        at = [places[x] for x in xs]
        finite = sum(map(math.isfinite, xs))
        axes.errorbar(
            at, means, deviations, fmt=marker, color=colour, capsize=2, elinewidth=0.8, markersize=5
        )
        # "off" is not on the scale, so the line to it is dotted.
        axes.plot(at[:finite], means[:finite], color=colour, linewidth=1.3, linestyle=dashes)
        axes.plot(at[max(finite - 1, 0) :], means[max(finite - 1, 0) :], ":", color=colour, linewidth=1.3)
        for x, accuracy in line.quoted:
            axes.plot(places[x], accuracy, marker, color=colour, markersize=7, fillstyle="none")
        handles.append(Line2D([], [], color=colour, marker=marker, markersize=5, lw=1.3, ls=dashes))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e3e7eb")
    axes.set_axisbelow(True)
    return handles


def _places(axes: Axes, xs: Sequence[float], ticks: bool) -> dict[float, float]:
    """Where each x is drawn, with infinity a step beyond the rest and set off by a rule."""
    places = {x: x for x in xs if math.isfinite(x)}
    if math.inf in xs:
        low = min(places, default=1)
        high = max(places, default=1)
        step = max(2, (high / low) ** 0.3)
        places[math.inf] = high * step
        axes.axvline(high * math.sqrt(step), color="#9aa5b1", linewidth=0.8, linestyle="--")
    low = min(places.values())
    high = max(places.values())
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


@matplotlib.rc_context(_STYLE)
def saved(figure: Figure, kind: str) -> bytes:
    """Without a date, so that equal results give equal files."""
    content = io.BytesIO()
    undated = {"CreationDate" if kind == "pdf" else "Date": None}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format=kind, dpi=150, bbox_inches="tight", metadata=undated)
    return content.getvalue()
