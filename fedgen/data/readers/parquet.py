"""Tables with the images inside them, as Hugging Face publishes them: parquet, Arrow, and rows in Python."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from fedgen.data.faults import Unreadable, brief, option
from fedgen.data.listing import SPLITS, Request, Source, Split, Stored
from fedgen.data.readers.files import File
from fedgen.data.readers.layout import split_within
from fedgen.data.readers.records import Record, to_source
from fedgen.data.readers.tables import cells, columns, words
from fedgen.data.readers.tables.labels import labelled
from fedgen.data.readers.tables.table import Table, typed_table
from fedgen.errors import FedgenError

SHARD = re.compile(r"(?:^|[-_.])(?:part[-_.]?)?(\d+)(?:-of-(\d+)(?:-[0-9a-f]+)?)?(?=\.\w+$)")
_BINARY = re.compile("(struct<(.*, )?bytes: )?(large_)?binary")

Fetch = Callable[[str, int], Stored]


def read_parquet(origin: str, files: Sequence[File], request: Request) -> Source:
    """Nothing if the files hold no images."""
    records = list[Record]()
    declared = set()
    splits = _by_split(files, origin)
    if unsplit := [one.name for one in files if one not in splits]:
        request.note(f"Warning: leaving out {brief(unsplit)} in {origin}, whose split is not known.")
    for file, split in splits.items():
        name = origin if origin.endswith(file.name) else f"{origin}/{file.name}"
        with cells.open_columns(file, name) as (schema, _):
            classes = {}
        if not (images := [one.name for one in schema if _BINARY.match(str(one.type))]):
            return {}
        with suppress(TypeError, KeyError, ValueError):
            features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
            classes = {key: list(map(str, one["names"])) for key, one in features.items() if "names" in one}
        table = typed_table(name, *cells.read_rows(file, name), classes)
        # Only training needs people, and a test split may lack the column of labels.
        scoring = split != "train" and "train" in splits.values()
        free = [column for column in table.besides() if table.headings[column] not in images]
        need_labels = request.need_labels and bool(not scoring or columns.possible_labels(table, free))
        own = replace(request, for_training=request.for_training and not scoring, need_labels=need_labels)
        records += read_rows(
            table, images, _Images(file, name, len(table.lines)).fetch, f"{Path(name).name}#", own, split
        )
        declared |= {tuple(table.declared)} if table.declared else set()
    if len(declared) > 1:
        raise FedgenError(f"The files of {origin} list different classes; give each data set its own folder.")
    return to_source(records, origin, request, min(declared, default=None))


def read_rows(
    table: Table, images: list[str], fetch: Fetch, prefix: str, request: Request, split: Split | None
) -> list[Record]:
    """`images` head the columns that hold some. A row without a path is named by `prefix` and its number."""
    choice = [column for column in table.besides() if table.headings[column] in images]
    stated = columns.stated(table, request.settings, "file_column")
    if stated is None:
        choice = table.headed(words.FILE, choice) or choice
    else:
        choice = [column for column in choice if column == stated]
    if len(choice) != 1:
        remedy = f"set {option('file_column', *images)} to choose" if images else "add one"
        raise FedgenError(f"{table.origin} does not have exactly one column of images; {remedy}.")
    key = table.headings[choice[0]]
    paths = [path.replace("\\", "/") for path in table.column(choice[0])]
    names = [path or f"{prefix}{row}" for row, path in enumerate(paths, 1)]
    rows = [Record(name, [partial(fetch, key, at)], None, split) for at, name in enumerate(names)]
    return [replace(one, split=split or one.split) for one in labelled(table, choice[0], rows, request)]


def _by_split(files: Sequence[File], origin: str) -> dict[File, Split | None]:
    """The shards in order, and the split that each one's name gives."""
    groups: dict[Split | None, dict[str, list[File]]] = defaultdict(lambda: defaultdict(list))
    for file in files:
        folder = file.name[: file.name.rfind("/") + 1]
        name = SHARD.sub("", file.base)
        split = split_within(name) or split_within(folder)
        groups[split][folder if split and not split_within(name) else folder + name].append(file)
    if "train" in groups:
        groups.pop(None, None)
    for shards, *others in (sets.values() for sets in groups.values()):
        if others:
            names = f"({shards[0].name} and {others[0][0].name})"
            raise FedgenError(f"{origin} holds more than one data set {names}; name one of them.")
        shard = not origin.endswith(shards[0].name) and SHARD.search(shards[0].base)
        if shard and shard[2] and int(shard[2]) != len(shards):
            cause = f"is one of {int(shard[2]):,} parts, but its folder has {len(shards):,}"
            raise FedgenError(f"{shards[0].name} in {origin} {cause}; download the split again.")
    return {file: split for split in (None, *SPLITS) for shards in groups[split].values() for file in shards}


class _Images:
    """Fetches rows in rising order, with one batch in memory at a time."""

    def __init__(self, file: File, origin: str, count: int) -> None:
        self._file, self._origin, self._count = file, origin, count
        self._next = 2**63
        self._cells: Iterator[Any] = iter(())

    def fetch(self, column: str, row: int) -> bytes:
        if row < self._next:
            self._cells = self._read(column)
            self._next = 0
        cell = next(islice(self._cells, row - self._next, None))
        self._next = row + 1
        if self._next == self._count:
            self._cells = iter(())
        if (content := cell["bytes"] if isinstance(cell, dict) else cell) is None:
            raise Unreadable("holds no image", "save the data set with its images embedded")
        return content

    def _read(self, column: str) -> Iterator[Any]:
        with cells.open_columns(self._file, self._origin) as (_, batches):
            yield from (cell for batch in batches([column]) for cell in batch.column(column).to_pylist())
