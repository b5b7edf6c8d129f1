"""Parquet files with the images inside, as Hugging Face publishes them. pyarrow is imported on first use."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedgen.data.faults import damaged, reading
from fedgen.data.listing import Split
from fedgen.data.tables import words
from fedgen.data.tables.disk import is_hidden, is_image_name
from fedgen.errors import FedgenError

_SUFFIXES = (".parquet", ".parq", ".pq")
_DEEPEST = 3
_SHARD = re.compile(r"(?:^|[-_.])(?:part[-_.]?)?(\d+)(?:-of-(\d+)(?:-[0-9a-f]+)?)?$")
_BATCH_ROWS = 64


@dataclass(frozen=True)
class Parquet:
    """The rows of one split. `classes` is the class list that the files state, and `labels` are names."""

    classes: tuple[str, ...] | None
    labels: list[str | None]
    sites: list[str] | None
    people: list[str | None]
    names: list[str]
    _columns: list[tuple[Path, str]]

    @property
    def count(self) -> int:
        return len(self.names)

    def images(self) -> Iterator[bytes]:
        """The encoded image of each row, read a batch at a time."""
        for path, column in self._columns:
            with _open(path) as file:
                batches = file.iter_batches(_BATCH_ROWS, columns=[column], use_threads=False)
                cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
                for row, cell in enumerate(cells, 1):
                    image = cell["bytes"] if isinstance(cell, dict) else cell
                    if image is None:
                        raise FedgenError(
                            f"{path}, row {row}, holds no image in the column {column!r}; "
                            "save the data set with its images embedded."
                        )
                    yield image


def find(path: Path) -> dict[Split | None, list[Path]]:
    """The parquet files at `path` by split, in order; None stands for files whose names give no split."""
    if path.is_file():
        return {_split([_unsharded(path)]): [path]} if path.suffix.lower() in _SUFFIXES else {}
    groups: dict[Split | None, dict[tuple[str, ...], list[Path]]] = defaultdict(dict)
    for file in _listing(path):
        parts = (*file.relative_to(path).parent.parts, _unsharded(file))
        split = _split(parts)
        in_split_folder = _split(parts[:-1]) is not None and _split(parts[-1:]) is None
        groups[split].setdefault(parts[:-1] if in_split_folder else parts, []).append(file)
    if "train" in groups:
        groups.pop(None, None)
    return {split: _shards(path, list(sets.values())) for split, sets in groups.items()}


def read(
    files: Sequence[Path],
    *,
    file_column: str | None,
    label_column: str | None,
    site_column: str | None,
    need_labels: bool,
    group: str | None = None,
    need_people: bool = False,
) -> Parquet:
    """Everything but the images. Without `need_labels`, absent or unclear labels are None."""
    parts = [
        _read_file(path, file_column, label_column, site_column, need_labels, group, need_people)
        for path in files
    ]
    for path, part in zip(files, parts, strict=True):
        if part.classes != parts[0].classes:
            raise FedgenError(
                f"{path} lists other classes than {files[0]}; keep each data set in its own folder."
            )
    return Parquet(
        parts[0].classes if parts else None,
        [label for part in parts for label in part.labels],
        None if site_column is None else [site for part in parts for site in part.sites or []],
        [person for part in parts for person in part.people],
        [name for part in parts for name in part.names],
        [column for part in parts for column in part._columns],
    )


def _listing(folder: Path) -> list[Path]:
    """The parquet files in a folder; none if it is a folder of images with some notes in parquet."""
    files, images = [], 0
    for parent, folders, names in os.walk(folder, followlinks=True):
        deepest = len(Path(parent).relative_to(folder).parts) >= _DEEPEST
        folders[:] = [] if deepest else [name for name in folders if not is_hidden(name)]
        visible = [name for name in names if not is_hidden(name)]
        files += [Path(parent, name) for name in visible if name.lower().endswith(_SUFFIXES)]
        images += sum(map(is_image_name, visible))
    published = any(_SHARD.search(file.stem) for file in files)
    return files if published or images <= len(files) else []


def _unsharded(file: Path) -> str:
    return _SHARD.sub("", file.stem)


def _split(parts: Sequence[str]) -> Split | None:
    """The split that the innermost of these names ends or begins with."""
    for part in reversed(parts):
        pieces = re.split(r"[-_. =]", part.lower())
        if split := words.SPLITS.get(pieces[-1]) or words.SPLITS.get(pieces[0]):
            return split
    return None


def _shards(folder: Path, sets: list[list[Path]]) -> list[Path]:
    if len(sets) > 1:
        first, second, *_ = sorted(min(files).relative_to(folder) for files in sets)
        raise FedgenError(
            f"{folder} holds more than one data set ({first} and {second}); name one file or one subfolder."
        )
    shards = {file: _SHARD.search(file.stem) for file in sets[0]}
    for file, shard in shards.items():
        if shard and shard[2] and int(shard[2]) != len(shards):
            raise FedgenError(
                f"{file} is one of {int(shard[2]):,} parts, but its folder has {len(shards):,}; "
                "download the split again into an empty folder."
            )
    numbers = {file: int(shard[1]) if shard else -1 for file, shard in shards.items()}
    return sorted(numbers, key=lambda file: (numbers[file], file))


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise FedgenError(f"Reading {path} needs pyarrow; install it with 'pip install pyarrow'.") from error
    with reading(path), path.open("rb") as stream:
        if stream.read(16) == b"version https://":
            raise FedgenError(f"{path} is only a Git LFS pointer; fetch the data with 'git lfs pull'.")
        try:
            yield pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        except MemoryError:
            raise
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise damaged(path) from error


def _read_file(
    path: Path,
    file_column: str | None,
    label_column: str | None,
    site_column: str | None,
    need_labels: bool,
    group: str | None,
    need_people: bool,
) -> Parquet:
    with _open(path) as file:
        schema, count = file.schema_arrow, file.metadata.num_rows
        image = _image_column(path, schema, file_column)
        site = None if site_column is None else _stated(path, schema, site_column, "data.site_column")
        label = None if label_column is None else _stated(path, schema, label_column, "data.label_column")
        person = _person_column(path, schema, group, need_people)
        try:
            label = label or _label_column(path, schema, taken=(image, site, person))
            classes, labels = _class_names(schema, label), _values(path, file, label, "label", need_labels)
        except FedgenError:
            if need_labels:
                raise
            classes, labels = None, [None] * count
        sites = None if site is None else list(map(str, _values(path, file, site, "site", True)))
        people = _people(path, file, person)
        paths = [None] * count
        if "path" in _members(schema.field(image).type):
            paths = file.read(columns=[f"{image}.path"]).flatten().column(0).to_pylist()
    names = [str(name or f"{path.name}#{row}").replace("\\", "/") for row, name in enumerate(paths, 1)]
    return Parquet(classes, labels, sites, people, names, [(path, image)])


def _stated(path: Path, schema: Any, name: str, setting: str) -> str:
    for form in (str, words.heading):
        if len(found := [column for column in schema.names if form(column) == form(name)]) == 1:
            return str(found[0])
    raise FedgenError(f"{path} has no column {name!r}; set {setting} to one of {words.brief(schema.names)}.")


def _person_column(path: Path, schema: Any, group: str | None, needed: bool) -> str | None:
    try:
        return None if group is None else _stated(path, schema, group, "data.group")
    except FedgenError:
        if needed:
            raise
        return None


def _people(path: Path, file: Any, column: str | None) -> list[str | None]:
    if column is None:
        return [None] * file.metadata.num_rows
    cells = file.read(columns=[column]).column(0).to_pylist()
    if any(isinstance(cell, list | dict) for cell in cells):
        raise FedgenError(
            f"The column {column!r} of {path} holds several values in a row; set data.group to one "
            "with a name or a number for each person."
        )
    return [None if cell is None else words.value(str(cell).strip()) for cell in cells]


def _only(path: Path, schema: Any, found: list[str], what: str, setting: str) -> str:
    if len(found) > 1:
        raise FedgenError(
            f"{path} could have its {what} in the columns {words.brief(found)}; choose one with {setting}."
        )
    if not found:
        raise FedgenError(
            f"{path} has no column of {what} (it has {words.brief(schema.names)}); "
            f"add one, or name one with {setting}."
        )
    return found[0]


def _members(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in kind} if str(kind).startswith("struct<") else {}


def _image_column(path: Path, schema: Any, stated: str | None) -> str:
    binary = [field.name for field in schema if _holds_bytes(_members(field.type).get("bytes", field.type))]
    if stated is None:
        named = [name for name in binary if words.FILE.fullmatch(words.heading(name))]
        return _only(path, schema, named or binary, "embedded images", "data.file_column")
    column = _stated(path, schema, stated, "data.file_column")
    if column not in binary:
        raise FedgenError(
            f"The column {column!r} of {path} holds no encoded images; set data.file_column to one that does."
        )
    return column


def _holds_bytes(kind: Any) -> bool:
    return str(kind) in ("binary", "large_binary", "binary_view")


def _label_column(path: Path, schema: Any, taken: tuple[str | None, ...]) -> str:
    free = {name: words.heading(name) for name in schema.names if name not in taken}
    first, second = ([name for name in free if rank.fullmatch(free[name])] for rank in words.LABEL_RANKS)
    typed = [name for name in free if _class_names(schema, name)]
    described = (words.NOT_LABEL, words.FILE, words.IDENTIFIER, words.SPLIT, re.compile(r"indexlevel\d+"))
    others = [name for name in free if not any(kind.fullmatch(free[name]) for kind in described)]
    found = [name for name in first if name in typed] or first or typed or second or others
    return _only(path, schema, found, "labels", "data.label_column")


def _class_names(schema: Any, column: str) -> tuple[str, ...] | None:
    """The names of a Hugging Face `ClassLabel`."""
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
    except (TypeError, KeyError, ValueError):
        return None
    return tuple(map(str, names)) if isinstance(names, list) and names else None


def _values(path: Path, file: Any, column: str, what: str, needed: bool) -> list[str | None]:
    cells = file.read(columns=[column]).column(0).to_pylist()
    classes = _class_names(file.schema_arrow, column)
    values = [
        _value(cell, classes, f"{path}, row {row}, has the {what}") for row, cell in enumerate(cells, 1)
    ]
    if needed and None in values:
        first = values.index(None)
        raise FedgenError(
            f"{path}, row {first + 1}, has no {what} ({cells[first]!r} in the column {column!r}; "
            f"rows without one: {values.count(None):,}); fill or remove those rows."
        )
    if what == "label" and not classes and (several := words.several_labels(filter(None, values))):
        raise FedgenError(
            f"{path}, row {values.index(several) + 1}, has the labels {several!r}; {words.ONE_CLASS}."
        )
    return values


def _value(cell: Any, classes: tuple[str, ...] | None, lead: str) -> str | None:
    if isinstance(cell, list) and len(cell) < 2:
        cell = cell[0] if cell else None
    if isinstance(cell, list):
        raise FedgenError(f"{lead}s {str(cell)[:60]}; {words.ONE_CLASS}.")
    if isinstance(cell, dict | bytes):
        raise FedgenError(f"{lead} {str(cell)[:60]}; store a name or a whole number.")
    if cell is None or cell == -1 or cell != cell:
        return None
    if isinstance(cell, str):
        return cell.strip() or None
    if classes is None:
        return words.whole(str(cell))
    if cell not in range(len(classes)):
        raise FedgenError(f"{lead} {cell}, but names {len(classes):,} classes; number them from 0.")
    return classes[int(cell)]
