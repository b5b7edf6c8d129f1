"""A suite file as it is written. `cells` expands it, and checks the settings in it."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError, field_validator

from fedgen import files
from fedgen.config.base import Section, listed
from fedgen.config.loading import given_values
from fedgen.config.yaml_text import read_yaml
from fedgen.errors import FedgenError


def _dotted(tree: Any) -> Any:
    return given_values(tree) if tree is None or isinstance(tree, Mapping) else tree


Source = str | os.PathLike[str] | Mapping[str, Any]
Values = Annotated[dict[str, Any], BeforeValidator(_dotted)]
Text = Annotated[str, Field(min_length=1, max_length=500)]


class Quality(Section):
    """`samples` caps the real and the synthetic images alike. `size` replaces the encoder's input side."""

    encoder: Text
    samples: int = Field(default=2000, ge=10, le=50_000)
    size: int | None = Field(default=None, ge=8, le=1024)


class Quote(Section):
    """A published accuracy, in percent, for the rows of `case` whose settings agree with `where`."""

    case: Text | None = None
    where: Values = Field(default_factory=dict)
    accuracy: float = Field(ge=0, le=100)
    source: Text


class Layout(Section):
    """`across` is the axis of the grid that the paper's table has in its columns. `columns` are figures."""

    across: Text | None = None
    columns: Annotated[tuple[Text, ...], BeforeValidator(listed)] = ()


class Suite(Section):
    title: Text
    base: Values = Field(default_factory=dict)
    cases: dict[Text, Values] = Field(default_factory=dict)
    grid: Values = Field(default_factory=dict)
    seeds: Annotated[tuple[int, ...], BeforeValidator(listed)] = Field(default=(0,), min_length=1)
    quality: Quality | None = None
    quoted: tuple[Quote, ...] = ()
    table: Layout = Layout()

    @field_validator("quality", mode="before")
    @classmethod
    def _name_alone(cls, quality: Any) -> Any:
        return {"encoder": quality} if isinstance(quality, str) else quality

    @field_validator("grid")
    @classmethod
    def _axes_are_lists(cls, grid: dict[str, Any]) -> dict[str, Any]:
        for key, values in grid.items():
            if not (isinstance(values, list | tuple) and values):
                raise ValueError(f"should give {key} a list of values, such as [1, 10]")
        return grid


def name_of(source: Source) -> str:
    return "suite" if isinstance(source, Mapping) else files.user_path(source).stem


def read_suite(source: Source) -> Suite:
    path = "The suite" if isinstance(source, Mapping) else files.user_path(source)
    if isinstance(path, Path) and not path.is_file():
        raise FedgenError(f"There is no suite file at {path}; give a YAML file, before any KEY=VALUE.")
    tree = read_yaml(path) if isinstance(path, Path) else source
    if not isinstance(tree, Mapping):
        raise FedgenError(f"{path} holds no suite; write lines such as 'grid: {{privacy.epsilon: [1, 10]}}'.")
    try:
        parts = {key: value for key, value in tree.items() if value is not None}
        suite = Suite.model_validate({"title": name_of(source)} | parts)
    except ValidationError as error:
        raise FedgenError(_explain(path, error)) from None
    if any("seed" in values for values in (suite.base, suite.grid, *suite.cases.values())):
        raise FedgenError(f"{path} sets seed among the settings; list the seeds as 'seeds: [0, 1, 2]'.")
    for quote in suite.quoted:
        if quote.case is not None:
            require_case(suite, quote.case, f"A quoted figure in {path}")
    return suite


def require_case(suite: Suite, name: str, who: str) -> None:
    if name not in suite.cases:
        nearest = difflib.get_close_matches(name, suite.cases, 1, 0)
        remedy = f"did you mean {nearest[0]!r}?" if nearest else "leave it out, as the suite has no cases."
        raise FedgenError(f"{who} names the unknown case {name!r}; {remedy}")


def _explain(path: Path | str, error: ValidationError) -> str:
    # A misspelt key is also reported as a missing one, which says less.
    first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    *parents, last = first["loc"]
    place = ".".join(str(part + 1 if isinstance(part, int) else part) for part in first["loc"])
    if first["type"] == "extra_forbidden":
        parts: dict[str | int, type[Section]] = {"quality": Quality, "quoted": Quote, "table": Layout}
        known = (parts[parents[0]] if parents else Suite).model_fields
        remedy = f"use {', '.join(known)}" + ("" if parents else ", and put settings under base")
        return f"{path} has the unknown key '{place}'; {remedy}."
    if first["type"] == "missing":
        return f"{path} lacks {place}; add '{last}' there."
    plain = {"dict_type": "be a mapping", "model_type": "be a mapping", "tuple_type": "be a list"}
    reason = plain.get(first["type"]) or first["msg"].partition("should ")[2].partition(", unable")[0]
    return f"In {path}, {place} should {reason or 'be text'}; correct it there."
