"""A deployed site's images. They are read without the job's classes, so that no list can make that fail."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from fedgen.config.data import DataSettings
from fedgen.data.classes import Labels, from_names, match
from fedgen.data.images import ImageSet
from fedgen.data.listing import Form, Listing, Request, Split
from fedgen.data.names import identity, tidy
from fedgen.data.readers.layout import Folders, as_stated, folders_of, split_named
from fedgen.data.readers.tables.cells import SUFFIXES
from fedgen.data.sources import opened_request
from fedgen.data.splits import Sources, read_split, screen, single
from fedgen.formatting import counted, listing
from fedgen.progress import Progress

FEWEST_IMAGES = 16
_BLANK_LEVELS = 16  # 12-bit values that are read as 16-bit ones span no more


def read_site_images(
    settings: DataSettings, progress: Progress, data: object = None
) -> tuple[ImageSet, str | None]:
    """The training images that have one of the job's classes, and why the source is too weak, if it is.

    `data` replaces the settings' source.
    """
    with _opened(settings, progress, data) as (given, request):
        images = _read(given.required("train"), "train", settings, request)
    for one in given.listings("test", "val") if settings.folder_level == 1 else ():
        text = f"{counted(len(one.images), 'image')} such as {one.name(0)}, whose folder is named as a split"
        request.note(f"Warning: leaving out {text}; rename it if it is a person's.")
    return images, _weakness(settings.source, request.contrasts)


def read_site_test_images(settings: DataSettings, progress: Progress, data: object = None) -> ImageSet | None:
    """Likewise its test split, or else its validation split."""
    with _opened(settings, progress, data) as (given, request):
        listings = given.listings("test", "val")
        return _read(listings, "test", settings, request) if listings else None


@contextmanager
def _opened(settings: DataSettings, progress: Progress, data: object) -> Iterator[tuple[Sources, Request]]:
    unaimed = settings.model_copy(update={"classes": None})
    with opened_request(unaimed, progress, for_training=True, at_site=True) as request:
        yield single(settings.source if data is None else data, request), request


def _read(listings: list[Listing], split: Split, settings: DataSettings, request: Request) -> ImageSet:
    if not (settings.classes and settings.size and settings.channels):
        raise ValueError("a job states its classes, size and channels")
    own = listings[0].labels or from_names([], settings.source)
    labels = screen(listings, split, own.classes, request)
    whole = read_split(listings, split, labels, Form(settings.size, settings.channels), request)
    labels = _listed(whole, replace(own, indices=whole.labels), settings.classes, request)
    if (outside := np.flatnonzero(labels < 0)).size:
        example = f", such as {whole.files[outside[0]]}," if whole.files else ""
        cause = f"their labels are not among the job's classes ({listing(settings.classes)})"
        request.note(
            f"Warning: {len(outside):,} of the {len(whole):,} images{example} are left out, as {cause}."
        )
    return replace(whole, labels=labels, classes=settings.classes).subset(np.flatnonzero(labels >= 0))


def _listed(whole: ImageSet, own: Labels, classes: tuple[str, ...], request: Request) -> NDArray[np.int64]:
    """Each image's position in `classes`, or -1. It depends on that image's label and path alone."""
    settings, known = request.settings, set(map(identity, classes))

    @cache
    def position(name: str) -> int:
        return int(match(from_names([as_stated(name, known)], ""), classes, None)[0])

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


def _weakness(source: str, contrasts: list[int]) -> str | None:
    """By fixed thresholds on the whole source at its own size, so that nothing in a kit can aim the check."""
    if (count := len(contrasts)) < FEWEST_IMAGES:
        return f"{source} has only {counted(count, 'training image')}, and their release would be all noise"
    if (blank := sum(contrast <= _BLANK_LEVELS for contrast in contrasts)) > count / 2:
        remedy = "check data.range, data.window and data.background with `fedgen data`"
        return f"{blank:,} of the {count:,} images in {source} come out nearly blank; {remedy}"
    return None
