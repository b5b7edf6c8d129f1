"""Folders that may not be the classes. Each doubt names the `data.pattern` that settles it."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from fedgen.data.faults import brief, option
from fedgen.data.listing import Request
from fedgen.data.names import identity, in_order
from fedgen.data.pixels.filetypes import stem
from fedgen.data.readers.layout import Layout, folders_of, literal, split_within
from fedgen.data.readers.records import Record
from fedgen.errors import FedgenError

_IMAGES = "images?|imgs?|pictures|photos|scans|frames|data|files|jpe?g|png|dicom|dcm"
_PART = f"({_IMAGES}|train|test|unknown|unlabell?ed|part|batch|chunk|fold(er)?|patient|subject|case)[-_ ]?"
_MASKS = "masks?|segs?|segmentations?|gt|ground[-_ ]?truth|labels?|annotations?|superpixels"
_PROJECT = re.compile("docs?|fig(ure)?s|assets|notebooks|reports|plots|results|outputs|screenshots|img")
_MASK_FILE = re.compile(rf"(?<![^/])({_MASKS})[-_]|[-_ .]({_MASKS})(?=[-_]?\d*$)", re.IGNORECASE)


def are_parts(names: Collection[str]) -> bool:
    """Whether folders are named for holding files, as `images` and `scans_part_2` are."""
    stems = {re.sub(r"\d+$", "", name) for name in names}
    numbered = len(names) > len(stems) == 1 and re.search(rf"(?<![a-z]){_PART}$", min(stems))
    return bool(numbered) or all(re.fullmatch(_PART, name) for name in stems)


def check_class_folders(path: Path, records: Sequence[Record], layout: Layout, request: Request) -> None:
    """Refuse what cannot be meant as classes, and warn of what need not be."""
    settings = request.settings
    classes = layout.classes
    stated = not classes.isdisjoint(map(identity, settings.classes or ()))
    by_name = len(classes) < 2 and are_parts(classes) and not stated and _file_name_pattern(records, layout)
    if by_name or not classes:
        remedy = f"set {by_name} if their names start with the class" if by_name else "set data.pattern"
        raise FedgenError(f"The images in {path} are not in class folders; {remedy}, or give a label table.")
    if masks := _masks(records, layout):
        remedy = f"set {option('pattern', masks[1])} to leave them out, or {layout.setting()} to keep them"
        raise FedgenError(f"There seem to be masks among the images in {path} ({masks[0]}); {remedy}.")
    if layout.wrapper and not layout.has_splits and not settings.classes:
        request.note(f"The classes of {path} are the folders in {'/'.join(layout.wrapper)!r}.")
    if not stated:
        folders = f"the folders {brief(in_order(classes))} in {path}"
        if not request.at_site:  # where the job's list finds the classes
            _check_project(folders, layout)
        _check_subfolders(folders, layout, request)


def _check_subfolders(folders: str, layout: Layout, request: Request) -> None:
    places = [place for place in layout.places.values() if place.label and place.split]
    inner = {(place.label, at, identity(name)) for place in places for at, name in enumerate(place.below)}
    for name in sorted({label for label, *_ in inner if label and len(layout.classes) > 2}):
        if all((name, 0, one) in inner for one in layout.classes - {identity(name)}):
            choice = f"set {layout.setting('{class}/*')} to leave it out, or {layout.setting()} to keep it"
            raise FedgenError(f"Among {folders}, {name!r} holds the others again, like a copy; {choice}.")
    if len(masks := [one for one in layout.classes if re.search("(masks?|ground.?truth)$", one)]) == 1:
        request.note(f"Warning: {folders} are taken as classes; set data.pattern if {masks[0]!r} has masks.")
    splits = {split_within(name) for *_, name in inner} - {None}
    if {"train"} < splits and not (layout.has_splits or request.settings.folder_level):
        depth = min(at for _, at, name in inner if split_within(name))
        rests = ["{class}/" + "*/" * depth + "{split}/**"]
        if depth == 1:
            rests.insert(0, "{site}/{class}/{split}/**")
        elif depth == 0 and any(at > 0 for _, at, _ in inner):
            rests.insert(0, "{site}/{split}/{class}/**")
        raise FedgenError(f"There are splits within {folders}; set {layout.setting(*rests)} to read them.")
    depth = min((at for _, at, name in inner if not are_parts([name])), default=0)
    counts = Counter(name for _, at, name in inner if at == depth and not are_parts([name]))
    shared = in_order(name for name, count in counts.items() if count > 1)
    are_splits = not layout.has_splits and all(map(split_within, layout.classes))
    is_settled = request.settings.folder_level == 2 or (request.at_site and not are_splits)  # by the job
    if 1 < len(counts) <= 3 * len(shared) and not is_settled:
        other = layout.setting(("{split}/" if are_splits else "{site}/") + "*/" * depth + "{class}/**")
        choice = f"set {other} if the subfolders are the classes, or {layout.setting()} if they are not"
        raise FedgenError(f"The same subfolders ({brief(shared)}) are in {folders}; {choice}.")


def _check_project(folders: str, layout: Layout) -> None:
    """A project's root has its data in one folder, and other pictures in others."""
    nested = in_order({one.label for one in layout.places.values() if one.label and one.below})
    holders = [name for name in nested if re.fullmatch(rf"{_IMAGES}|\w*data_?(sets?)?", name.lower())]
    others = ",".join(f"!**/{name}/**" for name in in_order(layout.classes) if _PROJECT.fullmatch(name))
    if (holders or others) and len(layout.classes) > 1:
        choice = layout.setting(f"{literal(holders[0])}/**") if holders else option("pattern", others)
        remedy = f"set {choice} to read only the data, or {layout.setting()} if they are all classes"
        raise FedgenError(f"Some of {folders} seem to hold a project's other pictures; {remedy}.")


def _masks(records: Sequence[Record], layout: Layout) -> tuple[str, str] | None:
    """A folder of masks beside the images, or a file with an image's name and a mark; and its exclusion."""
    folders = {path[: at + 1] for path in layout.places for at in range(len(path))}
    for *above, name in sorted(one for one in folders if re.search(f"(?i)(^|[-_ ])({_MASKS})$", one[-1])):
        beside = [path[-1].lower() for path in folders if list(path[:-1]) == above]
        is_within = above and tuple(above) in layout.places and re.fullmatch(_MASKS, name.lower())
        if is_within or any(re.fullmatch(_IMAGES, one) for one in beside):
            return "/".join([*above, name]), f"!**/{name}/**"
    stems = {stem(one.name) for one in records}
    for name, mark in sorted((name, mark) for name in stems if (mark := _MASK_FILE.search(name))):
        if name[: mark.start()] in stems or name[: mark.start()] + name[mark.end() :] in stems:
            return name, f"!{mark[0]}*" if mark[1] else f"!*{mark[0]}*"
    return None


def _file_name_pattern(records: Sequence[Record], layout: Layout) -> str | None:
    """For names such as `cat.12.jpg` and `dog_7.png`."""
    trained = [one.name for one in records if layout.places[folders_of(one.name)].split == "train"]
    starts = [re.match(r"(\D+?)([-_. ])\(?\d", name.rpartition("/")[2]) for name in trained]
    words, marks = ({start[group] for start in starts if start} for group in (1, 2))
    fits = all(starts) and len(marks) == 1 and 1 < len(words) < len(starts)
    folder = "*/" if layout.classes else ""
    return layout.setting(f"{folder}{{class}}{min(marks)}*") if fits else None
