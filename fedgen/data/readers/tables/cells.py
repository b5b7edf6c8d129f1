"""From a table's file to its lines of cells, through pandas, which is imported on first use."""

import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple
from zipfile import ZipFile

from fedgen.config.text import decode_text
from fedgen.data.faults import AS_ARRAYS, Unreadable, brief, limit_bytes, reading
from fedgen.data.pixels.filetypes import SUFFIX, is_image_name
from fedgen.data.readers.files import File
from fedgen.data.readers.tables.lookup import Lookup
from fedgen.errors import FedgenError

DELIMITED = (".csv", ".tsv", ".tab", ".psv")
PARQUET = (".parquet", ".parq", ".pq", ".arrow")
JSON_LINES = (".jsonl", ".ndjson")
TYPED = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", *JSON_LINES, *PARQUET)
SUFFIXES = (*DELIMITED, *TYPED, ".txt", ".lst", ".json")
SAMPLE = 200
MAX_CELLS = 10**8
_MOST_EMPTY_ROWS = 1000
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\u202a-\u202e]")
_WRAPPED = re.compile(r'(?=.*[,;\t])"(?:[^"]|"")*"')
_QUOTED = re.compile(r"""=?"([^"]*)"|'(.*)'|\u201c(.*)\u201d|'(\d+)""")
_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?r="([A-Z]+)(\d+)"[^>]*(?<!/)>')
_PIXELS = re.compile(r"(?:[,;\t ][\d.]{1,20}){60}")


