"""A label table as one checked row per image."""

from dataclasses import dataclass, field
from pathlib import Path

from fedgen.data.listing import Split
from fedgen.data.tables import columns, words
from fedgen.data.tables.body import locate
from fedgen.data.tables.cells import read_lines
from fedgen.data.tables.disk import Disk, is_image_name
from fedgen.data.tables.header import Table, find_table
from fedgen.errors import FedgenError


@dataclass(frozen=True, slots=True)
class Row:
    """`file` exists. `name` is the table's name for it, with forward slashes.

    `person` is None without a column of people, and empty where the row has none.
    """

    file: Path
    name: str
    label: str | None
    split: Split | None
    site: str | None
    person: str | None = field(default=None, repr=False)


def read_table(
    path: Path,
    *,
    file_column: str | None,
    label_column: str | None,
    site_column: str | None,
    need_labels: bool,
    group: str | None = None,
    need_people: bool = False,
) -> list[Row]:
    """Each image once, in the table's order. Without `need_labels`, absent or unclear labels are None."""
    disk = Disk(path.parent)
    stated = [name for name in (file_column, label_column, site_column, group) if name]
    table = find_table(path, read_lines(path, disk), disk, stated)
    file = columns.stated(table, file_column, "data.file_column")
    label = columns.stated(table, label_column, "data.label_column")
    site = columns.stated(table, site_column, "data.site_column")

    def besides(*taken: int | None) -> list[int]:
        return [column for column in range(len(table.headings)) if column not in taken]

    if file is None:
        file = columns.file_column(table, disk, besides(label, site))
    table, files = locate(table, disk, file)
    _require_aligned(table)
    person = columns.person_column(table, group, file, need_people)
    split = columns.split_column(table, besides(file, label, site, person))
    try:
        labels = _labels(
            table,
            columns.label_column(table, besides(file, split, site, person)) if label is None else label,
            need_labels,
        )
    except FedgenError:
        if need_labels:
            raise
        labels = [None] * len(files)
    names = [name.replace("\\", "/") for name in table.column(file)]
    sites = [None] * len(files) if site is None else _sites(table, site)
    people = [None] * len(files) if person is None else [cell or "" for cell in _values(table, person, None)]
    rows = list(map(Row, files, names, labels, _splits(table, split), sites, people))
    return _once_each(table, rows, need_labels)


def has_files_and_labels(path: Path) -> bool:
    """Whether the headings say so; without a header, whether it pairs image names with one other column."""
    disk = Disk(path.parent)
    try:
        table = find_table(path, read_lines(path, disk), disk, ())
    except FedgenError:
        return False
    every, names_images = range(len(table.headings)), any(map(is_image_name, table.lines[0].cells))
    if not table.header:
        return names_images and len(every) == 2
    files = any(words.matching(kind, table.headings, every) for kind in (words.FILE, words.IDENTIFIER))
    labels = any(words.matching(rank, table.headings, every) for rank in words.LABEL_RANKS)
    return labels and (files or names_images)


def _require_aligned(table: Table) -> None:
    """Cells beyond the header mean that a delimiter inside a cell has shifted the row."""
    for line in table.lines if table.header else []:
        if extra := [cell for cell in line.cells[len(table.header) :] if cell]:
            raise table.error(
                line,
                f"has more cells than the header ({extra[0][:60]!r} is left over); "
                "give each column a heading, and put quotes around cells that hold the delimiter",
            )


def _values(table: Table, column: int, needed: str | None) -> list[str | None]:
    cells = table.column(column)
    meanings = {cell: words.value(cell) for cell in set(cells)}
    values = [meanings[cell] for cell in cells]
    if needed and None in values:
        first = values.index(None)
        raise table.error(
            table.lines[first],
            f"has no {needed} ({cells[first]!r} in the column {table.describe([column])}; rows without one: "
            f"{values.count(None):,}); fill or remove those rows",
        )
    return values


def _labels(table: Table, column: int, needed: bool) -> list[str | None]:
    labels = _values(table, column, "label" if needed else None)
    if several := words.several_labels(filter(None, labels)):
        raise table.error(
            table.lines[labels.index(several)], f"has the labels {several!r}; {words.ONE_CLASS}"
        )
    for label, first in _first_spellings(labels).items():
        if words.fold(label) != words.fold(first):
            raise table.error(
                table.lines[labels.index(label)],
                f"has the label {label!r} beside {first!r}; spell them alike",
            )
    if table.headings[column + 1 : column + 2] == [""]:
        known = set(table.column(column)) - {""}
        for line in table.lines if table.header else []:
            if (second := line.cell(column + 1)) in known:
                raise table.error(line, f"has the second label {second!r}; {words.ONE_CLASS}")
    return labels


def _sites(table: Table, column: int) -> list[str | None]:
    sites = _values(table, column, "site")
    spellings = _first_spellings(sites)
    return [site and spellings[site] for site in sites]


def _first_spellings(values: list[str | None]) -> dict[str, str]:
    firsts: dict[str, str] = {}
    return {value: firsts.setdefault(words.loose(value), value) for value in dict.fromkeys(values) if value}


def _splits(table: Table, column: int | None) -> list[Split | None]:
    if column is None:
        return [None] * len(table.lines)
    meanings = {cell: words.SPLITS.get(words.loose(cell)) for cell in set(table.column(column))}
    splits = [meanings[cell] for cell in table.column(column)]
    if None in splits:
        line = table.lines[splits.index(None)]
        raise table.error(
            line,
            f"has the split {line.cell(column)!r}; write train, val or test in every row, "
            f"or remove the column {table.describe([column])}",
        )
    return splits


def _once_each(table: Table, rows: list[Row], need_labels: bool) -> list[Row]:
    """Drop repeats: an image that is read twice would have half the stated privacy."""
    kept: dict[str, int] = {}
    for position, row in enumerate(rows):
        earliest = kept.setdefault(str(row.file), position)
        if earliest == position:
            continue
        line, earlier, first = table.lines[position], table.lines[earliest], rows[earliest]
        if words.loose(row.person or "") != words.loose(first.person or ""):
            raise table.error(
                line, f"gives {row.name!r} another person than line {earlier.number}; keep one of the rows"
            )
        facts = {"split": (row.split, first.split), "site": (row.site, first.site)}
        if need_labels:
            facts["label"] = (row.label, first.label)
        for fact, (here, there) in facts.items():
            if words.fold(here or "") != words.fold(there or ""):
                raise table.error(
                    line,
                    f"gives {row.name!r} the {fact} {here!r}, but line {earlier.number} gives it {there!r}; "
                    + (words.ONE_CLASS if fact == "label" else "keep one of the rows"),
                )
    return [rows[position] for position in kept.values()]
