"""Which of the tables in a folder give its labels, and whether the class folders agree."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path

from fedgen.data.faults import Unreadable, brief, option
from fedgen.data.listing import Request
from fedgen.data.names import identity, in_order
from fedgen.data.pixels.filetypes import has_suffix, is_image_name, stem
from fedgen.data.readers.ambiguity import are_parts
from fedgen.data.readers.files import File
from fedgen.data.readers.layout import Layout, Place, folders_of, split_within
from fedgen.data.readers.records import Record
from fedgen.data.readers.tables.cells import DELIMITED, TYPED
from fedgen.data.readers.tables.columns import split_column, split_flags
from fedgen.data.readers.tables.rows import LabelTable
from fedgen.data.readers.tables.words import answer
from fedgen.errors import FedgenError

_OTHERS = (".txt", ".lst", ".json", ".xml", ".mat")  # and files without a suffix
_MOST_FILES = 20
_LABEL_LIKE = re.compile("label|ground.?truth|annot|diagnos|metadata", re.IGNORECASE)


class LabelSource:
    """`classes` are those that the folders would give. They are `plausible` unless named as mere parts."""

    def __init__(self, path: Path, files: Sequence[File], layout: Layout, request: Request) -> None:
        self.path = path
        self.files = files
        self.layout = layout
        self.request = request
        stated = set(map(identity, request.settings.classes or ()))
        self.classes = layout.classes if len(layout.classes) > 1 or layout.classes & stated else set()
        self.stated = set() < self.classes <= stated
        self.plausible = self.stated or not are_parts(self.classes)

    def from_tables(self, others: Sequence[Record]) -> tuple[list[Record], list[str]]:
        """The rows and names of the first kind of table that has labels; none if the folders have them."""
        files = [one.file for one in others if one.file and self._may_be_table(one.file)]
        files.sort(key=lambda one: one.name.count("/"))
        doubts = []
        settings = self.request.settings
        rivalled = self.classes and not (settings.label_column or settings.site_column)
        for kind in (DELIMITED, TYPED, _OTHERS):
            chosen = [one for one in files if (one.base if has_suffix(one.base) else ".txt").endswith(kind)]
            tables = []
            failed = {}
            for file in chosen[:_MOST_FILES]:
                try:
                    table = self._open(file)
                except FedgenError as error:
                    failed[split := split_within(file.name)] = error
                    is_needed = kind is not _OTHERS and (not rivalled or bool(split and not self.plausible))
                    if is_needed or self._looks_like_labels(file):
                        doubts.append(error)
                else:
                    tables += [table] if not rivalled or self._replaces_folders(table) else []
            unmarked = [one for one in tables if one.possible or kind is not _OTHERS]
            if tables := [one for one in tables if one.marked] or unmarked:
                if splits := {split_within(one.name) for one in tables} - {None}:
                    for split in failed.keys() - {None, *splits}:
                        if split == "train" and not rivalled:
                            raise failed[split]
                        self.request.note(f"Warning: the {split} table is left out, since {failed[split]}")
                return self._read(tables), [one.name for one in tables]
        if doubts:
            raise self._refusal(doubts[0])
        return [], []

    def _may_be_table(self, file: File) -> bool:
        folders = map(identity, folders_of(file.name)[len(self.layout.wrapper) :])
        in_a_class = self.plausible and not self.classes.isdisjoint(folders)
        is_excluded = self.request.settings.excludes(file.name)
        return not (in_a_class or is_excluded or re.search("submission|predict|readme|licen[cs]e", file.base))

    def _open(self, file: File) -> LabelTable:
        table = LabelTable.within(self.path, self.files, file, self.request)
        # In a list of the classes, `0 tench` does not mean the image `0.jpg`.
        spare = len(table.found) + len(table.others) - len(self.classes)
        is_sure = not (self.classes and self.plausible) or any(map(is_image_name, table.table.lines[0].cells))
        if not ((table.found and (spare > 0 or is_sure)) or (table.marked and spare > 1)):
            raise FedgenError(f"{table.origin} names no image beside it; give a table of files and labels.")
        return table

    def _looks_like_labels(self, file: File) -> bool:
        """By its name, and because it speaks of the images. Another format may just repeat the folders."""
        if not self.stated and _LABEL_LIKE.search(file.name):
            with suppress(Unreadable):
                said = set(re.findall(r"[\w-]+(?![\w/\\-])", file.fetch(2**22).decode("latin-1").lower()))
                stems = {stem(one.base) for one in self.files if is_image_name(one.base)}
                least = len(stems) / 2 if all(map(str.isdigit, said & stems)) else 1
                repeats = self.classes <= said and not file.base.endswith(DELIMITED)
                return not self.plausible or (len(said & stems) > least and not repeats)
        return False

    def _replaces_folders(self, opened: LabelTable) -> bool:
        """The folders are classes too if a column has their names or divides them. Then both must agree."""
        table = opened.table
        places = (self.layout.places.get(folders_of(one[0].name), Place(None)) for one in opened.found)
        folders = [identity(place.label or "") for place in places]
        free = opened.marked or table.besides(opened.file)
        columns = {at: list(map(identity, table.values(at))) for at in free}
        names = list(map(identity, table.names(free)))
        if is_one_hot := len(opened.marked) > 1 and not self.classes.isdisjoint(names):
            rows = (map(answer, row) for row in zip(*columns.values(), strict=True))
            columns = {free[0]: ["|".join(compress(names, row)) for row in rows]}
        own = [at for at, row in columns.items() if 2 * sum(one in self.classes for one in row) > len(row)]
        if folders and self.classes.isdisjoint(folders):  # a split for scoring, without class folders
            return bool(own) and split_within(opened.name) in ("val", "test")
        others = table.besides(opened.file)
        adds_splits = split_flags(table, others) or split_column(table, others) is not None
        if (own and not folders) or folders in columns.values() or not opened.possible:
            return bool(folders and opened.marked and adds_splits and not self.layout.has_splits)
        labels = list(zip(*columns.values(), strict=True))
        values = set().union(*labels)
        kinds, pairs = len(set(labels)), len(set(zip(labels, folders, strict=False)))
        # At a site, a table is not refused for a pattern that one record could make or break.
        divides = self.plausible and not self.request.at_site and kinds == pairs >= len(set(folders))
        is_numbering = opened.marked and divides and kinds == len(set(folders)) > 1 and not own
        if is_numbering and any(all(map(str.isdecimal, side)) for side in (values, folders)):
            return bool(adds_splits) or not all(map(str.isdecimal, values))
        if self.plausible and not (own or opened.marked):
            return False
        if opened.marked and not (divides or self.stated or values & self.classes):
            return True
        names = ["one-hot"] if is_one_hot or opened.marked[2:] else table.names(own or opened.possible)
        differing = f" for {sum(map(str.__ne__, columns[own[0]], folders)):,} of its images" if own else ""
        cause = f"may hold other labels than the folders {brief(in_order(self.classes))}{differing}"
        choice = f"{option('label_column', *names)} to use it, or {self.layout.setting()} for the folders"
        raise FedgenError(f"{opened.origin} {cause}; set {choice}.")

    def _read(self, tables: list[LabelTable]) -> list[Record]:
        """One table, or one for each split."""
        tables.sort(key=lambda one: (split_within(one.name) != "train", -len(one.found)))
        names = [one.name for one in tables]
        splits = [split_within(one.name) for one in tables]
        images = [name for table in tables for name in {one[0].name for one in table.found}]
        if len(tables) > 1 and (len(set(splits) - {None}) < len(splits) or len(set(images)) < len(images)):
            choice = option("pattern", *(f"!{name}" for name in reversed(names)))
            raise self._refusal(
                f"{self.path} holds several tables ({brief(names)}); set {choice} to drop one."
            )
        if self.request.need_people and (level := self.request.settings.folder_level):
            cause = f"data.group={level} is a folder level, but the labels come from {tables[0].origin}"
            raise FedgenError(f"{cause}; name a column of that table, or put {{group}} in data.pattern.")
        if len(tables) == 1 and not (self.classes and self.layout.has_splits):
            splits = [None]
        try:
            parts = zip([one.records(self.request, self.classes) for one in tables], splits, strict=True)
        except FedgenError as error:
            raise self._refusal(error) from error
        rows = [replace(one, split=one.split or split) for part, split in parts for one in part]
        rather = self.plausible and any(one.split in (None, "train") for one in rows)
        folders = f" rather than its folders, which {self.layout.setting()} would read" if rather else ""
        self.request.note(f"Taking labels for {self.path} from {brief(names)}{folders}.")
        return rows

    def _refusal(self, error: object) -> FedgenError:
        folders = f", or set {self.layout.setting()} if the folders are the classes"
        return FedgenError(f"{str(error)[:-1]}{'' if are_parts(self.layout.classes) else folders}.")
