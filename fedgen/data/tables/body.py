"""Giving each row its file, and setting aside the totals and remarks among the rows."""

import re
from dataclasses import replace
from itertools import compress
from pathlib import Path

from fedgen.data.tables.cells import Line
from fedgen.data.tables.disk import IMAGE_SUFFIXES, Disk, is_image_name
from fedgen.data.tables.header import Table

_REMARK = re.compile(
    r"#\D*|[-=_:+|` ]{3,}|\(?\d+ rows?( affected)?\)?"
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
    for line, files in zip(table.lines, found, strict=True):
        if len(files) > 1:
            first, second, *_ = sorted(files)
            raise table.error(
                line, f"names {line.cell(column)!r}, which could be {first} or {second}; give its whole path"
            )
    table_of_images = replace(table, lines=list(compress(table.lines, found)))
    others = [line for line, files in zip(table.lines, found, strict=True) if not files]
    if others:
        _require_remarks(table_of_images, others, column)
    return table_of_images, [files[0] for files in found if files]


def _require_remarks(table: Table, others: list[Line], column: int) -> None:
    """Refuse the lines without a file, unless they are plainly not about an image."""
    names = table.column(column)
    suffixed, spaced = all(map(is_image_name, names)), any(" " in name for name in names)
    values = [set(table.column(index)) - {""} for index in range(len(table.headings))]

    def is_remark(line: Line) -> bool:
        name, filled = line.cell(column), [cell for cell in line.cells if cell]
        if not table.lines:
            return False
        if filled[0].startswith("# "):
            return True
        if any(suffix in name.lower() for suffix in IMAGE_SUFFIXES):
            return False
        familiar = [cell for cell, known in zip(line.cells, values, strict=False) if cell in known]
        if _REMARK.fullmatch(filled[0]) and filled[0] not in familiar:
            return True
        if familiar or re.search(r"^\S*(/|\.\w)\S*$", name):
            return False
        unlike_a_name = not name or suffixed or (" " in name and not spaced)
        inside = table.lines[0].number < line.number < table.lines[-1].number
        return unlike_a_name and (len(filled) == 1 or not inside) and _reads_as_remark(name, filled)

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


def _reads_as_remark(name: str, filled: list[str]) -> bool:
    """A lone phrase, a caption with figures, or a phrase with a value; not an id with a new label."""
    figures = not any(character.isalpha() for cell in filled if cell != name for character in cell)
    if len(filled) == 1:
        return figures or " " in filled[0]
    return not any(map(str.isdigit, name)) and (figures or " " in name or name.endswith(":"))
