"""Whose image each is. Identifiers stay with the request that read them; an image set has numbers."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from fedgen.config.data import DataSettings
from fedgen.data.faults import Unreadable
from fedgen.data.images import ImageSet
from fedgen.data.listing import Frame, Listing, Request
from fedgen.data.names import NAMELESS, person
from fedgen.errors import FedgenError

HOW_TO_NAME_PEOPLE = "set data.group to a table's column, a folder level such as 2, or PatientID"


def refuse_people_as_classes(images: ImageSet, settings: DataSettings) -> None:
    """With the wrong folder level the two change places, and identifiers would become public class names."""
    people = 0 if images.people is None else len(set(images.people))
    if settings.folder_level and not settings.classes and 1 < people < len(images.classes):
        cause = f"data.group={settings.group} gives {len(images.classes)} classes and only {people} people"
        raise FedgenError(f"{cause}; use 1 for PERSON/CLASS/ and 2 for CLASS/PERSON/, or state data.classes.")


def missing(listing: Listing, settings: DataSettings) -> dict[int, Unreadable]:
    """The records that have no person, although the settings say where to find each one's."""
    if not listing.people or set(listing.people) == {None}:
        raise FedgenError(
            f"data.group={settings.group} finds no people in {listing.origin}; give the level of a folder "
            "(2 for CLASS/PERSON/), a table's column, an array of an .npz, or PatientID for DICOM files."
        )
    lack = settings.group if settings.by_patient_id else f"person in {settings.group or 'its path'!r}"
    problem = Unreadable(f"has no {lack}", "give it one")
    return {at: problem for at, identifier in enumerate(listing.people) if identifier is None}


def numbered(
    listings: Sequence[Listing], kept: NDArray[np.bool_], patients: Sequence[str], request: Request
) -> NDArray[np.int64] | None:
    """The `people` of the `kept` records, or None if each stands alone and has no identifier.

    A record belongs to the person that its own identifier names, and otherwise to its file, so that no record
    changes another's person. `patients` has the PatientID that decoding found in each.
    """
    settings = request.settings
    if settings.has_no_people or not request.finds_people:
        return None
    records = ((one, at) for one in listings for at in range(len(one.images)))
    files: dict[object, int] = {}
    numbers = []
    for (listing, at), patient in compress(zip(records, patients, strict=True), kept):
        listed = listing.people[at] if listing.people else None
        identifier = listed or (patient if settings.finds_people else "")
        if identifier.startswith(NAMELESS):
            numbers.append(files.setdefault((listing.namespace, identifier), -1 - len(files)))
        elif identifier and (name := person(identifier)):
            new = len(request.identifiers), identifier
            number, _ = request.identifiers.setdefault((listing.namespace, name), new)
            numbers.append(number)
        else:
            stored = listing.images[at] if isinstance(listing.images, Sequence) else None
            file = stored.content if isinstance(stored, Frame) else len(numbers)
            numbers.append(files.setdefault(file, -1 - len(files)))
    return None if len(files) == len(numbers) else np.array(numbers, np.int64)
