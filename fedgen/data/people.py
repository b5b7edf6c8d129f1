"""Whose image each is. Identifiers live only in listings; an image set has numbers in their place."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from fedgen.config.data import DataSettings
from fedgen.data.convert import Converted
from fedgen.data.groups import folder_level, is_patient_id
from fedgen.data.images import ImageSet, Skipped
from fedgen.data.listing import Listing
from fedgen.errors import FedgenError
from fedgen.progress import Notice, Progress


def refuse_people_as_classes(images: ImageSet, settings: DataSettings) -> None:
    """With the wrong folder level the two change places, and identifiers would become public class names."""
    by_level = (settings.group or "").isdecimal() and not settings.classes
    if (
        by_level
        and images.people is not None
        and 1 < (people := len(set(images.people))) < len(images.classes)
    ):
        raise FedgenError(
            f"data.group={settings.group} gives {len(images.classes):,} classes and only {people:,} people; "
            "use 1 for PERSON/CLASS/ and 2 for CLASS/PERSON/, or state data.classes."
        )


def require_people(listings: Sequence[Listing], settings: DataSettings) -> None:
    """Quick, so that a missing person is refused before any pixel is read."""
    for listing in listings:
        if listing.people is None or all(person is None for person in listing.people):
            raise FedgenError(
                f"data.group={settings.group} finds no people in {listing.origin}; give the level of a "
                "folder (2 for CLASS/PERSON/), a column of a table that is itself the source, an array of "
                "an .npz, or PatientID for DICOM files."
            )
        if None in listing.people and settings.unreadable != "skip":
            cause, remedy = _lack(settings)
            raise FedgenError(
                f"{listing.describe(listing.people.index(None))} {cause}; {remedy}, "
                "or set data.unreadable=skip."
            )


def with_people(
    listings: Sequence[Listing], read: Converted, settings: DataSettings
) -> tuple[Converted, NDArray[np.int64]]:
    """The images that have a person, and a number for each. No two listings share a person."""
    numbers: dict[tuple[int, str], int] = {}
    listed = [
        (source, index, person)
        for source, listing in enumerate(listings)
        for index, person in enumerate(listing.people or ())
    ]
    people, skipped = [], []
    for source, index, person in compress(listed, read.kept):
        if person is None:
            skipped.append(Skipped(listings[source].name(index), _lack(settings)[0]))
        else:
            people.append(numbers.setdefault((source, person), len(numbers)))
    if not people:
        raise FedgenError(
            f"No image that can be read in {listings[0].origin} has a person; check data.group."
        )
    if skipped:
        known = np.array([person is not None for *_, person in listed])
        images = read.images[known[read.kept]]
        read = replace(read, images=images, kept=read.kept & known, skipped=(*read.skipped, *skipped))
    return read, np.array(people, np.int64)


def warn_of_overlap(train: Listing, scored: Sequence[Listing], progress: Progress) -> None:
    others = {person for listing in scored for person in listing.people or () if person}
    if both := others.intersection(train.people or ()):
        progress(
            Notice(
                f"Warning: the training images of {train.origin} share {len(both):,} of their people with "
                "the images for scoring, so scores may be too high; keep each person in one split."
            )
        )


def _lack(settings: DataSettings) -> tuple[str, str]:
    """The cause and the remedy for an image without a person."""
    if is_patient_id(settings.group):
        return f"has no {settings.group}", "give it one"
    if folder_level(settings.group):
        return f"has no person at data.group={settings.group}", "put it in a person's folder or fill its cell"
    return f"has no person in {settings.group!r}", "fill that in"
