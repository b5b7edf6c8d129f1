"""Telling a table's header from the titles above it and the rows below it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedgen.data.tables import words
from fedgen.data.tables.cells import SAMPLE, Line
from fedgen.data.tables.disk import Disk, is_image_name
from fedgen.errors import FedgenError

_COMPARED = 5000
_KNOWN = (words.FILE, words.IDENTIFIER, words.SPLIT, *words.LABEL_RANKS)


@dataclass(frozen=True)
class Table:
    """`headings` has an entry for every column, perhaps empty. `header` is the line as written."""

    path: Path
    header: list[str]
    headings: list[str]
    lines: list[Line]

    def column(self, index: int) -> list[str]:
        return [cells[index] if index < len(cells) else "" for _, cells in self.lines]

    def describe(self, columns: Sequence[int]) -> str:
        return words.brief([self.headings[column] or str(column + 1) for column in columns])

    def error(self, line: Line, complaint: str) -> FedgenError:
        return FedgenError(f"{self.path}, line {line.number}, {complaint}.")


def find_table(path: Path, lines: list[Line], disk: Disk, stated: Sequence[str]) -> Table:
    """`stated` holds the headings that the settings name."""
    first = _first_row(lines[:SAMPLE], disk)
    position = _header(lines, first, {words.heading(name) for name in stated if not name.isdigit()})
    if position is None:
        header, body = [], lines[_first_without_header(lines, first) :]
    else:
        header, body = lines[position].cells, lines[position + 1 :]
    body = [line for line in body if line.cells != header]
    if not body:
        raise FedgenError(f"{path} lists no images; give it one row per image, such as 'a.png,cat'.")
    if header and all(_has_row_number(line, header) for line in body):
        header = ["", *header]
    width = max(len(line.cells) for line in body)
    return Table(path, header, header + [""] * (width - len(header)), body)


def _has_row_number(line: Line, header: list[str]) -> bool:
    """R numbers the rows in a first column that it leaves out of the header."""
    cells = line.cells
    wider = len(cells) == len(header) + 1 and bool(cells[-1])
    return wider and cells[0].isdigit() and any(map(is_image_name, cells))


def _first_row(lines: list[Line], disk: Disk) -> int | None:
    """The position of the first line that names an image."""
    names = [[cell.replace("\\", "/") for cell in line.cells] for line in lines]
    for position, cells in enumerate(names):
        if any(is_image_name(cell) and disk.find(cell) for cell in cells):
            return position
    # An id is weaker evidence than a header: a number in a title may also be some image's id.
    headers = (position for position, line in enumerate(lines) if _is_plainly_header(line))
    start = next(headers, -1) + 1
    for position, cells in enumerate(names[start:], start):
        if any(is_image_name(file.name) for cell in cells for file in disk.find(cell)):
            return position
    return next((position for position, cells in enumerate(names) if any(map(is_image_name, cells))), None)


def _header(lines: list[Line], first: int | None, stated: set[str]) -> int | None:
    """The line above the rows with most known headings; failing that, the last that could be a header."""
    above = lines[: SAMPLE if first is None else first]
    width = 1 if first is None else min(2, _filled(lines[first]))
    below = {words.fold(cell) for line in lines[len(above) :][:_COMPARED] for cell in line.cells if cell}
    ranks = {}
    for position, line in enumerate(above):
        if _filled(line) < width or any(map(is_image_name, line.cells)):
            continue
        known, cells = _known(line, stated), [cell for cell in line.cells if cell]
        counted = cells == [str(number) for number in range(len(cells))] and first is not None
        if known > 1 or (below.isdisjoint(map(words.fold, line.cells)) and (known or _is_prose(line))):
            ranks[position] = (known, position if first is not None else -position)
        elif counted and width > 1 and any(map(is_image_name, lines[len(above)].cells)):
            ranks[position] = (0, position)
    return max(ranks, key=ranks.__getitem__, default=None)


def _is_plainly_header(line: Line) -> bool:
    return _known(line, set()) > 1 and not any(character.isdigit() for character in "".join(line.cells))


def _known(line: Line, stated: set[str]) -> int:
    headings = [words.heading(cell) for cell in line.cells if cell]
    return sum(name in stated or any(kind.fullmatch(name) for kind in _KNOWN) for name in headings)


def _is_prose(line: Line) -> bool:
    """Whether the cells are words, not numbers or ids: a row whose image is missing is no header."""
    cells = [cell for cell in line.cells if cell]
    return all(any(map(str.isalpha, cell)) or cell == "#" for cell in cells) and not any(
        sum(map(str.isdigit, cell)) > 1 for cell in cells
    )


def _first_without_header(lines: list[Line], first: int | None) -> int:
    """Leading lines are titles unless they could be rows whose images are missing."""
    if first is None:
        return 0
    suffixed = any(map(is_image_name, lines[first].cells))
    for position, line in enumerate(lines[:first]):
        if any(map(is_image_name, line.cells)) or (not suffixed and _filled(line) >= _filled(lines[first])):
            return position
    return first


def _filled(line: Line) -> int:
    return sum(map(bool, line.cells))
