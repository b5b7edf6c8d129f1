"""Giving each row its file, and setting aside the totals and remarks among the rows."""

import re
from dataclasses import replace
from pathlib import Path

from fedgen.data.tables.cells import Line
from fedgen.data.tables.disk import Disk, is_image_name
from fedgen.data.tables.header import Table

_REMARK = re.compile(
    r"#( .*)?|[-=_:+| ]{3,}|\(?\d+ rows?( affected)?\)?"
    r"|((grand |sub-?)?totals?|sum|count|summe|gesamt|somme|suma|totale|totaal)([ :].*)?",
    re.IGNORECASE,
)


def locate(table: Table, disk: Disk, column: int) -> tuple[Table, list[Path]]:
    """The table with only its rows of images, and the file of each."""
    names = [cell.replace("\\", "/") for cell in table.column(column)]
    found = [disk.at(name) for name in names]
    # Where a name's neighbours lie at their stated path, a namesake in some subfolder is another image.
    in_place = {name.rpartition("/")[0] for name, files in zip(names, found, strict=True) if files}
    for position, name in enumerate(names):
        if not found[position] and name.rpartition("/")[0] not in in_place:
            found[position] = disk.below(name)
    rows = [(line, files) for line, files in zip(table.lines, found, strict=True) if files]
    for line, files in rows:
        if len(files) > 1:
            first, second, *_ = sorted(files)
            raise table.error(
                line, f"names {line.cell(column)!r}, which could be {first} or {second}; give its whole path"
            )
    table_of_images = replace(table, lines=[line for line, _ in rows])
    others = [line for line, files in zip(table.lines, found, strict=True) if not files]
    if others:
        _require_remarks(table_of_images, others, column)
    return table_of_images, [files[0] for _, files in rows]


def _require_remarks(table: Table, others: list[Line], column: int) -> None:
    """Refuse the lines without a file, unless they are plainly not about an image."""
    names = table.column(column)
    suffixed, spaced = all(map(is_image_name, names)), any(" " in name for name in names)
    values = [set(table.column(index)) - {""} for index in range(len(table.headings))]

    def is_remark(line: Line) -> bool:
        name, filled = line.cell(column), [cell for cell in line.cells if cell]
        if not table.lines or (is_image_name(name) and not filled[0].startswith("# ")):
            return False
        if _REMARK.fullmatch(filled[0]) or (filled[0].startswith("#") and len(filled) == 1):
            return True
        if any(cell in known for cell, known in zip(line.cells, values, strict=False)):
            return False
        outside = not table.lines[0].number < line.number < table.lines[-1].number
        unlike_a_name = (
            not name or (" " in name and not spaced) or (suffixed and not re.search(r"/|\.\w", name))
        )
        return unlike_a_name and (outside or len(filled) == 1)

    missing = [line for line in others if not is_remark(line)]
    if not missing:
        return
    line, name = missing[0], missing[0].cell(column)
    if not name:
        raise table.error(line, f"names no file in the column {table.describe([column])}; fill or remove it")
    raise table.error(
        line,
        f"names {name[:200]!r}, which is not there (missing: {len(missing):,} of "
        f"{len(missing) + len(table.lines):,} files); correct or remove those rows, "
        f"noting that paths start from {table.path.parent}",
    )
