"""A table's header and rows, told from the titles above them and the remarks among them."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, count
from typing import Any

from fedgen.data.faults import brief, reading
from fedgen.data.names import heading, identity
from fedgen.data.pixels.filetypes import SUFFIX, is_image_name
from fedgen.data.readers.files import File
from fedgen.data.readers.tables import words
from fedgen.data.readers.tables.cells import JSON_LINES, PARQUET, SAMPLE, Line, read_lines, read_rows
from fedgen.data.readers.tables.lookup import Lookup
from fedgen.errors import FedgenError

Classes = Mapping[str, Sequence[str]]


@dataclass
class Table:
    """`header` is as written. `classes` has the file's class lists, and `declared` that of its labels."""

    origin: str
    header: list[str]
    lines: list[Line]
    unit: str = "line"
    classes: Classes = field(default_factory=dict)
    declared: Sequence[str] | None = None

    def __post_init__(self) -> None:
        width = max((len(line.cells) for line in self.lines), default=0)
        self.headings = self.header + [""] * (width - len(self.header))

    def besides(self, *taken: int | None) -> list[int]:
        return [column for column in range(len(self.headings)) if column not in taken]

    def headed(self, pattern: re.Pattern[str], among: Iterable[int]) -> list[int]:
        return [one for one in among if self.headings[one] and pattern.fullmatch(heading(self.headings[one]))]

    def column(self, index: int) -> list[str]:
        return [cells[index] if index < len(cells) else "" for _, cells in self.lines]

    def values(self, index: int) -> list[str]:
        cells = self.column(index)
        declared = self.classes.get(self.headings[index], ())
        meanings = {cell: cell if cell in declared else words.value(cell) for cell in set(cells)}
        return [meanings[cell] for cell in cells]

    def names(self, columns: Iterable[int]) -> list[str]:
        """As a setting would give them."""
        return [self.headings[column] or str(column + 1) for column in columns]

    def describe(self, columns: Iterable[int]) -> str:
        return brief(self.names(columns), 8)

    def error(self, line: Line, complaint: str) -> FedgenError:
        return FedgenError(f"{self.origin}, {self.unit} {line.number}, {complaint}.")


def open_table(file: File, origin: str, lookup: Lookup, stated: Sequence[str]) -> Table:
    """`stated` holds the headings that the settings name."""
    if file.base.endswith((*PARQUET, *JSON_LINES, ".json")):
        table = typed_table(origin, *read_rows(file, origin), {})
        if not (body := [line for line in table.lines if any(line.cells)]):
            raise FedgenError(f"{origin} lists no images; give it one row per image.")
        return replace(table, lines=body, unit="line" if file.base.endswith(JSON_LINES) else "row")
    with reading(origin), file.stream() as stream:
        lines = read_lines(stream.read(), origin, lookup)
    first = _first_row(lines[:SAMPLE], lookup)
    above = _header(lines, first, {heading(name) for name in stated if not name.isdigit()})
    header, start = ([], _titles(lines, first)) if above is None else (lines[above].cells, above + 1)
    if not (body := [line for line in lines[start:] if line.cells != header]):
        raise FedgenError(f"{origin} lists no images; give it one row per image, such as 'a.png,cat'.")
    # R numbers the rows in a first column that it leaves out of the header.
    rows = (cells for _, cells in body)
    wider = (len(one) == len(header) + 1 and one[-1] and one[0].isdigit() and _has_name(one) for one in rows)
    return Table(origin, ["", *header] if header and all(wider) else header, body)


def typed_table(origin: str, rows: Sequence[Mapping[str, Any]], keys: list[str], classes: Classes) -> Table:
    """Whole numbers in a column that has `classes` become their names."""
    texts = ([cell_text(row.get(key), classes.get(key, ())) for key in keys] for row in rows)
    return Table(origin, list(map(str, keys)), [Line(*one) for one in enumerate(texts, 1)], "row", classes)


