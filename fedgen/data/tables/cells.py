"""From a table's bytes to its lines of cells."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from fedgen.config.text import decode_text
from fedgen.data.faults import reading
from fedgen.data.tables.disk import Disk, is_image_name
from fedgen.errors import FedgenError

SAMPLE = 200
_DELIMITERS = "\t;,|"
_NO_DELIMITER = "\x1f"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\u202a-\u202e]")
_WRAPPED = re.compile(r'(?=.*[,;\t])"(?:[^"]|"")*"')
_QUOTED = re.compile(r"""=?"([^"]*)"|'(.*)'|\u201c(.*)\u201d|'(\d+)""")


class Line(NamedTuple):
    number: int
    cells: list[str]

    def cell(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


def read_lines(path: Path, disk: Disk) -> list[Line]:
    """The lines that hold anything, with the cells trimmed."""
    with reading(path):
        raw = path.read_bytes()
    if raw.startswith(_WORKBOOKS):
        raise FedgenError(f"{path} is a workbook or an archive, not text; use Save As and choose CSV UTF-8.")
    text = _INVISIBLE.sub("", decode_text(raw, str(path)))
    # The added empty line ends up inside a cell only if a quote is left open.
    texts = [f"{line}\n" for line in _unwrapped(text.split("\n"))] + ["\n"]
    if stated := re.fullmatch(r'"?sep=(.)"?[,;\t ]*\n', texts[0], re.IGNORECASE):
        texts[0], delimiter = "\n", stated[1]
    else:
        delimiter = _delimiter(texts, disk)
    return list(_split(texts, delimiter, path))


def _unwrapped(texts: list[str]) -> list[str]:
    """Undo a spreadsheet that expected another delimiter, and so saved each row as one quoted cell."""
    if not all(_WRAPPED.fullmatch(text) for text in texts if text):
        return texts
    rows = [text[1:-1].replace('""', '"') for text in texts]
    return texts if all(is_image_name(row) for row in rows if row) else rows


def _delimiter(texts: list[str], disk: Disk) -> str:
    """The one that sets image names apart in most lines; among equals, the one that divides most lines."""
    sample = [text[:10_000] for text in islice(filter(str.strip, texts), SAMPLE)]
    tables = {
        delimiter: [_clean(next(_reader([text], delimiter))) for text in sample]
        for delimiter in (_NO_DELIMITER, *_DELIMITERS, " ")
    }

    def named(delimiter: str) -> int:
        return sum(any(map(is_image_name, cells)) for cells in tables[delimiter])

    def found(delimiter: str) -> int:
        return sum(any(disk.find(cell.replace("\\", "/")) for cell in cells) for cells in tables[delimiter])

    def divided(delimiter: str) -> int:
        return sum(len(cells) > 1 for cells in tables[delimiter])

    common = [delimiter for delimiter in _DELIMITERS if divided(delimiter) > len(sample) / 2]
    if len(common) == 1 and named(common[0]) > named(_NO_DELIMITER):
        return common[0]
    return max(tables, key=lambda mark: (found(mark), named(mark), 0 if mark == " " else divided(mark)))


def _reader(texts: list[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        texts = [text.replace("\t", " ").strip(" \n") + "\n" for text in texts]
    return csv.reader(texts, delimiter=delimiter, skipinitialspace=True)


def _split(texts: list[str], delimiter: str, path: Path) -> Iterator[Line]:
    number = 1
    try:
        for cells in _reader(texts, delimiter):
            inside = "".join(cells).count("\n")
            if inside and (number + inside > len(texts) or _holds_rows(cells, delimiter)):
                raise _open_quote(path, number)
            if any(cleaned := _clean(cells)):
                yield Line(number, cleaned)
            number += 1 + inside
    except csv.Error as error:
        raise _open_quote(path, number) from error


def _holds_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a cell of several lines runs from one stray quote to another, across rows of the table."""
    later = (text.split(delimiter) for cell in cells for text in cell.split("\n")[1:])
    return any(len(parts) > 1 and any(map(is_image_name, _clean(parts))) for parts in later)


def _open_quote(path: Path, number: int) -> FedgenError:
    return FedgenError(
        f'{path}, line {number}, opens a quote (") that it does not close; close or remove it.'
    )


def _clean(cells: list[str]) -> list[str]:
    return [_unquote(cell) if cell[:1] in "'\"=\u201c" else cell for cell in map(str.strip, cells)]


def _unquote(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell)
    return "".join(quoted.groups("")).strip() if quoted else cell
