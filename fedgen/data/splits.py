"""The sources of one run side by side, and their splits as image sets."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from fedgen.config.data import DataSettings
from fedgen.data import people, readers, sites
from fedgen.data.classes import match
from fedgen.data.faults import Unreadable
from fedgen.data.images import ImageSet
from fedgen.data.listing import Form, Listing, Request, Source, Split
from fedgen.data.pixels.convert import convert
from fedgen.errors import FedgenError

_IN_WORDS = {"train": "training ", "val": "validation ", "test": "test ", None: ""}
_NO_LABEL = Unreadable("has no label or several", "give it one class")


@dataclass(frozen=True)
class Sources:
    """One source, or one for each of `site_names`. `public` is true if all are named data sets."""

    origin: str
    sources: Sequence[Source]
    public: bool
    site_names: Sequence[str] = ()

    def listings(self, *splits: Split) -> list[Listing]:
        """Those of the first of the `splits` that exists."""
        return next(filter(None, ([one[key] for one in self.sources if key in one] for key in splits)), [])

    def required(self, *splits: Split) -> list[Listing]:
        if not (listings := self.listings(*splits)):
            what = "training images" if splits == ("train",) else "images"
            raise FedgenError(f"There are no {what} in {self.origin}; give a source that has some.")
        return listings


def single(given: object, request: Request, role: str = "the data given") -> Sources:
    origin = os.fspath(given) if isinstance(given, str | os.PathLike) else role
    return Sources(origin, [readers.list_source(given, request, role)], readers.is_named(given))


def gather(data: object, request: Request) -> Sources:
    """List `data`, or else what the settings name: one source, or one for each site."""
    settings = request.settings
    sources = []
    if isinstance(data, Mapping) and not readers.memory.is_one_source(data):
        given = sites.keyed([str(name) for name in data], list(data.values()), request)
    elif data is not None or not settings.sites:
        return single(settings.source if data is None else data, request)
    elif settings.source != DataSettings().source:
        raise FedgenError("Both data.source and data.sites are set; keep one.")
    else:
        given = sites.keyed(sites.names_of_paths(settings.sites), settings.sites, request)
    if settings.has_sites:
        raise FedgenError("The data is given site by site, and a column or pattern names sites; keep one.")
    for name, own in given.items():
        source = readers.list_source(own, part := replace(request, skipped=[]), f"the data of site {name}")
        if "train" not in source:
            raise FedgenError(f"The site {name} has no training images; give it some or leave it out.")
        for key, one in source.items():
            source[key] = replace(
                one,
                prefix=f"{name}/{one.prefix}",
                sites=[name] * len(one.images),
                namespace=name if len(given) > 1 else one.namespace,
            )
        sources.append(source)
        request.skipped.extend(replace(one, file=f"{name}/{one.file}") for one in part.skipped)
    return Sources("the sites", sources, all(map(readers.is_named, given.values())), list(given))


def screen(
    listings: Sequence[Listing], split: Split, classes: tuple[str, ...], request: Request
) -> NDArray[np.int64]:
    """Each record's class, or -1 to leave it out. Quick, so that it comes before any pixel is read."""
    found = []
    for one in listings:
        kind = _IN_WORDS[split] if request.for_training or split != "train" else ""
        found.append(labels := match(one.labels, classes, f"The {kind}data in {one.origin}"))
        faults = dict.fromkeys(np.flatnonzero(labels < 0).tolist(), _NO_LABEL)
        faults |= people.missing(one, request.settings) if split == "train" and request.need_people else {}
        for at, problem in faults.items():
            request.reject(one.name(at), one.describe(at), problem)
            labels[at] = -1
    return np.concatenate(found)


def read_split(
    listings: Sequence[Listing], split: Split | None, labels: NDArray[np.int64], form: Form, request: Request
) -> ImageSet:
    """The records whose `labels` are not -1, as yet without classes. Unreadable ones get that label."""
    what = f"{_IN_WORDS[split]}images"
    images, patients = convert(listings, labels, form, request, what)
    kept = labels >= 0
    if not kept.any():
        first = f"{request.skipped[-len(labels)].file} {request.skipped[-len(labels)].cause}"
        remedy = "replace them, or drop data.unreadable=skip to see the remedy"
        raise FedgenError(f"None of the {what} in {listings[0].origin} can be read ({first}); {remedy}.")
    names = (one.name(at) for one in listings for at in range(len(one.images)))
    files = tuple(compress(names, kept)) if not split or any(one.files for one in listings) else None
    owners = people.numbered(listings, kept, patients, request)
    marks = tuple(hashlib.sha256(image.data).digest() for image in images) if request.need_labels else ()
    return ImageSet(images, labels[kept], (), files, owners, marks=marks)
