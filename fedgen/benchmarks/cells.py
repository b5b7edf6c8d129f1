"""From a suite to its rows and cells. A row is one case at one point of the grid, with a cell per seed."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

from fedgen import strategies
from fedgen.benchmarks.suite import Layout, Quality, Quote, Source, Suite, name_of, read_suite, require_case
from fedgen.config.base import listed
from fedgen.config.baselines import TRAINED_AT_SITES
from fedgen.config.loading import any_job, changed, flat, given_values, load_settings, stated, under_revision
from fedgen.config.migrations import FORMER_DEFAULTS
from fedgen.config.settings import Job, Settings
from fedgen.errors import FedgenError
from fedgen.runs.changes import identity
from fedgen.runs.folder import is_run, read_run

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

    The first release did not put the `defaults` in its cells' hashes.
    """

    label: str
    settings: Settings
    hashes_defaults: bool = True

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
        return identity(self.settings) | (self.defaults if self.hashes_defaults else {})

    @cached_property
    def training(self) -> str:
        """Equal for the cells whose sites do the same work."""
        job = self.job.at_the_sites()
        data = {
            key.removeprefix("data."): one for key, one in self._identity.items() if key.startswith("data.")
        }
        parts = [
            job.model_dump(),
            data,
            self.settings.partition.model_dump(),
            self.settings.public.model_dump(),
        ]
        parts += [self.settings.codec.model_dump()] if job.codec.is_encoder else []
        parts += [self.defaults] if self.defaults and self.hashes_defaults else []
        strategy = "".join(letter if letter.isalnum() else "_" for letter in job.strategy)
        return f"{strategy}-{digest(parts if self.job.rounds == 1 else self._identity)}"

    @cached_property
    def name(self) -> str:
        return f"{self.training}-{digest(self._identity)}"

    def as_stored(self, folder: Path | None) -> "Cell":
        """The cell that the same words gave in an earlier release, if the bench in `folder` has run it."""
        if folder is None or not (folder / CELLS).exists():
            return self
        settings = load_settings({"privacy.unit": FORMER_DEFAULTS["privacy.unit"]} | stated(self.settings))
        earlier = [Cell(self.label, settings)]
        if not settings.codec.is_encoder:
            earlier.append(Cell(self.label, under_revision(settings, 1), hashes_defaults=False))
        return next((cell for cell in earlier if _is_from_before(folder / CELLS / cell.name)), self)


def _is_from_before(path: Path) -> bool:
    """A later cell that states the former unit has the same name, but is no stand-in for the default."""
    with suppress(FedgenError):
        return read_run(path).settings.data.copies == FORMER_DEFAULTS["data.copies"]
    return is_run(path)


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
    suite, words = read_suite(source), given_values(changes, overrides)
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
    rows = tuple(_rows(suite, words, numbers, folder))
    for quote in suite.quoted:
        if not words and not any(quote in row.quotes for row in rows):
            raise FedgenError(f"The quoted figure {quote.accuracy:g} fits no row; correct its case or where.")
    local = str((suite.base | words).get("engine")).lower() == "local"
    if (across := across or suite.table.across) and across not in suite.grid:
        axes = f"use {' or '.join(suite.grid)}" if suite.grid else "leave it out, as there is no grid"
        raise FedgenError(f"A table cannot go across {across}, which is no axis of the grid; {axes}.")
    layout = Layout(across=across, columns=tuple(listed(columns or suite.table.columns)))
    return Bench(name_of(source), suite.title, rows, suite.quality, local, layout)


def _value(settings: Settings, key: str) -> Any:
    """Also of a setting that a dump leaves out."""
    return flat(settings).get(key) if key.startswith("options.") else attrgetter(key)(settings)


def _rows(suite: Suite, words: dict[str, Any], seeds: Sequence[int], folder: Path | None) -> Iterator[Row]:
    axes = [key for key in suite.grid if key not in words]
    for case, own in (suite.cases or {"": {}}).items():
        free = [key for key in axes if key not in own]
        points = []
        for values in itertools.product(*(suite.grid[key] for key in free)):
            try:
                settings = load_settings(suite.base | dict(zip(free, values, strict=True)) | own | words)
            except FedgenError as error:
                raise FedgenError(f"Case {case!r}: {error}" if case else str(error)) from None
            point = {key: _value(settings, key) for key in axes}
            parts = [case] * bool(case) + [f"{key}={axis_value(value)}" for key, value in point.items()]
            if point in points:
                raise FedgenError(f"The grid gives {', '.join(parts)} twice; list each value once.")
            points.append(point)
            cells = (Cell(", ".join([*parts, f"seed {n}"]), changed(settings, {"seed": n})) for n in seeds)
            quotes = (
                quote
                for quote in suite.quoted
                if quote.case in (None, case) and changed(settings, quote.where) == settings
            )
            yield Row(case, point, tuple(cell.as_stored(folder) for cell in cells), tuple(quotes))
