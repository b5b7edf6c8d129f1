"""Which column of a table holds the files, the labels, the split, the site and the person."""

from collections.abc import Sequence

from fedgen.data.tables import words
from fedgen.data.tables.cells import SAMPLE
from fedgen.data.tables.disk import Disk, is_image_name
from fedgen.data.tables.header import Table
from fedgen.errors import FedgenError

_FLAGS = {"0", "1", "-1", "true", "false"}


def stated(table: Table, name: str | None, setting: str) -> int | None:
    """The column that a setting names, by its heading or its number from 1."""
    if name is None:
        return None
    every = range(len(table.headings))
    for form in (str, words.fold, words.heading):
        found = [column for column in every if form(name) and form(table.headings[column]) == form(name)]
        if len(found) == 1:
            return found[0]
        if found:
            raise FedgenError(
                f"{table.path} has {len(found)} columns called {name!r}; set {setting} to the number of one."
            )
    if name in (numbers := [str(column + 1) for column in every]):
        return numbers.index(name)
    raise FedgenError(
        f"{table.path} has no column {name!r}; set {setting} to one of {table.describe(every)}."
    )


def person_column(table: Table, name: str | None, file: int, needed: bool) -> int | None:
    """A number that points at the files or the labels was meant as a folder level."""
    try:
        column = stated(table, name, "data.group")
    except FedgenError:
        if needed or list(map(words.heading, table.headings)).count(words.heading(name or "")) > 1:
            raise
        return None
    if needed and column == file and not str(name).isdecimal():
        raise FedgenError(
            f"data.group={name} is the column of files in {table.path}; name the one of people."
        )
    if column is None or table.headings[column] == name or not str(name).isdecimal():
        return column
    labels = any(words.matching(rank, table.headings, [column]) for rank in words.LABEL_RANKS)
    if column != file and not labels and len(table.headings) > 2:
        return column
    if needed:
        raise FedgenError(
            f"data.group={name} is the column of files or labels in {table.path}; name a column of people."
        )
    return None


def file_column(table: Table, disk: Disk, free: Sequence[int]) -> int:
    free = [column for column in free if any(table.column(column))]
    named = words.matching(words.FILE, table.headings, free)
    labels = {column for rank in words.LABEL_RANKS for column in words.matching(rank, table.headings, free)}
    sample = {
        column: [line.cell(column).replace("\\", "/") for line in table.lines[:SAMPLE]]
        for column in named or [column for column in free if column not in labels]
    }
    if len(sample) == 1:
        return next(iter(sample))
    identifiers = words.matching(words.IDENTIFIER, table.headings, sample)
    suffixed = [column for column, names in sample.items() if any(map(is_image_name, names))]
    likely = suffixed + identifiers if suffixed and not named else suffixed or identifiers or list(sample)
    files = {column: [tuple(disk.find(name)) for name in sample[column]] for column in likely}
    # Labels such as 0 and 1 may name images too, but few different ones.
    counts = {column: len({found for found in files[column] if found}) for column in files}
    best = [column for column in files if counts[column] > max(counts.values()) / 2]
    sure = [column for column in best if all(len(found) <= 1 for found in files[column])] or best
    if sure and all(files[column] == files[sure[0]] for column in sure):
        return sure[0]
    if best:
        raise FedgenError(
            f"{table.path} names different images in the columns {table.describe(best)}; "
            "choose one with data.file_column."
        )
    if suffixed or identifiers:
        return (suffixed or identifiers)[0]
    raise FedgenError(
        f"No column of {table.path} ({table.describe(free)}) names images in {table.path.parent}; "
        "put the table beside the images, or set data.file_column."
    )


def split_column(table: Table, free: Sequence[int]) -> int | None:
    """The column called `split`, or else the one that holds the names of splits."""
    found = []
    for column in free:
        name = words.heading(table.headings[column])
        cells = {words.loose(cell) for cell in set(table.column(column))} - {""}
        if cells and name == "split":
            return column
        if any(rank.fullmatch(name) for rank in words.LABEL_RANKS):
            continue
        splits = cells & words.SPLITS.keys()
        if len(splits) > 1 or (splits and (splits == cells or words.SPLIT.fullmatch(name))):
            found.append(column)
    if len(found) > 1:
        raise FedgenError(
            f"{table.path} gives splits in the columns {table.describe(found)}; call one of them 'split'."
        )
    return found[0] if found else None


def label_column(table: Table, free: Sequence[int]) -> int:
    for rank in words.LABEL_RANKS:
        if named := words.matching(rank, table.headings, free):
            return _one_of(table, named)
    others = [column for column in free if _could_be_labels(table, column)]
    headed = [column for column in others if table.headings[column]]
    if others:
        return _one_of(table, headed or others)
    raise FedgenError(
        f"{table.path} has no column of labels (it has {table.describe(range(len(table.headings)))}); "
        "add one called 'label', or name one with data.label_column."
    )


def _could_be_labels(table: Table, column: int) -> bool:
    cells, name = table.column(column), words.heading(table.headings[column])
    if not any(cells) or all(map(is_image_name, cells)) or (name and words.NOT_LABEL.fullmatch(name)):
        return False
    counting = any(cells == [str(start + row) for row in range(len(cells))] for start in (0, 1))
    return not (column == 0 and counting and not name)


def _one_of(table: Table, columns: list[int]) -> int:
    """The only column, or the one with the names where the others give the same classes as numbers."""
    if len(columns) == 1:
        return columns[0]
    cells = {column: [words.whole(cell).lower() for cell in table.column(column)] for column in columns}
    texts = [column for column in columns if not all(cell.isdigit() for cell in cells[column])]
    combinations = len(set(zip(*cells.values(), strict=True)))
    if len(texts) == 1 and all(len(set(values)) == combinations for values in cells.values()):
        return texts[0]
    flags = [column for column in columns if set(cells[column]) - {""} <= _FLAGS]
    if len(flags) > 1:
        raise FedgenError(
            f"{table.path} has several 0/1 columns ({table.describe(flags)}), as multi-label or one-hot data "
            "does; give each image one class in one column, or choose one with data.label_column."
        )
    raise FedgenError(
        f"{table.path} could have its labels in the columns {table.describe(columns)}; "
        "choose one with data.label_column."
    )
