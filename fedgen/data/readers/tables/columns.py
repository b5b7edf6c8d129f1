"""Which columns of a table hold the files, the labels, the split and the person."""

import re
from collections.abc import Collection, Sequence

from fedgen.config.data import DataSettings
from fedgen.data.faults import option
from fedgen.data.listing import Split
from fedgen.data.names import PERSON, heading, identity
from fedgen.data.pixels.filetypes import is_image_name
from fedgen.data.readers.layout import split_named
from fedgen.data.readers.tables import words
from fedgen.data.readers.tables.cells import SAMPLE
from fedgen.data.readers.tables.lookup import Lookup
from fedgen.data.readers.tables.table import Table
from fedgen.errors import FedgenError

ONE_HOT = "one-hot"  # as `data.label_column`


def stated(table: Table, settings: DataSettings, key: str, needed: bool = True) -> int | None:
    """The column that a setting names, by its heading or its number from 1."""
    if (name := getattr(settings, key)) in (None, ONE_HOT):
        return None
    for form in (str, identity, heading):
        found = [one for one in table.besides() if form(name) and form(table.headings[one]) == form(name)]
        if len(found) > 1:
            numbers = option(key, *(column + 1 for column in found))
            raise FedgenError(f"{table.origin} has several columns called {name!r}; set {numbers} for one.")
        if found:
            return found[0]
    if name.isdecimal() and 0 < int(name) <= len(table.headings):
        return int(name) - 1
    if needed:
        choice = table.describe(table.besides())
        raise FedgenError(f"{table.origin} has no column {name!r}; set data.{key} to one of {choice}.")
    return None


def people_of(
    table: Table, settings: DataSettings, file: int, needed: bool, *taken: int | None
) -> int | None:
    """The stated column, or else the one so headed. No cell has a say, so no record changes another.

    A number that points at the files or the labels was meant as a folder level.
    """
    if not settings.has_people:
        found = table.headed(PERSON, table.besides(file, *taken)) if settings.finds_people else []
        if len(found) > 1:
            cause = f"could name people in the columns {table.describe(found)}"
            choice = option("group", *table.names(found))
            raise FedgenError(f"{table.origin} {cause}; set {choice} to choose.")
        return next(iter(found), None)
    column = stated(table, settings, "group", needed and not settings.by_patient_id)
    if column is None or settings.by_patient_id:
        return column
    by_number = settings.folder_level and table.headings[column] != settings.group
    if column != file and not (by_number and (headed_labels(table, [column]) or len(table.headings) < 3)):
        return column
    if needed:
        raise FedgenError(f"data.group is the column of files or labels in {table.origin}; name another.")
    return None


def file_column(table: Table, lookup: Lookup, free: Sequence[int]) -> int:
    free = [column for column in free if any(table.column(column))]
    named = table.headed(words.FILE, free)
    choice = named or [column for column in free if not headed_labels(table, [column])]
    if len(choice) == 1:
        return choice[0]
    sample = {column: [line.cell(column) for line in table.lines[:SAMPLE]] for column in choice}
    suffixed = [column for column in choice if any(map(is_image_name, sample[column]))]
    identifiers = table.headed(words.IDENTIFIER, choice)
    likely = suffixed + identifiers or choice
    files = {one: [tuple(file.name for file in lookup.find(name)) for name in sample[one]] for one in likely}
    # Labels such as 0 and 1 may name images too, but few different ones.
    counts = {column: len(set(files[column]) - {()}) for column in likely}
    best = [column for column in counts if counts[column] > max(counts.values()) / 2]
    sure = [column for column in best if max(map(len, files[column])) <= 1] or best
    if any(files[column] != files[sure[0]] for column in sure):
        choose = option("file_column", *table.names(best))
        raise FedgenError(f"{table.origin} names different images in two columns; set {choose} to choose.")
    if sure or suffixed or identifiers:
        return (sure or likely)[0]
    remedy = "put the table beside the images, or set data.file_column"
    raise FedgenError(f"No column of {table.origin} ({table.describe(free)}) names images; {remedy}.")


def split_column(table: Table, free: Sequence[int]) -> int | None:
    """The column called `split`, or else the one that holds the names of splits."""
    found = []
    for column in free:
        cells = set(table.column(column)) - {""}
        name = heading(table.headings[column])
        if cells and name == "split":
            return column
        splits = {*filter(split_named, cells)} if len(cells) < SAMPLE else set()
        is_split = len(splits) > 1 or (splits and (splits == cells or words.SPLIT.fullmatch(name)))
        if is_split and not headed_labels(table, [column]):
            found.append(column)
    if len(found) > 1:
        raise FedgenError(f"{table.origin} has splits in {table.describe(found)}; call one column 'split'.")
    return found[0] if found else None


