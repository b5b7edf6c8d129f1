"""A deployed site's images. They are read without the job's classes, so that no list can make that fail."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from fedgen.config.data import DataSettings
from fedgen.config.migrations import former_people
from fedgen.data import copies, overlap
from fedgen.data.classes import Labels, from_names, match
from fedgen.data.images import ImageSet
from fedgen.data.listing import Form, Listing, Request, Split
from fedgen.data.names import identity, person, tidy
from fedgen.data.readers.layout import Folders, as_stated, folders_of, split_named
from fedgen.data.readers.tables.cells import SUFFIXES
from fedgen.data.renaming import new_name
from fedgen.data.sources import opened_request
from fedgen.data.splits import Sources, read_split, screen, single
from fedgen.errors import FedgenError
from fedgen.federation.stops import Findings
from fedgen.formatting import counted, listing
from fedgen.progress import Progress

FEWEST_UNITS = 16
_BLANK_LEVELS = 16  # 12-bit values that are read as 16-bit ones span no more


@dataclass(frozen=True)
class SiteImages:
    """`images` have one of the job's classes and no copies. Those `as_read` still have their copies."""

    images: ImageSet
    as_read: ImageSet
    findings: Findings
    former_people: NDArray[np.int64] | None


def read_site_images(settings: DataSettings, progress: Progress) -> SiteImages:
    with _opened(settings, progress, None) as (given, request):
        return _training(given, settings, request)


def read_site_splits(
    settings: DataSettings, progress: Progress, data: object
) -> tuple[ImageSet, ImageSet | None]:
    """The training images, and the unseen ones of `data.test` or of a test or validation split.

    `data` replaces the settings' source.
    """
    with _opened(settings, progress, data) as (given, request):
        found = _training(given, settings, request)
        if found.findings.misfit:
            raise FedgenError(f"{found.findings.misfit}.")
        train = found.images
        listings = given.listings("test", "val")
        if settings.test:
            settings = settings.model_copy(update={"source": settings.test})
            listings = single(settings.source, request).required("test", "val", "train")
        if not listings:
            return train, None
        test = _read(listings, "test", settings, request).images
    return train, test.where(overlap.unseen(train, test, settings, progress)) or None


def read_site_test(settings: DataSettings, progress: Progress) -> ImageSet:
    """The test and validation splits, for a mechanism to read, without the people of the training split.

    A record's place in it depends on no other unit's records, so a copy under another name stays in.
    """
    with _opened(settings, progress, None) as (given, request):
        if not (listings := given.listings("test") + given.listings("val")):
            raise FedgenError(f"{settings.source} has no test split; put images that you kept back into one.")
        test = _read(listings, "test", settings, request).images
        if not given.listings("train"):
            return test
        train = _read(given.required("train"), "train", settings, request).images
    return test.where(overlap.unseen(train, test, settings.model_copy(update={"copies": "keep"}), progress))


@contextmanager
def _opened(settings: DataSettings, progress: Progress, data: object) -> Iterator[tuple[Sources, Request]]:
    unaimed = settings.model_copy(update={"classes": None})
    with opened_request(unaimed, progress, for_training=True, at_site=True) as request:
        yield single(settings.source if data is None else data, request), request


def _training(given: Sources, settings: DataSettings, request: Request) -> SiteImages:
    found = _read(given.required("train"), "train", settings, request)
    for one in given.listings("test", "val") if settings.folder_level == 1 else ():
        text = f"{counted(len(one.images), 'image')} such as {one.name(0)}, whose folder is named as a split"
        request.note(f"Warning: leaving out {text}; rename it if it is a person's.")
    return found


def _read(listings: list[Listing], split: Split, settings: DataSettings, request: Request) -> SiteImages:
    if not (settings.classes and settings.size and settings.channels):
        raise ValueError("a job states its classes, size and channels")
    own = listings[0].labels or from_names([], settings.source)
    labels = screen(listings, split, own.classes, request)
    whole = read_split(listings, split, labels, Form(settings.size, settings.channels), request)
    whole = replace(whole, classes=own.classes)
    marks = copies.originals(listings, labels >= 0, whole, request)
    positions = _listed(whole, replace(own, indices=whole.labels), settings.classes, request)
    fits = positions >= 0
    if not fits.all():
        example = f", such as {whole.files[fits.argmin()]}," if whole.files else ""
        cause = f"their labels are not among the job's classes ({listing(settings.classes)})"
        share = f"{np.count_nonzero(~fits):,} of the {len(whole):,} images"
        request.note(f"Warning: {share}{example} are left out, as {cause}; data.rename can give them one.")
    as_read = replace(whole, labels=positions, classes=settings.classes).where(fits)
    is_copy = copies.copies_among(as_read, [marks[at] for at in np.flatnonzero(fits)], request)

    is_distinct = ~copies.repeated(marks, whole.people)
    units = (np.arange(len(whole)) if whole.people is None else whole.people)[is_distinct]
    former = _former_people(whole, settings)
    findings = Findings(
        whole.named_unit,
        _weakness(whole, units, settings, request.contrasts),
        _misfit(whole, units, fits[is_distinct], settings.classes),
    )
    return SiteImages(as_read.where(~is_copy), as_read, findings, None if former is None else former[fits])