def cell_text(cell: Any, classes: Sequence[str]) -> str:
    """A one-hot vector becomes its position, and any other list its items with bars between them."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell.get("path") if isinstance(cell, dict) else cell
    if isinstance(cell, list):
        is_one_hot = len(cell) > 2 and all(one in (0, 1) for one in cell)
        return "|".join(cell_text(one, classes) for one in (compress(count(), cell) if is_one_hot else cell))
    if cell is None or cell == -1 or cell != cell:
        return ""
    return classes[int(cell)] if classes and cell in range(len(classes)) else str(cell).strip("\0").strip()


def is_remark(line: Line, file: int, rows: Sequence[Line], values: Sequence[set[str]]) -> bool:
    """Whether a line without an image is plainly not about one. `values` are the columns of the `rows`."""
    name = line.cell(file)
    filled = [cell for cell in line.cells if cell] or [""]
    if filled[0].startswith("# ") or not rows or re.search(SUFFIX, name, re.IGNORECASE):
        return bool(rows) and filled[0].startswith("# ")
    familiar = [cell for cell, known in zip(line.cells, values, strict=False) if cell and cell in known]
    if words.REMARK.fullmatch(filled[0]) and filled[0] not in familiar:
        return True
    usual = rows[0].cell(file)
    like_a_name = name and not is_image_name(usual) and (" " not in name or " " in usual)
    among_rows = len(filled) > 1 and rows[0].number < line.number < rows[-1].number
    if familiar or like_a_name or among_rows or re.search(r"^\S*(/|\.\w)\S*$", name):
        return False
    # A lone phrase, a caption with figures, or a phrase with a value; not an id with a new label.
    figures = not any(letter.isalpha() for cell in filled if cell != name for letter in cell)
    if len(filled) == 1:
        return figures or " " in filled[0]
    return not any(map(str.isdigit, name)) and (figures or " " in name or name.endswith(":"))


def _first_row(lines: list[Line], lookup: Lookup) -> int | None:
    """The position of the first line that names an image."""
    for position, (_, cells) in enumerate(lines):
        if any(is_image_name(cell) and lookup.find(cell) for cell in cells):
            return position
    # An id is weaker evidence than a header: a number in a title may also be some image's id.
    plain = (_known(one, set()) > 1 and not re.search(r"\d", "".join(one)) for _, one in lines)
    start = next(compress(count(), plain), -1) + 1
    by_id = (at for at in range(start, len(lines)) if any(map(lookup.find, lines[at].cells)))
    return next(by_id, next((at for at, (_, cells) in enumerate(lines) if _has_name(cells)), None))


def _header(lines: list[Line], first: int | None, stated: set[str]) -> int | None:
    """The line above the rows with most known headings; failing that, the last that could be a header."""
    above = lines[: SAMPLE if first is None else first]
    width = 1 if first is None else min(2, sum(map(bool, lines[first].cells)))
    below = {identity(cell) for line in lines[len(above) :][:5000] for cell in line.cells if cell}
    ranks = {}
    for position, line in enumerate(above):
        known = _known(line.cells, stated)
        cells = [cell for cell in line.cells if cell]
        # A row whose image is missing is no header: it has numbers, ids, or the labels of other rows.
        prose = all(re.search(r"^#$|[^\W\d]", cell) and sum(map(str.isdigit, cell)) < 2 for cell in cells)
        counting = cells == list(map(str, range(len(cells)))) and _has_name(lines[first or 0].cells)
        fits = known > 1 or counting or (below.isdisjoint(map(identity, cells)) and (known or prose))
        if fits and len(cells) >= width and not _has_name(cells):
            ranks[position] = (known, -position if first is None else position)
    return max(ranks, key=ranks.__getitem__, default=None)


def _titles(lines: list[Line], first: int | None) -> int:
    """Leading lines are titles unless they could be rows whose images are missing."""
    if first is None:
        return 0
    width = math.inf if _has_name(lines[first].cells) else sum(map(bool, lines[first].cells))
    return next(at for at, (_, one) in enumerate(lines) if _has_name(one) or sum(map(bool, one)) >= width)


def _known(cells: Sequence[str], stated: set[str]) -> int:
    return sum(bool(name in stated or words.KNOWN.fullmatch(name)) for name in map(heading, cells) if name)


def _has_name(cells: Sequence[str]) -> bool:
    return any(map(is_image_name, cells))