def split_flags(table: Table, free: Sequence[int]) -> dict[int, Split]:
    """Columns of true and false, by their headings. Without one of labels, a bare `train` may be a class."""
    start = "(?:is|in|for" + ("|(?!valid$))" if table.headed(words.LABEL, free) else ")")
    found = {at: re.fullmatch(rf"{start}(.+?)(set|image|flag)?", heading(table.headings[at])) for at in free}
    return {at: split for at, name in found.items() if name and (split := split_named(name[1]))}


def headed_labels(table: Table, free: Sequence[int]) -> list[int]:
    """The columns whose headings or class lists say that they are labels, of the surest kind there is."""
    declared = [column for column in free if table.headings[column] in table.classes]
    named = table.headed(words.LABEL, free)
    likely = table.headed(words.LIKELY_LABEL, _not_coordinates(table, free))
    return [column for column in named if column in declared] or named or declared or likely


def one_hot(table: Table, free: Sequence[int], share: float = 0.67) -> list[int]:
    """The columns of 0 and 1, give or take a stray cell, if that `share` of the rows have exactly one 1."""
    found = {one: [words.FLAGS.get(cell.lower()) for cell in table.values(one)] for one in free}
    stray = {one: found[one].count(None) - table.values(one).count("") for one in free if table.headings[one]}
    flags = [one for one in stray if 10 * stray[one] < len(table.lines) - found[one].count(None)]
    single = sum(row.count(True) == 1 for row in zip(*map(found.get, flags), strict=True))
    return flags if len(flags) > 1 and single >= share * len(table.lines) else []


def possible_labels(table: Table, free: Sequence[int]) -> list[int]:
    first = table.column(0) if 0 in free and not table.headings[0] else None
    numbers_rows = any(first == [str(start + row) for row in range(len(first))] for start in (0, 1) if first)
    others = [one for one in _not_coordinates(table, free) if not table.headed(words.NOT_LABEL, [one])]
    others = [one for one in others if any(cells := table.column(one)) and not all(map(is_image_name, cells))]
    others = [one for one in others if one or not numbers_rows]
    return headed_labels(table, free) or [column for column in others if table.headings[column]] or others


def label_columns(table: Table, free: Sequence[int], known: Collection[str], is_one_hot: bool) -> list[int]:
    """One column, or several that are one-hot. Labels for scoring must be among the `known` ones."""
    if not (columns := one_hot(table, free, 0) if is_one_hot else possible_labels(table, free)):
        cause = f"has no column of labels (it has {table.describe(table.besides())})"
        raise FedgenError(f"{table.origin} {cause}; add one called 'label', or set data.label_column.")
    cells = {column: list(map(identity, table.values(column))) for column in columns}
    # Beside the names of the classes, a table often has their numbers.
    texts = [column for column in columns if not all(map(str.isdigit, cells[column]))]
    combinations = len(set(zip(*cells.values(), strict=True)))
    alike = texts if all(len(set(values)) == combinations for values in cells.values()) else []
    familiar = [column for column in columns if set(cells[column]) <= set(known)]
    # A class among one-hot columns may be called `tag` or `y`.
    is_sure = len(columns) == 1 and table.headed(words.LABEL, columns)
    hot = columns if is_one_hot else [] if is_sure else one_hot(table, free, 0.67 if columns[1:] else 1)
    if hot and set(columns) <= set(hot):
        return hot
    if chosen := next((one for one in (alike, columns, familiar) if len(one) == 1), None):
        return chosen
    names = table.names(one for one in columns if one not in hot)
    if hot:
        names.append(ONE_HOT)
    cause = "could have its labels in the columns"
    choice = option("label_column", *names)
    raise FedgenError(f"{table.origin} {cause} {table.describe(columns)}; set {choice} to choose.")


def _not_coordinates(table: Table, free: Sequence[int]) -> list[int]:
    """`y` is a label only where no column `x` is left over."""
    has_x = any(re.search(r"(?i)(?<![a-z])x$", table.headings[column]) for column in free)
    return [column for column in free if not (has_x and heading(table.headings[column]) in ("x", "y"))]