class Line(NamedTuple):
    number: int
    cells: list[str]

    def cell(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


def read_lines(content: bytes, origin: str, lookup: Lookup) -> list[Line]:
    """The lines of a text table or a workbook that hold anything, with the cells trimmed."""
    if not content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _delimited(_INVISIBLE.sub("", decode_text(content, origin)).split("\n"), origin, lookup)
    import pandas

    with reading(origin, Exception):
        file = io.BytesIO(content)
        if content.startswith(b"PK"):
            _limit_sheets(ZipFile(file))
        book = pandas.read_excel(file, None, engine="calamine", header=None, dtype=str, na_filter=False)
    sheets = {name: _lines(frame.to_numpy().tolist()) for name, frame in book.items()}
    named = {name: _naming(lines[:SAMPLE], lookup)[0] for name, lines in sheets.items()}
    if len(chosen := [name for name in sheets if 2 * named[name] > max(named.values())]) > 1:
        raise FedgenError(f"{origin} names images in the sheets {brief(chosen)}; save one as a file.")
    return sheets[(chosen or list(sheets))[0]]


def _limit_sheets(book: ZipFile) -> None:
    """The reader fills the whole rectangle around a sheet's cells."""
    limit_bytes(sum(member.file_size for member in book.infolist()))
    for cells in (_CELL.findall(book.read(name)) for name in book.namelist() if "worksheets/" in name):
        letters = {name: reduce(lambda n, letter: 26 * n + letter - 64, name, 0) for name, _ in cells}
        area = max(letters.values(), default=0) * max((int(row) for _, row in cells), default=0)
        if area > max(2**20, 20 * len(cells)):
            stray = b"".join(max(cells, key=lambda cell: letters[cell[0]] * int(cell[1]))).decode()
            raise Unreadable(f"has a cell far from the others, at {stray}", "clear that cell")
    for sheet in book.read("content.xml").split(b"<table:table ") if "content.xml" in book.namelist() else ():
        filled = sheet.rpartition(b"office:value-type")[0]
        if sum(map(int, re.findall(rb'rows-repeated="(\d+)"', filled))) > _MOST_EMPTY_ROWS:
            raise Unreadable("has a cell far below the others", "clear that cell")


def read_rows(file: File, origin: str) -> tuple[list[dict[str, Any]], list[str]]:
    """The rows and headings of JSON, parquet or Arrow. Of embedded images, only the paths are read."""
    if file.base.endswith(PARQUET):
        with open_columns(file, origin) as (schema, batches):
            kinds = {one.name: str(one.type) for one in schema}
            paths = {f"{name}.path": name for name, kind in kinds.items() if re.match("struct.*path:", kind)}
            names = [name for name, kind in kinds.items() if not re.search("binary|struct|list<.*list", kind)]
            parts = (one.flatten().select([*names, *paths]) for one in batches([*names, *paths]))
            named = (part.rename_columns([*names, *paths.values()]) for part in parts)
            return [row for part in named for row in part.to_pylist()], list(kinds)
    with reading(origin), file.stream() as stream:
        text = decode_text(stream.read(), origin)
    rows = list[dict[str, Any]]()
    for number, line in enumerate([text] if text.lstrip().startswith("[") else text.split("\n"), 1):
        try:
            # pandas would round long identifiers to floats, and so make one person of several.
            found = json.loads(line.strip() or "{}")
            rows += map(_flat, found if isinstance(found, list) else [found])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            where = f"{origin}, line {number + getattr(error, 'lineno', 1) - 1},"
            raise FedgenError(f"{where} is not a row in JSON; write one object for each image.") from error
    return rows, list(dict.fromkeys(key for row in rows for key in row))


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    """A task in Label Studio's full export has its image under `data`, and its class in `annotations`."""
    if not {"data", "annotations"} <= {**row}.keys():
        return row
    values = (result["value"] for annotation in row["annotations"] for result in annotation["result"])
    return {**row["data"], "choice": sorted({name for one in values for name in one.get("choices", ())})}


@contextmanager
def open_columns(file: File, origin: str) -> Iterator[tuple[Any, Callable[[list[str]], Iterator[Any]]]]:
    """The schema of a parquet or Arrow file, and a function for small tables with the named columns."""
    try:
        from pyarrow import ArrowException, ipc, parquet, table
    except ImportError as error:
        raise FedgenError(f"Reading {origin} needs pyarrow; run 'pip install pyarrow'.") from error
    with reading(origin), file.stream() as stream, reading(origin, ArrowException, OSError, ValueError):
        if stream.read(16) == b"version https://":
            raise FedgenError(f"{origin} is only a Git LFS pointer; fetch the data with 'git lfs pull'.")
        stream.seek(0)
        if file.base.endswith(".arrow"):
            reader = ipc.open_stream(stream)
            yield reader.schema, lambda _: map(table, reader)
        else:
            opened = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            yield opened.schema_arrow, lambda names: map(table, opened.iter_batches(64, None, names, False))


def _delimited(texts: list[str], origin: str, lookup: Lookup) -> list[Line]:
    """The separator is the one that sets images' names apart in most lines."""
    # A spreadsheet that expected another separator saves each row as one quoted cell.
    if all(_WRAPPED.fullmatch(text) for text in texts if text):
        rows = [text[1:-1].replace('""', '"') for text in texts]
        texts = texts if all(is_image_name(row) for row in rows if row) else rows
    if stated := re.fullmatch(r'"?sep=(.)"?[,;\t ]*', texts[0], re.IGNORECASE):
        return _parse(["", *texts[1:]], stated[1], origin)
    sample = [text[:10_000] for text in texts[: 5 * SAMPLE] if text.strip()][:SAMPLE]

    def merit(mark: str) -> tuple[int, ...]:
        rows = [re.findall(f'(?:"[^"]*"|[^{mark}])+', text) for text in _spaced(sample, mark)]
        return *_naming(_lines(rows), lookup), 0 if mark == " " else sum(len(row) > 1 for row in rows)

    marks = [mark for mark in "\t;,|" if 2 * sum(mark in text for text in sample) > len(sample)]
    plain = len(marks) == 1 and 2 * merit(marks[0])[0] > len(sample)
    mark = marks[0] if plain else max("\x1f\t;,| ", key=merit)
    if sample and _PIXELS.search(sample[-1]) and not any(merit(mark)[:2]):
        raise FedgenError(f"{origin} is a CSV file of pixels, which fedgen does not read; {AS_ARRAYS}.")
    return _parse(_spaced(texts, mark), mark, origin)


def _naming(lines: Sequence[Line], lookup: Lookup) -> tuple[int, int]:
    """How many lines name an image that exists, and how many have a name like an image's."""
    names = [[cell for cell in line.cells if is_image_name(cell)] for line in lines]
    alike = sum(map(bool, names))
    cells = names if 2 * alike > len(lines) else [line.cells[:50] for line in lines]
    return sum(any(map(lookup.find, row)) for row in cells), alike


def _spaced(texts: list[str], mark: str) -> list[str]:
    """Between spaces, a leading path runs up to its suffix, even if it holds spaces itself."""
    path = re.compile(rf'^([^"]+?{SUFFIX})(?= )', re.IGNORECASE)
    return [path.sub(r'"\1"', text.replace("\t", " ").strip()) for text in texts] if mark == " " else texts


def _parse(texts: list[str], mark: str, origin: str) -> list[Line]:
    import pandas

    text = "\n".join([*texts, ""])
    bare = re.sub(rf'(?<![^\n {re.escape(mark)}])"(?:[^"]+|"")*+"', "", text)
    widths = [line.count(mark) + 1 for line in bare.split("\n")]
    if max(widths) * len(widths) > MAX_CELLS:
        raise FedgenError(f"{origin} has over {MAX_CELLS:,} cells; keep only the columns that are needed.")
    options = {"header": None, "names": range(max(widths)), "index_col": False, "dtype": object}
    options |= {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
    try:
        rows = pandas.read_csv(io.StringIO(text), sep=mark, **options).to_numpy().tolist()
    except pandas.errors.ParserError:
        rows = []
    # Two stray quotes would hide the rows between them in one cell.
    hidden = re.compile(rf"(?i)\n(?=.*{re.escape(mark)}).*{SUFFIX}")
    stray = (at for at, row in enumerate(map("".join, rows), 1) if "\n" in row and hidden.search(row))
    if number := next(stray, 0) if rows else bare.partition('"')[0].count("\n") + 1:
        raise FedgenError(f'{origin}, line {number}, opens a quote (") that it does not close; remove it.')
    return _lines([row[:width] for row, width in zip(rows, widths, strict=False)])


def _lines(rows: Sequence[Sequence[str]]) -> list[Line]:
    cleaned = ([_unquoted(cell.strip()) for cell in row] for row in rows)
    return [Line(number, cells) for number, cells in enumerate(cleaned, 1) if any(cells)]


def _unquoted(cell: str) -> str:
    quoted = cell[:1] in "'\"=\u201c" and _QUOTED.fullmatch(cell)
    return "".join(quoted.groups("")).strip() if quoted else cell
