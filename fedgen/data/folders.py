"""Class folders, on disk or in a zip."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from fedgen.config.data import DataSettings
from fedgen.data import filetypes, groups
from fedgen.data.classes import from_names
from fedgen.data.dicom.frames import Faulty, Record, records
from fedgen.data.faults import brief
from fedgen.data.images import Skipped
from fedgen.data.layout import Layout, Place, find_layout, folders_of
from fedgen.data.listing import SPLITS, Frame, Listing, Request, Singles, Source, Split
from fedgen.data.names import identity, in_order
from fedgen.data.tables import SUFFIXES
from fedgen.data.tree import File
from fedgen.errors import FedgenError
from fedgen.formatting import counted
from fedgen.progress import Notice


@dataclass(frozen=True)
class Contents:
    """What a folder or zip holds. `others` names the files that are not images."""

    path: Path
    images: list[Record]
    others: list[str]
    layout: Layout

    def place(self, image: Record) -> Place:
        return self.layout.places[folders_of(image.name)]

    def has_classes_among(self, classes: Sequence[str] | None) -> bool:
        return self.layout.labels() <= set(map(identity, classes or ()))

    def tables(self) -> list[str]:
        """A `.txt` file is more often a README, so it is a table only when it is given as the source."""
        suffixes = set(SUFFIXES) - {".txt"}
        return [name for name in self.others if PurePosixPath(name).suffix.lower() in suffixes]


def sort_out(path: Path, files: Sequence[File], settings: DataSettings) -> Contents:
    images: list[Record] = []
    others = []
    for file in files:
        if file.is_image() and (found := records(file)):
            images += found
        else:
            others.append(file.name)
    folders = {folders_of(image.name) for image in images}
    return Contents(
        path, images, others, find_layout(folders, settings.classes, groups.folder_level(settings.group))
    )


def list_files(
    files: Sequence[Record], labels: Sequence[str] | None, origin: str, request: Request
) -> Listing:
    named = None if labels is None else from_names(labels, origin)
    people = list(map(_patient, files)) if groups.is_patient_id(request.settings.group) else None
    names = [file.name for file in files]
    return Listing(origin, Singles(len(files), lambda: files), named, names, people=people)


def _patient(record: Record) -> str | None:
    """A faulty file is reported for its fault, not for lacking a person."""
    if isinstance(record, Frame):
        return groups.person(record.patient)
    return "" if isinstance(record, Faulty) or filetypes.needs_cutting(record.name) else None


def note_frames(files: Sequence[Record], origin: str, request: Request) -> None:
    counts = [file.count for file in files if isinstance(file, Frame) and file.index == 1]
    if counts and request.for_training:
        request.progress(
            Notice(
                f"Reading {sum(counts):,} frames from {counted(len(counts), 'multi-frame file')} in "
                f"{origin}; each frame counts as a record unless privacy.unit=group."
            )
        )


def refuse_uncut(name: str, described: str) -> None:
    if problem := filetypes.needs_cutting(name):
        raise FedgenError(f"{described} {problem.cause}; {problem.remedy}.")


def read_contents(contents: Contents, request: Request) -> Source:
    path, layout = contents.path, contents.layout
    if not contents.images:
        found = f", only {brief(contents.others)}" if contents.others else ""
        raise FedgenError(
            f"{path} holds no images{found}; give class folders of images, or a label table, zip or .npz "
            "file itself."
        )
    if all(filetypes.needs_cutting(image.name) for image in contents.images):
        refuse_uncut(contents.images[0].name, f"{contents.images[0].name} in {path}")
    if contents.others:
        ignored = counted(len(contents.others), "file")
        request.progress(Notice(f"Ignoring {ignored} in {path} besides images: {brief(contents.others)}."))
    if not request.need_labels:
        return Source({"train": list_files(contents.images, None, str(path), request)})
    if not layout.labels():
        raise FedgenError(
            f"The images in {path} are not in class folders; put each class in a folder of its own, "
            "or give a table of files and labels."
        )
    if layout.wrapper and not layout.has_splits and not request.settings.classes:
        request.progress(Notice(f"The classes of {path} are the folders in {'/'.join(layout.wrapper)!r}."))
    explained = groups.folder_level(request.settings.group) == 2 or contents.has_classes_among(
        request.settings.classes
    )
    if not explained and (shared := layout.shared_subfolders()):
        request.progress(
            Notice(
                f"Warning: the folders {brief(in_order(layout.labels()))} in {path} are taken as classes, "
                f"but each holds the same subfolders ({brief(shared)}); if those are the classes, "
                "give each site's folder in data.sites."
            )
        )
    return _labelled(contents, request)


def _labelled(contents: Contents, request: Request) -> Source:
    files: dict[Split, list[Record]] = {split: [] for split in SPLITS}
    labels: dict[Split, list[str]] = {split: [] for split in SPLITS}
    skipped = []
    # Competitions ship a test folder without labels, which is no mistake.
    with_classes = {"train"} | {place.split for place in contents.layout.places.values() if place.label}
    for image in contents.images:
        place = contents.place(image)
        if place.split and place.label:
            files[place.split].append(image)
            labels[place.split].append(place.label)
        elif place.split and place.split not in with_classes:
            skipped.append(Skipped(image.name, f"is in a {place.split} folder that has no class folders"))
        else:
            outside = "the class folders" if place.split else "the train, val and test folders"
            if request.settings.unreadable != "skip":
                raise FedgenError(
                    f"{image.name} in {contents.path} lies outside {outside}; "
                    "move it into one, or set data.unreadable=skip."
                )
            skipped.append(Skipped(image.name, f"lies outside {outside}"))
    origin = str(contents.path)
    note_frames(files["train"], origin, request)
    splits = {
        split: list_files(files[split], labels[split], origin, request) for split in SPLITS if files[split]
    }
    if groups.folder_level(request.settings.group):
        for split, listing in splits.items():
            people = [groups.person(contents.place(image).person) for image in files[split]]
            splits[split] = replace(listing, people=people)
    return Source(splits, tuple(skipped))