def _listed(whole: ImageSet, own: Labels, classes: tuple[str, ...], request: Request) -> NDArray[np.int64]:
    """Each image's position in `classes`, or -1. It depends on that image's label and path alone."""
    settings = request.settings
    known = set(map(identity, classes))

    @cache
    def position(folder: str) -> int:
        name = new_name(folder, settings)
        return int(match(from_names([as_stated(name, known)], ""), classes, None)[0]) if name else -1

    labels = match(replace(own, classes=tuple(as_stated(one, known) for one in own.classes)), classes, None)
    is_stated = settings.has_field("class") or settings.label_column or settings.folder_level
    if is_stated or not whole.files or settings.source.lower().endswith(SUFFIXES):
        return labels
    for at in (unlisted := np.flatnonzero(labels < 0)):
        others = _other_folders(folders_of(whole.files[at]), own.classes[own.indices[at]])
        labels[at] = next((position(name) for name in others if position(name) >= 0), -1)
    if (moved := unlisted[labels[unlisted] >= 0]).size:
        text = f"{counted(len(moved), 'image')} took the class from the folder that the job lists"
        example = f"{whole.files[moved[0]]} is {classes[labels[moved[0]]]!r}"
        request.note(f"Warning: {text} ({example}); set data.pattern or data.label_column if that is wrong.")
    return labels


def _other_folders(folders: Folders, label: str) -> Folders:
    """Where else the class may be: above, in `CLASS/SCAN/` with one class, or below, in `SITE/CLASS/`."""
    at = next((at for at, name in enumerate(folders) if tidy(name) == label), len(folders))
    below = (name for name in folders[at + 1 : at + 2] if not (name.isdecimal() or split_named(label)))
    return (*reversed(folders[:at]), *below)


def _weakness(
    whole: ImageSet, units: NDArray[np.int64], settings: DataSettings, contrasts: list[int]
) -> str | None:
    """By fixed thresholds, on the images at their own size. `units` has each distinct image's person."""
    source = settings.source
    if (blank := sum(contrast <= _BLANK_LEVELS for contrast in contrasts)) > len(contrasts) / 2:
        remedy = "give 12-bit values data.range=0,4095, or check data.window and data.background"
        return f"{blank:,} of the {len(contrasts):,} images in {source} come out nearly blank; {remedy}"
    noise = "and their release would be all noise"
    if (count := len(np.unique(units))) < FEWEST_UNITS:
        if whole.people is None:
            return f"{source} has only {counted(count, 'training image')}, {noise}"
        whose = f"{counted(len(units), 'training image')} of only {counted(count, 'person', 'people')}"
        return f"{source} has {whose}, {noise}; if the identifiers are wrong, set data.group, perhaps to none"
    return None


def _misfit(
    whole: ImageSet, units: NDArray[np.int64], fits: NDArray[np.bool_], classes: tuple[str, ...]
) -> str | None:
    """Each unit weighs 1, divided among its images, as it does in a release."""
    _, owners, sizes = np.unique(units, return_inverse=True, return_counts=True)
    left_out = (np.bincount(owners, ~fits) / sizes).mean()
    if left_out <= 0.5:
        return None
    found = [name for name, count in zip(whole.classes, whole.counts(), strict=True) if count]
    return (
        f"The job's classes ({listing(classes, 30)}) leave out {left_out:.0%} of this site's data, "
        f"whose labels are {listing(found, 30)}; match them as in "
        "'data.rename={own label: class, other label: null}', where null leaves a label out"
    )


def _former_people(whole: ImageSet, settings: DataSettings) -> NDArray[np.int64] | None:
    identifiers = former_people(
        settings.pattern or (), [file.rpartition("#")[0] or file for file in whole.files or ()]
    )
    if identifiers is None:
        return None
    numbers: dict[str | None, int] = {}
    return np.array([numbers.setdefault(person(one), len(numbers)) for one in identifiers], np.int64)
