"""A folder or an archive of images: labelled by `data.pattern`, by tables, or by class folders."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedgen.data.faults import AS_ARRAYS, Unreadable, brief
from fedgen.data.listing import Request, Source, Split
from fedgen.data.names import identity
from fedgen.data.pixels.filetypes import unsupported
from fedgen.data.readers import ambiguity
from fedgen.data.readers.class_names import name_numbers
from fedgen.data.readers.files import File
from fedgen.data.readers.label_source import LabelSource
from fedgen.data.readers.layout import Layout, find_layout, folders_of, split_named
from fedgen.data.readers.people_tables import add_people
from fedgen.data.readers.records import Record, apply_pattern, fields_of, images_in, to_source
from fedgen.errors import FedgenError
from fedgen.formatting import counted


def read_images(path: Path, files: Sequence[File], request: Request) -> Source:
    settings = request.settings
    records = [Record(one.name, images_in(one) if one.is_image() else (), one) for one in files]
    others = [one for one in records if not one.images]
    found = [one for one in records if one.images]
    if all(unsupported(one.name) for one in found):
        for name, problem in ((one.name, unsupported(one.name)) for one in files):
            if problem:
                raise problem.of(f"{name} in {path}")
        # A table without images may say what is wrong, as one of pixels does.
        LabelSource(path, files, find_layout([], None, None), request).from_tables(others)
        only = f", only {brief([one.name for one in others])}" if others else ""
        raise FedgenError(f"{path} holds no images{only}; give images in folders, or {AS_ARRAYS}.")
    if not (records := [one for one in found if fields_of(one.name, request) is not None]):
        if request.for_training:
            raise FedgenError(f"data.pattern fits no image in {path}; write it for {found[-1].name!r}.")
        conventions = settings.model_copy(update={"pattern": None})  # data.test may be laid out otherwise
        return read_images(path, files, replace(request, settings=conventions))
    if unfit := len(found) - len(records):
        request.note(f"Leaving out {counted(unfit, 'image')} in {path} that data.pattern does not fit.")
    if request.need_labels and not settings.has_field("class"):
        folders = {folders_of(one.name) for one in records}
        layout = find_layout(folders, settings.classes, settings.folder_level, request.at_site)
        rows, tables = LabelSource(path, files, layout, request).from_tables(others)
        others = [one for one in others if one.name not in tables]
        tabled = {one.split or "train" for one in rows}
        if "train" in tabled and (omitted := len(records) - len(rows) - len(request.skipped)) > 0:
            request.note(f"The table labels {path}, leaving out {counted(omitted, 'image')} that it omits.")
        records = rows if "train" in tabled else rows + _by_folders(path, records, layout, tabled, request)
    elif request.finds_people and not request.need_labels and (level := settings.folder_level):
        _people_by_level(records, level)
    apply_pattern(records, request)
    naming = add_people(records, others, path, files, request)
    naming += name_numbers(records, [one.file for one in others if one.file], path, request)
    others = [one for one in others if one.name not in naming]
    # For scoring, `test/images/` and the `7` of `test/7.png` are no classes.
    trained = {identity(one.label) for one in records if one.label and one.split in (None, "train")}
    for split in ("val", "test") if trained else ():
        labels = {identity(one.label or "") for one in records if one.split == split}
        if labels.isdisjoint(trained) and (settings.has_field("class") or ambiguity.are_parts(labels)):
            records = [replace(one, label=None) if one.split == split else one for one in records]
    return to_source(records + others, str(path), request)


def _people_by_level(records: list[Record], level: int) -> None:
    """Without classes, levels count from below any splits, and from below folders that hold everything."""
    paths = [[name for name in folders_of(one.name) if not split_named(name)] for one in records]
    while min(map(len, paths)) > level and len({path[0] for path in paths}) == 1:
        paths = [path[1:] for path in paths]
    for record, path in zip(records, paths, strict=True):
        record.person = path[level - 1] if len(path) >= level else None


def _by_folders(
    path: Path, records: list[Record], layout: Layout, tabled: set[Split], request: Request
) -> list[Record]:
    """The records of the splits that are not `tabled`."""
    ambiguity.check_class_folders(path, records, layout, request)
    kept = []
    labelled = {"train", None, *(place.split for place in layout.places.values() if place.label)}
    for one in records:
        one.split, one.label, _, one.person = layout.places[folders_of(one.name)]
        if one.split not in tabled and ((one.split and one.label) or one.split not in labelled):
            kept.append(one)
        elif one.split not in tabled:
            cause = f"lies outside the {'class' if one.split else 'train, val and test'} folders"
            remedy = f"move it into one, or set {layout.setting()} to read only those"
            request.reject(one.name, f"{one.name} in {path}", Unreadable(cause, remedy))
    return kept
