"""A natural split: which site each image belongs to, and a name for it that is safe anywhere."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.config.data import MAX_SITES
from fedgen.data.listing import Listing, Request
from fedgen.data.names import distinct, identity, in_order, natural
from fedgen.errors import FedgenError
from fedgen.partitioners import group

Sites = dict[str, NDArray[np.int64]]
_LONGEST_NAME = 63
_ARCHIVE = re.compile(r"(?<=.)\.(npz|zip|csv|tsv|txt|xlsx|jsonl|parquet|tgz|tar|tar\.\w+)\Z", re.IGNORECASE)


def names_of_paths(sources: Sequence[str]) -> list[str]:
    """The end of each path, with as many folders as it takes to tell them apart."""
    paths = [Path(os.path.normpath(Path(source).absolute())) for source in sources]
    if repeated := [path for path, count in Counter(paths).items() if count > 1]:
        raise FedgenError(f"data.sites lists {repeated[0]} more than once; give each site its own source.")
    parts = [(*path.parts[:-1], _ARCHIVE.sub("", path.name)) for path in paths]
    while len(parts) > 1 and len({path[-1] for path in parts}) == 1 and min(map(len, parts)) > 2:
        parts = [path[:-1] for path in parts]
    depths = range(1, max(map(len, parts)))
    depth = next((depth for depth in depths if len({path[-depth:] for path in parts}) == len(parts)), 1)
    return ["-".join(path[-depth:]) for path in parts]


def spelled(listings: Sequence[Listing], names: Sequence[str], request: Request) -> dict[str, str]:
    """Each site's name in this run, and in its records. `names` are those of sources that are sites."""
    if names or not (listings and request.settings.has_sites and request.for_training):
        return {name: name for name in names}
    if not all(cells := [(site or "").strip() for site in listings[0].sites or [""]]):
        remedy = "drop data.site_column or {site}, or give one source per site in data.sites"
        raise FedgenError(f"{listings[0].origin} is not a table or a folder that names sites; {remedy}.")
    return keyed(spellings := distinct(cells), spellings, request)


def shares(owners: Sequence[str], sites: dict[str, str]) -> Sites | None:
    """Each site's indices into records, given the identities of their sites. A test image may have none."""
    position = {identity(name): index for index, name in enumerate(sites.values())}
    owner = np.array([position.get(site, len(sites)) for site in owners], np.int64)
    return dict(zip(sites, group(owner, len(sites) + 1), strict=False)) or None


def among(sites: Sites | None, chosen: NDArray[np.bool_]) -> Sites | None:
    """Each site's indices into the `chosen` records alone."""
    place = np.cumsum(chosen) - 1
    return sites and {name: place[share[chosen[share]]] for name, share in sites.items()}


def of_records(listings: Sequence[Listing], kept: NDArray[np.bool_]) -> list[str]:
    """The identity of each `kept` record's site, which is empty if it has none."""
    cells = (site for one in listings for site in one.sites or [""] * len(one.images))
    return [identity(site) if site else "" for site in compress(cells, kept)]


def keyed(names: Sequence[str], values: Sequence[Any], request: Request) -> dict[str, Any]:
    """`values` in natural order, under keys that differ even where file names ignore letter case."""
    if not 0 < len(names) <= MAX_SITES:
        raise FedgenError(f"The data has {len(names):,} sites; give 1 to {MAX_SITES:,}.")
    found = {}
    taken = set()
    # Names that are fit as they stand choose first, so that none of them is changed.
    for at in sorted(range(len(names)), key=lambda at: (_safe(names[at]) != names[at], natural(names[at]))):
        key = (stem := _safe(names[at])) or "site-1"
        number = 1
        while key.lower() in taken:
            key = f"{stem[: _LONGEST_NAME - 6] or 'site'}-{(number := number + 1)}"
        if key != stem:
            request.note(f"The site {names[at]!r} is called {key} in this run.")
        taken.add(key.lower())
        found[key] = values[at]
    return {key: found[key] for key in in_order(found)}


def _safe(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name.replace("ß", "ss"))
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return re.sub(r"[^A-Za-z0-9._]+", "-", plain).strip("-._")[:_LONGEST_NAME]
