"""From a suite to its rows and cells. A row is one case at one point of the grid, with a cell per seed."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fedgen import strategies
from fedgen.benchmarks.migrations import stored_cells
from fedgen.benchmarks.suite import Layout, Quality, Quote, Source, Suite, name_of, read_suite, require_case
from fedgen.config.base import listed
from fedgen.config.baselines import TRAINED_AT_SITES
from fedgen.config.loading import any_job, changed, flat, given_values, load_settings
from fedgen.config.settings import Job, Settings
from fedgen.errors import FedgenError
from fedgen.runs.changes import identity
from fedgen.runs.folder import runs_of_earlier_formats

CELLS = "cells"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def axis_value(value: Any) -> str:
    """A setting's value as tables and plots show it."""
    if isinstance(value, tuple | list):
        return ",".join(map(axis_value, value))
    if isinstance(value, float):
        return "off" if value == float("inf") else f"{value:.12g}"
    return value if isinstance(value, str) else json.dumps(value)


@dataclass(frozen=True)
class Cell:
    """One run. `label` is for people; only the settings decide where it is kept.

    A cell of an earlier format keeps the name that it was `stored` under.
    """

    label: str
    settings: Settings
    stored: str = ""

    @cached_property
    def job(self) -> Job:
        return any_job(self.settings)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """What a baseline fills in for the settings under `local` that are left open."""
        is_baseline = self.job.strategy in TRAINED_AT_SITES
        return strategies.strategy_named(self.job.strategy).defaults(self.job) if is_baseline else {}

    @cached_property
    def _identity(self) -> dict[str, Any]:
        return identity(self.settings) | self.defaults

    @cached_property
    def training(self) -> str:
        """Equal for the cells whose sites do the same work."""
        if self.stored:
            return self.stored.rpartition("-")[0]
        job = self.job.at_the_sites()
        dealt = self.settings.model_dump(include={"data", "partition", "public", "codec"})
        parts = [job.model_dump(), dealt, self.defaults] if job.rounds == 1 else self._identity
        strategy = "".join(letter if letter.isalnum() else "_" for letter in job.strategy)
        return f"{strategy}-{digest(parts)}"

    @cached_property
    def name(self) -> str:
        return self.stored or f"{self.training}-{digest(self._identity)}"


@dataclass(frozen=True)
class Row:
    """`point` has this row's value on each axis of the grid."""

    case: str
    point: dict[str, Any]
    cells: tuple[Cell, ...]
    quotes: tuple[Quote, ...]


@dataclass(frozen=True)
class Bench:
    """`name` starts the outputs' file names. `local` says that engine=local was asked for."""

    name: str
    title: str
    rows: tuple[Row, ...]
    quality: Quality | None
    local: bool
    layout: Layout

    @cached_property
    def source_names(self) -> dict[str, str]:
        """Each `data.source` of the grid without its folder and suffix, if that tells them apart."""
        sources = [row.point["data.source"] for row in self.rows if "data.source" in row.point]
        names = {source: Path(source).stem or source for source in sources}
        return names if len(set(names.values())) == len(names) else dict(zip(names, names, strict=True))

    def shown(self, row: Row, key: str) -> str:
        """The row's value on one axis of the grid."""
        return self.source_names[row.point[key]] if key == "data.source" else axis_value(row.point[key])

    def cells(self, only: Sequence[str] = ()) -> list[Cell]:
        """Each distinct cell once, seed by seed, so that a stopped bench has whole tables."""
        rows = [row.cells for row in self.rows if not only or row.case in only]
        distinct: dict[str, Cell] = {}
        for cell in itertools.chain.from_iterable(zip(*rows, strict=True)):
            distinct.setdefault(cell.name, cell)
        return list(distinct.values())


def load_bench(
    source: Source,
    overrides: Iterable[str] = (),
    *,
    changes: Mapping[str, Any] | None = None,
    seeds: Sequence[int | str] | None = None,
    only: Sequence[str] = (),
    folder: Path | None = None,
    across: str | None = None,
    columns: str | Sequence[str] = (),
) -> Bench:
    """Read a suite, and check every cell's settings and the case names in `only`. `folder` is the bench's."""
    suite = read_suite(source)
    words = given_values(changes, overrides)
    for case in only:
        require_case(suite, case, "--only")
    if "seed" in words and seeds is not None:
        raise FedgenError("Both seed= and --seeds are given; keep one.")
    wanted = [words.pop("seed")] if "seed" in words else suite.seeds if seeds is None else seeds
    numbers = [load_settings({"seed": seed}).seed for seed in wanted]
    if not numbers:
        raise FedgenError("There are no seeds; list at least one.")
    if len(set(numbers)) < len(numbers):
        raise FedgenError(f"The seeds {axis_value(numbers)} hold one twice; list each once.")
    rows = tuple(_rows(suite, words, numbers))
    if folder:
        rows = _as_stored(rows, folder)
    for quote in suite.quoted:
        if not words and not any(quote in row.quotes for row in rows):
            raise FedgenError(f"The quoted figure {quote.accuracy:g} fits no row; correct its case or where.")
    local = str((suite.base | words).get("engine")).lower() == "local"
    if (across := across or suite.table.across) and across not in suite.grid:
        axes = f"use {' or '.join(suite.grid)}" if suite.grid else "leave it out, as there is no grid"
        raise FedgenError(f"A table cannot go across {across}, which is no axis of the grid; {axes}.")
    layout = Layout(across=across, columns=tuple(listed(columns or suite.table.columns)))
    return Bench(name_of(source), suite.title, rows, suite.quality, local, layout)


def _as_stored(rows: Sequence[Row], folder: Path) -> tuple[Row, ...]:
    """With the cells that the same words gave in an earlier format, where the bench in `folder` has them."""
    runs = list(runs_of_earlier_formats(folder.glob(f"{CELLS}/*")))
    if not runs:
        return tuple(rows)
    found = stored_cells({cell.name: cell.settings for row in rows for cell in row.cells}, runs)

    def stored(cell: Cell) -> Cell:
        return Cell(cell.label, *found[cell.name]) if cell.name in found else cell

    return tuple(replace(row, cells=tuple(map(stored, row.cells))) for row in rows)


def _rows(suite: Suite, words: dict[str, Any], seeds: Sequence[int]) -> Iterator[Row]:
    axes = [key for key in suite.grid if key not in words]
    for case, own in (suite.cases or {"": {}}).items():
        free = [key for key in axes if key not in own]
        points = []
        for values in itertools.product(*(suite.grid[key] for key in free)):
            try:
                settings = load_settings(suite.base | dict(zip(free, values, strict=True)) | own | words)
            except FedgenError as error:
                raise FedgenError(f"Case {case!r}: {error}" if case else str(error)) from None
            point = {key: flat(settings).get(key) for key in axes}
            parts = [case] if case else []
            parts += [f"{key}={axis_value(value)}" for key, value in point.items()]
            if point in points:
                raise FedgenError(f"The grid gives {', '.join(parts)} twice; list each value once.")
            points.append(point)
            cells = (Cell(", ".join([*parts, f"seed {n}"]), changed(settings, {"seed": n})) for n in seeds)
            quotes = (
                quote
                for quote in suite.quoted
                if quote.case in (None, case) and changed(settings, quote.where) == settings
            )
            yield Row(case, point, tuple(cells), tuple(quotes))
