"""Class folders, on disk or in a zip."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fedgen.data.classes import from_names
from fedgen.data.faults import brief, counted
from fedgen.data.images import Skipped
from fedgen.data.layout import Layout, Place, find_layout, folders_of
from fedgen.data.listing import SPLITS, Listing, Request, Singles, Source, Split
from fedgen.data.names import identity, in_order
from fedgen.data.tables import SUFFIXES
from fedgen.data.tree import File
from fedgen.errors import FedgenError
from fedgen.progress import Notice


@dataclass(frozen=True)
class Contents:
    """What a folder or zip holds. `others` names the files that are not images."""

    path: Path
    images: list[File]
    others: list[str]
    layout: Layout

    def place(self, image: File) -> Place:
        return self.layout.places[folders_of(image.name)]

    def has_classes_among(self, classes: Sequence[str] | None) -> bool:
        return self.layout.labels() <= set(map(identity, classes or ()))

    def tables(self) -> list[str]:
        """A `.txt` file is more often a README, so it is a table only when it is given as the source."""
        suffixes = set(SUFFIXES) - {".txt"}
        return [name for name in self.others if PurePosixPath(name).suffix.lower() in suffixes]


def sort_out(path: Path, files: Sequence[File], classes: Sequence[str] | None) -> Contents:
    images, others = [], []
    for file in files:
        if file.is_image():
            images.append(file)
        else:
            others.append(file.name)
    return Contents(path, images, others, find_layout({folders_of(file.name) for file in images}, classes))


def list_files(files: Sequence[File], labels: Sequence[str] | None, origin: str) -> Listing:
    named = None if labels is None else from_names(labels, origin)
    return Listing(origin, Singles(len(files), lambda: files), named, [file.name for file in files])


def read_contents(contents: Contents, request: Request) -> Source:
    path, layout = contents.path, contents.layout
    if not contents.images:
        found = f", only {brief(contents.others)}" if contents.others else ""
        raise FedgenError(
            f"{path} holds no images{found}; give class folders of images, or a label table, zip or .npz "
            "file itself."
        )
    if contents.others:
        ignored = counted(len(contents.others), "file")
        request.progress(Notice(f"Ignoring {ignored} in {path} besides images: {brief(contents.others)}."))
    if not request.need_labels:
        return Source({"train": list_files(contents.images, None, str(path))})
    if not layout.labels():
        raise FedgenError(
            f"The images in {path} are not in class folders; put each class in a folder of its own, "
            "or give a table of files and labels."
        )
    if layout.wrapper and not layout.has_splits and not request.settings.classes:
        request.progress(Notice(f"The classes of {path} are the folders in {'/'.join(layout.wrapper)!r}."))
    if not contents.has_classes_among(request.settings.classes) and (shared := layout.shared_subfolders()):
        request.progress(
            Notice(
                f"Warning: the folders {brief(in_order(layout.labels()))} in {path} are taken as classes, "
                f"but each holds the same subfolders ({brief(shared)}); if those are the classes, "
                "give each site's folder in data.sites."
            )
        )
    return _labelled(contents, request)


def _labelled(contents: Contents, request: Request) -> Source:
    files: dict[Split, list[File]] = {split: [] for split in SPLITS}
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
    splits = {split: list_files(files[split], labels[split], origin) for split in SPLITS if files[split]}
    return Source(splits, tuple(skipped))
