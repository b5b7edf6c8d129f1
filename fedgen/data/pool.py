"""The sources of one run side by side, and their splits as image sets."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from fedgen.config.data import DataSettings
from fedgen.data import people, sites
from fedgen.data.classes import match
from fedgen.data.convert import Converted, convert
from fedgen.data.formats import is_named, list_source
from fedgen.data.images import ImageSet, Skipped
from fedgen.data.listing import Form, Listing, Request, Source, Split
from fedgen.errors import FedgenError

_IN_WORDS: dict[Split, str] = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class Pool:
    """One source, or one for each of `site_names`. `public` is true if all are named data sets."""

    origin: str
    sources: Sequence[Source]
    site_names: Sequence[str] | None
    public: bool

    def listings(self, split: Split) -> list[Listing]:
        return [source.splits[split] for source in self.sources if split in source.splits]

    def training(self) -> list[Listing]:
        if not (listings := self.listings("train")):
            raise FedgenError(f"There are no training images in {self.origin}; give a source that has some.")
        return listings

    def first(self, *splits: Split) -> Split:
        for split in splits:
            if self.listings(split):
                return split
        raise FedgenError(f"There are no images in {self.origin}; give a source that holds some.")

    def skipped(self) -> tuple[Skipped, ...]:
        return tuple(skipped for source in self.sources for skipped in source.skipped)


@dataclass(frozen=True)
class Part:
    """One split. `kept` tells, for each listed record, whether it is among `images`."""

    images: ImageSet
    kept: NDArray[np.bool_]
    skipped: tuple[Skipped, ...]


def single(given: object, request: Request, role: str = "the data given") -> Pool:
    origin = os.fspath(given) if isinstance(given, str | os.PathLike) else role
    return Pool(origin, [list_source(given, request, role)], None, is_named(given))


def gather(data: object, request: Request) -> Pool:
    """List `data`, or else what the settings name: one source, or one for each site."""
    settings = request.settings
    if isinstance(data, Mapping):
        return _of_sites(sites.by_name(data, request.progress), request)
    if data is not None or not settings.sites:
        return single(settings.source if data is None else data, request)
    if settings.source != DataSettings().source:
        raise FedgenError("Both data.source and data.sites are set; keep one.")
    return _of_sites(sites.by_source(settings.sites, request.progress), request)


def _of_sites(given: Mapping[str, object], request: Request) -> Pool:
    if request.settings.site_column:
        raise FedgenError("The data is given site by site and data.site_column is set too; keep one.")
    sources = []
    for name, data in given.items():
        source = list_source(data, request, f"the data of site {name}")
        if "train" not in source.splits:
            raise FedgenError(f"The site {name} has no training images; give it some or leave it out.")
        splits = {key: replace(part, prefix=f"{name}/{part.prefix}") for key, part in source.splits.items()}
        skipped = tuple(replace(entry, file=f"{name}/{entry.file}") for entry in source.skipped)
        sources.append(Source(splits, skipped))
    return Pool("the sites", sources, list(given), all(map(is_named, given.values())))


def owners(pool: Pool, request: Request) -> tuple[Sequence[str], NDArray[np.int64]] | None:
    """The sites of a natural split, and each listed training record's position among them."""
    listings = pool.listings("train")
    if pool.site_names:
        return pool.site_names, np.repeat(np.arange(len(listings)), [len(part) for part in listings])
    if listings and request.settings.site_column:
        return sites.by_column(listings[0], request.settings.site_column, request.progress)
    return None


def match_labels(listings: Sequence[Listing], split: Split, classes: tuple[str, ...]) -> NDArray[np.int64]:
    """Quick, so that a wrong label is refused before any pixel is read."""
    where = f"The {_IN_WORDS[split]} data in"
    return np.concatenate(
        [match(one.required_labels(), classes, f"{where} {one.origin}") for one in listings]
    )


def read_part(
    listings: Sequence[Listing], split: Split, classes: tuple[str, ...], form: Form, request: Request
) -> Part:
    labels = match_labels(listings, split, classes)
    read, numbers = read_pixels(listings, form, request, f"{_IN_WORDS[split]} images"), None
    if split == "train" and request.need_people:
        read, numbers = people.with_people(listings, read, request.settings)
    files = kept_names(listings, read) if any(one.files is not None for one in listings) else None
    return Part(ImageSet(read.images, labels[read.kept], classes, files, numbers), read.kept, read.skipped)


def read_pixels(listings: Sequence[Listing], form: Form, request: Request, what: str) -> Converted:
    read = convert(listings, form, request.settings, request.progress, what)
    if not len(read.images):
        first = read.skipped[0]
        raise FedgenError(
            f"None of the {what} in {listings[0].origin} can be read ({first.file} {first.cause}); "
            "replace them, or drop data.unreadable=skip to see the remedy."
        )
    return read


def kept_names(listings: Sequence[Listing], read: Converted) -> tuple[str, ...]:
    return tuple(compress((one.name(index) for one in listings for index in range(len(one))), read.kept))
