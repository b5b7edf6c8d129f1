"""Writes settings.md, below its marker, from the settings classes and the docstrings under their fields."""

import ast
import inspect
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fedgen.config.settings import Settings
from fedgen.formatting import setting

PAGE = Path(__file__).with_name("settings.md")
MARKER = "<!-- `make docs` writes the rest of this page from fedgen/config. -->\n"
BOUNDED_IN_WORDS = ("privacy.epsilon", "privacy.delta")
FIRST = ("data", "partition", "privacy", "codec", "prior", "denoiser", "sampling", "fmf", "classifier")


def meanings(model: type[BaseModel]) -> dict[str, str]:
    found = {}
    for owner in (one for one in model.__mro__ if one.__module__.startswith("fedgen.")):
        [definition] = ast.parse(inspect.getsource(owner)).body
        for field, below in pairwise(ast.iter_child_nodes(definition)):
            match field, below:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[name] = " ".join(text.split())
    return found


def choices(annotation: Any) -> Iterator[Any]:
    for argument in get_args(annotation):
        yield from [argument] if get_origin(annotation) is Literal else choices(argument)


def allowed(field: FieldInfo) -> str:
    """As `a/b`, or as an interval."""
    bounds = {
        key: getattr(one, key)
        for one in field.metadata
        for key in ("ge", "gt", "le", "lt")
        if hasattr(one, key)
    }
    if not bounds:
        return "/".join(f"`{choice}`" for choice in choices(field.annotation))
    shown = {key: f"{bound:.10g}" for key, bound in bounds.items()}
    low, high = shown.get("ge", shown.get("gt")), shown.get("le", shown.get("lt", "∞"))
    return f"{'[' if 'ge' in bounds else '('}{low},{high}{']' if 'le' in bounds else ')'}"


def table(section: BaseModel, prefix: str) -> str:
    rows, meaning = ["Setting|Default|Values|Meaning", "-|-|-|-"], meanings(type(section))
    for name, value in section:
        if not isinstance(value, BaseModel):
            default = "" if value in (None, (), {}) else f"`{setting(value)}`"
            values = "" if prefix + name in BOUNDED_IN_WORDS else allowed(type(section).model_fields[name])
            rows.append(f"`{prefix}{name}`|{default}|{values}|{meaning[name]}")
    return "".join(f"|{row}|\n" for row in rows)


def page() -> str:
    parts, defaults = ["## General\n", table(Settings(), "")], dict(Settings())
    for name, section in (dict.fromkeys(FIRST) | defaults).items():
        if isinstance(section, BaseModel):
            about = re.sub(
                r"docs/(\w+)\.md", lambda m: f"[{m[1].title()}]({m[1]}.md)", type(section).__doc__ or ""
            )
            parts += [f"## {name}\n", *[f"{about}\n"] * bool(about), table(section, f"{name}.")]
    return "\n".join([PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER, *parts])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
