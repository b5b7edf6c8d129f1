"""Choosing between a source's folders and a table beside them, when either could give the labels."""

import os
from collections.abc import Sequence
from pathlib import Path

from fedgen.data import tables
from fedgen.data.faults import brief
from fedgen.data.folders import Contents
from fedgen.data.layout import folders_of
from fedgen.data.listing import Frame, Request
from fedgen.data.names import identity, in_order
from fedgen.errors import FedgenError
from fedgen.formatting import counted
from fedgen.progress import Notice


def table_over_folders(contents: Contents, request: Request) -> str | None:
    """The table to read in place of the folders. One that is passed over and may disagree gets a warning."""
    differing: dict[str, list[tables.Row]] = {}
    for name in _at_top(contents):
        if not tables.has_files_and_labels(contents.path / name):
            continue
        try:
            rows = tables.read_table(
                contents.path / name,
                file_column=request.settings.file_column,
                label_column=None,
                site_column=None,
                need_labels=True,
            )
        except FedgenError as error:
            _warn(contents, request, f"because the label table {name!r} cannot be used: {error}")
            continue
        if not all(_is_in_its_folder(row, contents) for row in rows):
            differing[name] = rows
    for name, rows in differing.items():
        if len(differing) == 1 and _replaces_folders(rows, contents, request):
            files = sum(not (isinstance(image, Frame) and image.index) for image in contents.images)
            unlisted = files - len(rows)
            rest = f", and leaving out {counted(unlisted, 'image')} that it omits" if unlisted > 0 else ""
            request.progress(
                Notice(
                    f"Taking the labels of {contents.path} from {name!r} rather than its folders{rest}; "
                    "to use the folders, list them in data.classes."
                )
            )
            return name
        _warn(contents, request, f"but {name!r} gives other labels; to use those, give that table itself.")
    return None


def warn_of_zipped_tables(contents: Contents, request: Request) -> None:
    if contents.layout.labels() and (names := _at_top(contents)):
        remedy = "if the labels are there, unpack the zip and give the table"
        _warn(contents, request, f"and no table in a zip is read ({brief(names)}); {remedy}.")


def _at_top(contents: Contents) -> list[str]:
    wrapper = contents.layout.wrapper
    return [name for name in contents.tables() if folders_of(name) == wrapper[: name.count("/")]]


def _is_in_its_folder(row: tables.Row, contents: Contents) -> bool:
    place = contents.layout.places.get(Path(os.path.relpath(row.file, contents.path)).parts[:-1])
    # An image outside the class folders has no label there to contradict.
    return not (place and place.label) or identity(place.label) == identity(str(row.label))


def _replaces_folders(rows: Sequence[tables.Row], contents: Contents, request: Request) -> bool:
    """Not a table of the folders' own classes, as predictions are, nor one that would merge the splits."""
    labels = {identity(str(row.label)) for row in rows}
    return (
        len(labels) > 1
        and not labels <= contents.layout.labels()
        and not contents.has_classes_among(request.settings.classes)
        and (not contents.layout.has_splits or all(row.split for row in rows))
    )


def _warn(contents: Contents, request: Request, rest: str) -> None:
    classes = brief(in_order(contents.layout.labels()))
    request.progress(
        Notice(f"Warning: the folders {classes} in {contents.path} are taken as the classes, {rest}")
    )
