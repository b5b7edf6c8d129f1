"""Which of the tables in a folder give its labels, and whether they or the class folders do."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedgen.data.faults import Unreadable, brief, option
from fedgen.data.listing import Request
from fedgen.data.names import identity, in_order
from fedgen.data.pixels.filetypes import has_suffix, is_image_name, stem
from fedgen.data.readers.ambiguity import are_parts
from fedgen.data.readers.files import File
from fedgen.data.readers.layout import Layout, Place, folders_of, split_within
from fedgen.data.readers.records import Record
from fedgen.data.readers.tables import columns
from fedgen.data.readers.tables.cells import DELIMITED, TYPED
from fedgen.data.readers.tables.lookup import Lookup
from fedgen.data.readers.tables.rows import LabelTable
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
        self.warnings: list[str] = []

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
                    if kind is DELIMITED and _LABEL_LIKE.search(file.name) and not self.stated:
                        self.warnings.append(f"Warning: the folders are taken as the classes, since {error}")
                else:
                    if not rivalled or self._beats_folders(table):
                        tables.append(table)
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
        for text in self.warnings:
            self.request.note(text)
        return [], []

    def _may_be_table(self, file: File) -> bool:
        folders = map(identity, folders_of(file.name)[len(self.layout.wrapper) :])
        in_a_class = self.plausible and not self.classes.isdisjoint(folders)
        is_excluded = self.request.settings.excludes(file.name)
        return not (in_a_class or is_excluded or re.search("submission|predict|readme|licen[cs]e", file.base))

    def _open(self, file: File) -> LabelTable:
        lookup = Lookup(self.path, file.name[: file.name.rfind("/") + 1], lambda: self.files)
        table = LabelTable(file, f"{self.path}/{file.name}", lookup, self.request)
        # In a list of the classes, `0 tench` does not mean the image `0.jpg`.
        spare = len(table.found) + len(table.others) - len(self.classes)
        is_sure = not (self.classes and self.plausible) or any(map(is_image_name, table.table.lines[0].cells))
        if not ((table.found and (spare > 0 or is_sure)) or (table.marked and spare > 1)):
            raise FedgenError(f"{table.origin} names no image beside it; give a table of files and labels.")
        return table

    def _looks_like_labels(self, file: File) -> bool:
        """By its name, and because it speaks of the images and not of the folders."""
        if not self.stated and _LABEL_LIKE.search(file.name):
            with suppress(Unreadable):
                said = set(re.findall(r"[\w-]+(?![\w/\\-])", file.fetch(2**22).decode("latin-1").lower()))
                stems = {stem(one.base) for one in self.files if is_image_name(one.base)}
                least = len(stems) / 2 if all(map(str.isdigit, said & stems)) else 1
                return not self.plausible or (len(said & stems) > least and not self.classes <= said)
        return False

    def _beats_folders(self, opened: LabelTable) -> bool:
        """Where either could be right, the folders win with a warning, except over a plain text table."""
        table = opened.table
        free = opened.table.besides(opened.file)
        places = (self.layout.places.get(folders_of(one[0].name), Place(None)) for one in opened.found)
        folders = [identity(place.label or "") for place in places]
        cells = [list(map(identity, table.values(column))) for column in opened.marked or free]
        own = [values for values in cells if set() < set(values) - {""} <= self.classes]
        if folders and self.classes.isdisjoint(folders):  # a split for scoring, without class folders
            return bool(own) and split_within(opened.name) in ("val", "test") and self._is_readable(opened)
        if (not folders and own) or folders in own or not opened.possible:
            return False
        if not (own or opened.marked or self.plausible):
            choice = option("label_column", *table.names(opened.possible))
            choice += f" to use them, or {self.layout.setting()}"
            raise FedgenError(f"{opened.origin} may hold labels; set {choice} not to.")
        labels = list(zip(*cells, strict=True))
        nested = len(set(folders)) > 1 and len(set(labels)) == len(set(zip(labels, folders, strict=True)))
        plain = opened.name.lower().endswith(DELIMITED) and self.path.is_dir()
        plain &= not self.layout.has_splits or columns.split_column(table, free) is not None
        undecided = nested and self.plausible and not (plain and self._is_readable(opened))
        undecided |= len(set(labels)) == 1 and not opened.others
        undecided = undecided and not (self.request.at_site and self._is_readable(opened))
        if opened.marked and not (own or self.stated or undecided):
            return True
        text = f"folders {brief(in_order(self.classes))} in {self.path} are taken as the classes, but"
        remedy = f"set {option('source', opened.origin)}" if self.path.is_dir() else "unpack the archive"
        start, fault = ("Warning: the", "gives other labels") if opened.marked else ("The", "may hold labels")
        self.warnings.append(f"{start} {text} {opened.name!r} {fault}; {remedy} to use it.")
        return False

    def _is_readable(self, table: LabelTable) -> bool:
        with suppress(FedgenError):
            return bool(table.records(replace(self.request, skipped=[]), self.classes))
        return False

    def _read(self, tables: list[LabelTable]) -> list[Record]:
        """One table, or one for each split."""
        tables.sort(key=lambda one: (split_within(one.name) != "train", -len(one.found)))
        names = [one.name for one in tables]
        splits = [split_within(one.name) for one in tables]
        images = [name for table in tables for name in {one[0].name for one in table.found}]
        if len(tables) > 1 and (len(set(splits) - {None}) < len(splits) or len(set(images)) < len(images)):
            choice = f"set {option('source', *(one.origin for one in tables))}"
            choice = choice if self.path.is_dir() else "unpack it"
            raise self._refusal(f"{self.path} holds several tables ({brief(names)}); {choice} to choose one.")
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
