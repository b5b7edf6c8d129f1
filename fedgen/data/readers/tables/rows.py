"""A table that names image files: which file each row means."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

from fedgen.config.pattern import compile_pattern
from fedgen.data.faults import option
from fedgen.data.listing import Request
from fedgen.data.names import identity
from fedgen.data.readers.files import File
from fedgen.data.readers.layout import folders_of, literal, split_named, split_within, splits_of_paths
from fedgen.data.readers.records import Record, fields_of, images_in
from fedgen.data.readers.tables import columns, labels
from fedgen.data.readers.tables.cells import Line
from fedgen.data.readers.tables.lookup import Lookup
from fedgen.data.readers.tables.table import is_remark, open_table


class LabelTable:
    """`table` has the lines that name images in its column `file`; `found` has the files that each may mean.

    Of the `possible` label columns, a setting, a heading or the table's shape has `marked` some.
    """

    def __init__(self, file: File, origin: str, lookup: Lookup, request: Request) -> None:
        self.name = file.name
        self.origin = origin
        settings = request.settings
        stated = [settings.label_column, settings.site_column, settings.file_column]
        stated += [settings.group] if settings.has_people else []
        table = open_table(file, origin, lookup, list(filter(None, stated)))
        label, site = (columns.stated(table, settings, key, False) for key in ("label_column", "site_column"))
        file_column = columns.stated(table, settings, "file_column")
        free = table.besides(label, site)
        self.file = columns.file_column(table, lookup, free) if file_column is None else file_column
        found = lookup.find_all(table.column(self.file))
        self.others = [line for line, files in zip(table.lines, found, strict=True) if not files]
        if split := split_within(file.name):  # `1.jpg` in `test.csv` is `test/1.jpg`, not `train/1.jpg`
            found = [[one for one in files if split_within(one.name) == split] or files for files in found]
        found = [[one for one in files if fields_of(one.name, request) is not None] for files in found]
        found = [_by_label(one, table.lines[at]) if one[1:] else one for at, one in enumerate(found)]
        self.unfit = sum(not files for files in found) - len(self.others)
        self.table = table = replace(table, lines=list(compress(table.lines, found)) or self.others)
        self.found = list(filter(None, found))
        free = table.besides(self.file)
        self.possible = self.marked = [] if label is None else [label]
        if settings.label_column in (None, columns.ONE_HOT):
            self.possible = columns.possible_labels(table, free)
            is_pair = len(free) == 1 and not table.header
            sure = is_pair or columns.headed_labels(table, free)
            self.marked = self.possible if sure else columns.one_hot(table, free)

    @classmethod
    def within(cls, path: Path, files: Sequence[File], file: File, request: Request) -> "LabelTable":
        lookup = Lookup(path, file.name[: file.name.rfind("/") + 1], lambda: files)
        return cls(file, f"{path}/{file.name}", lookup, request)

    def records(self, request: Request, known: Collection[str] = ()) -> list[Record]:
        """Each image once, in the table's order. Labels for scoring are among the `known` ones."""
        table = self.table
        rows = self.table.lines if self.found else []
        values = [set(table.column(index)) for index in table.besides()] if self.others else []
        if missing := [line for line in self.others if not is_remark(line, self.file, rows, values)]:
            count = f"(missing: {len(missing):,} of {len(missing) + len(rows):,} files)"
            name = missing[0].cell(self.file)
            cause = f"{name[:200]!r}, which is not there" if name else "no file"
            raise table.error(missing[0], f"names {cause} {count}; correct or remove those rows")
        for line, files in zip(rows, self.found, strict=True):
            if len(files) > 1:
                names = sorted(file.name for file in files)
                patterns = (re.sub(r"[^/]*?(\.\w+)?$", r"*\1", literal(name), count=1) for name in names)
                cause = f"names {line.cell(self.file)!r}, which could be {names[0]} or {names[1]}"
                whole = [one for one in patterns if all(_has(row, one) for row in self.found)]
                choice = f", or set {option('pattern', *whole)} to choose" if whole else ""
                raise table.error(line, f"{cause}; give its path{choice}")
            if table.header and (extra := list(filter(None, line.cells[len(table.header) :]))):
                remedy = "give each column a heading, and put quotes around cells that hold the separator"
                raise table.error(line, f"has more cells than the header ({extra[0][:60]!r}); {remedy}")
        if self.unfit:
            share = f"{self.unfit:,} of the {self.unfit + len(rows):,} rows in {self.origin}"
            request.note(f"Warning: leaving out {share}, whose files data.pattern does not fit.")
        files = [one[0] for one in self.found]
        are_classes = any(any(map(split_named, set(table.values(column)))) for column in self.marked)
        splits = splits_of_paths(["" if are_classes else one.name for one in files])
        stated = [name.replace("\\", "/") for name in table.column(self.file)]
        names = [one.name for one in files] if request.at_site else stated
        records = list(map(Record, names, map(images_in, files), files, splits))
        return labels.labelled(table, self.file, records, request, known)


def _by_label(files: list[File], line: Line) -> list[File]:
    """Of namesakes, those in a folder that the row names, as it does its class."""
    fits = [len({*map(identity, line.cells)} & {*map(identity, folders_of(one.name))}) for one in files]
    return [one for one, fit in zip(files, fits, strict=True) if fit == max(fits)]


def _has(files: list[File], pattern: str) -> bool:
    return any(compile_pattern(pattern).fullmatch(one.name) for one in files)
