"""Whose image each is. Identifiers live only in listings; an image set has numbers in their place."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from fedgen.config.data import DataSettings
from fedgen.data.faults import Unreadable
from fedgen.data.images import ImageSet
from fedgen.data.listing import Listing, Request, Split
from fedgen.errors import FedgenError


def refuse_people_as_classes(images: ImageSet, settings: DataSettings) -> None:
    """With the wrong folder level the two change places, and identifiers would become public class names."""
    people = 0 if images.people is None else len(set(images.people))
    if settings.folder_level and not settings.classes and 1 < people < len(images.classes):
        cause = f"data.group={settings.group} gives {len(images.classes)} classes and only {people} people"
        raise FedgenError(f"{cause}; use 1 for PERSON/CLASS/ and 2 for CLASS/PERSON/, or state data.classes.")


def missing(listing: Listing, settings: DataSettings) -> dict[int, Unreadable]:
    """The records that have no person."""
    if not listing.people or set(listing.people) == {None}:
        raise FedgenError(
            f"data.group={settings.group} finds no people in {listing.origin}; give the level of a folder "
            "(2 for CLASS/PERSON/), a table's column, an array of an .npz, or PatientID for DICOM files."
        )
    lack = settings.group if settings.by_patient_id else f"person in {settings.group or 'its path'!r}"
    problem = Unreadable(f"has no {lack}", "give it one")
    return {at: problem for at, person in enumerate(listing.people) if person is None}


def numbered(listings: Sequence[Listing], kept: NDArray[np.bool_]) -> NDArray[np.int64]:
    """A number for the person of each `kept` record. No two listings share a person."""
    people = ((source, person) for source, listing in enumerate(listings) for person in listing.people or ())
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(one, len(numbers)) for one in compress(people, kept)], np.int64)


def warn_of_overlap(listed: Mapping[Split, Sequence[Listing]], request: Request) -> None:
    """Sites may use the same identifiers for different people, so each is compared only with itself."""
    scored = [one for split in listed if split != "train" for one in listed[split]]
    for train in (sites := listed.get("train", ())):
        own = (one for one in scored if len(sites) == 1 or one.origin == train.origin)
        if both := {person for one in own for person in one.people or () if person} & set(train.people or ()):
            text = f"{train.origin} and the images for scoring share {len(both):,} of their people"
            request.note(f"Warning: {text}, so scores may be too high; keep each person in one split.")
