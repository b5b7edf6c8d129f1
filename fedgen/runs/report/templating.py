"""From a template and its facts to a page."""

import base64
import hashlib
from datetime import date
from functools import cache
from importlib.resources import files as package_files
from inspect import getmembers, isfunction
from pathlib import Path
from typing import Any

import jinja2

from fedgen import files, formatting
from fedgen.config.baselines import caveat
from fedgen.privacy.accounting.events import mechanism_of
from fedgen.runs.report import heatmaps, pictures

_PACKAGE = "fedgen.runs.report"


def write_page(path: Path, template: str, facts: dict[str, Any]) -> None:
    page = _environment().get_template(template).render(facts, today=date.today().isoformat())
    files.write_bytes(path, page.encode(errors="replace"))


def templates(package: str) -> jinja2.Environment:
    """All text that they are given is escaped."""
    loader = jinja2.PackageLoader(package)
    strict = jinja2.StrictUndefined
    return jinja2.Environment(
        loader=loader, autoescape=True, undefined=strict, trim_blocks=True, lstrip_blocks=True
    )


@cache
def _environment() -> jinja2.Environment:
    environment = templates(_PACKAGE)
    environment.filters.update(getmembers(formatting, isfunction), mechanism_of=mechanism_of, caveat=caveat)
    environment.filters["data_uri"] = pictures.data_uri
    style = package_files(_PACKAGE).joinpath("style.css").read_text(encoding="utf-8")
    style += "".join(f".h{index} {{ background: {shade}; }}\n" for index, shade in enumerate(heatmaps.SHADES))
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    environment.globals.update(style=style, style_digest=digest, shade_count=len(heatmaps.SHADES))
    return environment
