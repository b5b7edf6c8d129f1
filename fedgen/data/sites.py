"""A natural split: which site each training image belongs to, and a name for it that is safe anywhere."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from fedgen.config.data import MAX_SITES
from fedgen.data.listing import Listing
from fedgen.data.names import distinct, identity, in_order, natural
from fedgen.errors import FedgenError
from fedgen.progress import Notice, Progress

Value = TypeVar("Value")

_LONGEST_NAME = 63
_ARCHIVE = re.compile(r"(?<=.)\.(npz|zip|csv|tsv|txt|parquet|tgz|tar|tar\.gz)\Z", re.IGNORECASE)


def by_source(sources: Sequence[str], progress: Progress) -> dict[str, str]:
    """Name each source by the end of its path, with as many folders as it takes to tell them apart."""
    paths = [Path(os.path.normpath(Path(source).absolute())) for source in sources]
    if repeated := [path for path, count in Counter(paths).items() if count > 1]:
        raise FedgenError(f"data.sites lists {repeated[0]} more than once; give each site its own source.")
    parts = [(*path.parts[:-1], _ARCHIVE.sub("", path.name)) for path in paths]
    while len(parts) > 1 and len({path[-1] for path in parts}) == 1 and min(map(len, parts)) > 2:
        parts = [path[:-1] for path in parts]
    depths = range(1, max(map(len, parts)))
    depth = next((depth for depth in depths if len({path[-depth:] for path in parts}) == len(parts)), 1)
    return _keyed(["-".join(path[-depth:]) for path in parts], sources, progress)


def by_name(sources: Mapping[object, object], progress: Progress) -> dict[str, object]:
    if not sources:
        raise FedgenError("The mapping of sites is empty; give at least one site and its data.")
    return _keyed([str(name) for name in sources], list(sources.values()), progress)


def by_column(listing: Listing, column: str, progress: Progress) -> tuple[list[str], NDArray[np.int64]]:
    """The sites' names, and each record's position among them."""
    if listing.sites is None:
        raise FedgenError(
            f"{listing.origin} is not a table, so it has no column {column!r}; "
            "drop data.site_column, or give one source per site in data.sites."
        )
    cells = [(site or "").strip() for site in listing.sites]
    if "" in cells:
        raise FedgenError(f"{listing.describe(cells.index(''))} has no site; fill in the column {column!r}.")
    names = distinct(cells)
    keyed = _keyed(names, names, progress)
    position = {identity(name): index for index, name in enumerate(keyed.values())}
    return list(keyed), np.array([position[identity(cell)] for cell in cells], np.int64)


def _keyed(names: Sequence[str], values: Sequence[Value], progress: Progress) -> dict[str, Value]:
    """`values` in natural order, under keys that differ even where file names ignore letter case."""
    if len(names) > MAX_SITES:
        raise FedgenError(f"The data has {len(names):,} sites; give at most {MAX_SITES:,}.")
    keyed: dict[str, Value] = {}
    taken: set[str] = set()
    # Names that are fit as they stand choose first, so that none of them is changed.
    for index in sorted(
        range(len(names)), key=lambda at: (_safe(names[at]) != names[at], natural(names[at]))
    ):
        stem = _safe(names[index])
        key, number = stem or "site-1", 1
        while key.lower() in taken:
            number += 1
            key = f"{stem[: _LONGEST_NAME - 6] or 'site'}-{number}"
        if key != stem:
            progress(Notice(f"The site {names[index]!r} is called {key} in this run."))
        taken.add(key.lower())
        keyed[key] = values[index]
    return {key: keyed[key] for key in in_order(keyed)}


def _safe(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name.replace("ß", "ss"))
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return re.sub(r"[^A-Za-z0-9._]+", "-", plain).strip("-._")[:_LONGEST_NAME]
