"""Finding out what a source is, and handing it to its reader."""

import difflib
import os
from dataclasses import replace
from pathlib import Path

from fedgen.data import cifar, folders, groups, idx, memory, npz, parquet, rivals, tables, tabular, tree
from fedgen.data.dicom.frames import Faulty, records
from fedgen.data.faults import brief, reading
from fedgen.data.listing import Request, Source
from fedgen.data.named import NAMED, read_named
from fedgen.data.names import identity
from fedgen.errors import FedgenError
from fedgen.progress import Notice


def is_named(given: object) -> bool:
    return isinstance(given, str) and given in NAMED


def list_source(given: object, request: Request, role: str = "the data given") -> Source:
    """`given` is a data set's name, a path, or data in memory, which messages call `role`."""
    if is_named(given):
        source = read_named(str(given), request.progress)
    elif isinstance(given, str | os.PathLike):
        source = _read_path(_existing(os.fspath(given)), request)
    else:
        source = memory.read(given, role)
    splits = {split: listing for split, listing in source.splits.items() if len(listing)}
    return replace(source, splits=splits)


def _read_path(path: Path, request: Request) -> Source:
    if path.is_dir():
        return _read_folder(path, request)
    name = path.name.lower()
    if name.endswith(".npz"):
        return npz.read_source(path, request.need_labels, request.settings.group)
    if name.endswith(".zip"):
        return _read_zip(path, request)
    if name.endswith((".tar", ".tar.gz", ".tgz")):
        return cifar.read_tarball(path)
    if path.suffix.lower() in tables.SUFFIXES:
        return tabular.read_table(path, request)
    if files := parquet.find(path):
        return tabular.read_parquet(path, files, request)
    folders.refuse_uncut(path.name, str(path))
    file = tree.on_disk(path.name, path)
    if not (file.is_image() and (images := records(file))):
        raise FedgenError(
            f"{path} is not a kind of source that fedgen reads; give a folder, a zip, a label table, "
            "or an .npz or parquet file."
        )
    if isinstance(images[0], Faulty):
        raise FedgenError(f"{path} {images[0].cause}; {images[0].remedy}.")
    if request.need_labels:
        raise FedgenError(f"{path} is one file without a label; give class folders or a label table.")
    return Source({"train": folders.list_files(images, None, str(path), request)})


def _read_folder(path: Path, request: Request) -> Source:
    if packed := idx.read_folder(path, request.need_labels) or cifar.read_folder(path):
        return packed
    contents = folders.sort_out(path, tree.walk(path, request.progress), request.settings)
    if not _labelled_by_folders(contents, request):
        if files := parquet.find(path):
            return tabular.read_parquet(path, files, request)
        if table := _label_table(contents, request):
            request.progress(Notice(f"Taking the labels of {path} from {table!r}."))
            return _read_table_within(path, table, request)
    elif request.need_labels and (table := rivals.table_over_folders(contents, request)):
        return _read_table_within(path, table, request)
    return folders.read_contents(contents, request)


def _read_table_within(folder: Path, table: str, request: Request) -> Source:
    """A number that was meant as a folder level must not be taken for a column."""
    if request.need_people and groups.folder_level(request.settings.group):
        raise FedgenError(
            f"data.group={request.settings.group} is a folder level, but the labels of {folder} come from "
            f"{table!r}; name a column of that table, or list the class folders in data.classes."
        )
    return tabular.read_table(folder / table, request)


def _read_zip(path: Path, request: Request) -> Source:
    contents = folders.sort_out(path, tree.unzip(path, request), request.settings)
    if not _labelled_by_folders(contents, request) and (table := _label_table(contents, request)):
        raise FedgenError(f"{path} keeps its labels in {table!r}; unpack the zip and give that table.")
    if request.need_labels:
        rivals.warn_of_zipped_tables(contents, request)
    return folders.read_contents(contents, request)


def _labelled_by_folders(contents: folders.Contents, request: Request) -> bool:
    """A lone folder such as `images` is no class, unless the settings say that it is."""
    settings, labels = request.settings, contents.layout.labels()
    if settings.label_column or settings.site_column:
        return False
    return len(labels) > 1 or not labels.isdisjoint(map(identity, settings.classes or ()))


def _label_table(contents: folders.Contents, request: Request) -> str | None:
    found = contents.tables()
    if not (request.need_labels and contents.images and found):
        return None
    if len(found) > 1:
        raise FedgenError(
            f"{contents.path} holds several tables ({brief(found)}); give the label table itself."
        )
    return found[0]


def _existing(source: str) -> Path:
    try:
        path = Path(source).expanduser()
    except RuntimeError:
        path = Path(source)
    with reading(path):
        if path.exists():
            return path
    if path.suffix or path.name != source:
        raise FedgenError(f"{source} does not exist; check the path.")
    if nearest := difflib.get_close_matches(source.lower(), NAMED, n=1):
        raise FedgenError(f"There is no data set or path named {source!r}; did you mean {nearest[0]!r}?")
    raise FedgenError(
        f"There is no data set or path named {source!r}; give a path or one of {', '.join(NAMED)}."
    )
