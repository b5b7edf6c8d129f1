"""A table that says whose image each is, beside the folders or the other table that gave the labels."""

from collections.abc import Sequence
from pathlib import Path

from fedgen.data.listing import Request
from fedgen.data.names import person
from fedgen.data.readers.files import File
from fedgen.data.readers.records import Record
from fedgen.data.readers.tables import columns
from fedgen.data.readers.tables.cells import DELIMITED, TYPED
from fedgen.data.readers.tables.rows import LabelTable
from fedgen.errors import FedgenError

_MOST_TABLES = 200


def add_people(
    records: Sequence[Record], others: Sequence[Record], path: Path, files: Sequence[File], request: Request
) -> list[str]:
    """Give a person to the `records` that have none, and return the names of the `others` that said so."""
    settings = request.settings
    is_settled = settings.has_no_people or settings.folder_level or settings.has_field("group")
    if is_settled or not request.finds_people:
        return []
    candidates = [one.file for one in others if one.file and one.file.base.endswith((*DELIMITED, *TYPED))]
    people: dict[str, str] = {}
    wanted = (one for one in candidates[:_MOST_TABLES] if not settings.excludes(one.name))
    used = [one.name for one in wanted if _read(one, path, files, people, request)]
    for one in records:
        if one.file and one.person is None:
            one.person = people.get(one.file.name)
    return used


def _read(file: File, path: Path, files: Sequence[File], people: dict[str, str], request: Request) -> bool:
    """Add to `people`, by file name. False for a table that is not about both images and people."""
    try:
        opened = LabelTable.within(path, files, file, request)
    except FedgenError:
        return False
    table = opened.table
    if not opened.found or (column := columns.people_of(table, request.settings, opened.file, False)) is None:
        return False
    for line, images, identifier in zip(table.lines, opened.found, table.values(column), strict=True):
        if len(images) > 1:
            raise table.error(line, f"could mean {images[0].name} or {images[1].name}; give its path")
        if identifier and person(people.setdefault(images[0].name, identifier)) != person(identifier):
            raise table.error(line, f"gives {images[0].name!r} a second person; keep one of the two")
    return True
