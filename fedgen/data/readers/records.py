"""One record for each file or row, which is what folders and tables have in common."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from fedgen.data.classes import from_names
from fedgen.data.faults import Unreadable, brief
from fedgen.data.images import Skipped
from fedgen.data.listing import SPLITS, Frame, Listing, Request, Source, Split, Stored
from fedgen.data.names import identity, person
from fedgen.data.pixels import dicom, filetypes
from fedgen.data.readers.files import File
from fedgen.data.readers.layout import as_stated, folders_of, split_within
from fedgen.formatting import counted

_PERSONS_FOLDER = re.compile(
    r"(?i)(patient|subject|participant|person)[-_ ]?(id)?[-_ ]?[a-z]{0,3}\d+|sub-[a-z]*\d+"
)


@dataclass(slots=True)
class Record:
    """A DICOM file may have several `images`, or none. A `person` is empty where the record lacks one."""

    name: str
    images: Sequence[Stored]
    file: File | None = None
    split: Split | None = None
    label: str | None = None
    site: str | None = None
    person: str | None = field(default=None, repr=False)


def images_in(file: File) -> Sequence[Stored]:
    try:
        if not (filetypes.may_be_dicom(file.name) and filetypes.is_dicom(file.fetch(filetypes.HEAD_BYTES))):
            return (file,)
        return () if file.base == "dicomdir" else dicom.frames(partial(file.fetch, -1))
    except Unreadable:
        return (partial(file),)  # decoding it will say why


def apply_pattern(records: Sequence[Record], request: Request) -> None:
    """Under `data.pattern`, what a path means depends on no other path."""
    known = set(map(identity, request.settings.classes or ()))
    for one in records if request.settings.pattern else ():
        fields = (one.file and fields_of(one.file.name, request)) or {}
        one.label = as_stated(fields["class"], known) if "class" in fields else one.label
        one.split = split_within(fields["split"]) if "split" in fields else one.split
        one.site = fields.get("site", one.site)
        one.person = fields.get("group", one.person)


def fields_of(name: str, request: Request) -> dict[str, str] | None:
    """None if `data.pattern` leaves the path out. A `{split}` fits only the name of a split."""
    found = request.settings.pattern_fields(name) if request.settings.pattern else [{}]
    return next((one for one in found if "split" not in one or split_within(one["split"])), None)


def to_source(
    records: Sequence[Record], origin: str, request: Request, classes: Sequence[str] | None = None
) -> Source:
    """`classes` is the source's own list, if it declares one. Without labels, records keep their order."""
    if others := [one.name for one in records if not one.images]:
        request.note(f"Ignoring {counted(len(others), 'file')} in {origin} besides images: {brief(others)}.")
    source = Source()
    labelled = request.need_labels
    for split in SPLITS:
        own = [one for one in records if one.images and ((labelled and one.split) or "train") == split]
        if labelled and not any(one.label for one in own):  # competitions withhold the test labels
            request.skipped.extend(Skipped(one.name, f"is in a {split} split without labels") for one in own)
            continue
        each = [(one, at) for one in own for at in range(len(one.images))]
        names = [f"{one.name}#{at + 1}" if len(one.images) > 1 else one.name for one, at in each]
        labels = from_names([str(one.label) for one, _ in each], origin, classes) if labelled else None
        people = [_person(one, one.images[at], request) for one, at in each] if request.finds_people else None
        images = [one.images[at] for one, at in each]
        sites = [one.site for one, _ in each]
        source[split] = Listing(origin, images, labels, names, "", sites, people)
    return source


def _person(record: Record, image: Stored, request: Request) -> str | None:
    """As it is spelt. A faulty file has an empty one, so that it is reported for its fault."""
    settings = request.settings
    patient = image.patient if isinstance(image, Frame) else None
    if settings.finds_people:
        return _first_name(record.person, patient) or _by_folder(record, request)
    if record.person is not None or not settings.by_patient_id:
        return _first_name(record.person)
    if patient is not None:
        return _first_name(patient)
    return "" if record.file and (image is not record.file or filetypes.unsupported(record.name)) else None


def _first_name(*identifiers: str | None) -> str | None:
    return next((one for one in identifiers if one and person(one)), None)


def _by_folder(record: Record, request: Request) -> str | None:
    """A folder such as `patient007`, unless that is the class. A site does not know its classes yet."""
    for name in folders_of(record.file.name) if record.file else ():
        if _PERSONS_FOLDER.fullmatch(name) and (request.at_site or name != record.label):
            return name
    return None
