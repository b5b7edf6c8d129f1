"""Finding out what a source is, and handing it to its reader."""

import difflib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fedgen.data.faults import reading
from fedgen.data.listing import Request, Source
from fedgen.data.pixels import filetypes
from fedgen.data.readers import binary, files, folders, memory, named, npz, parquet, records
from fedgen.data.readers.class_names import name_numbers
from fedgen.data.readers.tables import cells
from fedgen.data.readers.tables.lookup import Lookup
from fedgen.data.readers.tables.rows import LabelTable
from fedgen.data.renaming import renamed, with_old_names
from fedgen.errors import FedgenError


def is_named(given: object) -> bool:
    return isinstance(given, str) and given in named.NAMED


def list_source(given: object, request: Request, role: str = "the data given") -> Source:
    """`given` is a data set's name, a path, or data in memory, which messages call `role`."""
    if request.need_labels and request.settings.label_column and request.settings.has_field("class"):
        raise FedgenError("Both data.label_column and {class} in data.pattern give the labels; keep one.")
    as_it_is = with_old_names(request)
    if is_named(given):
        source = named.read_named(str(given), as_it_is)
    elif isinstance(given, str | os.PathLike):
        source = _read_path(_existing(os.fspath(given)), as_it_is)
    else:
        source = memory.read(given, role, as_it_is)
    return {split: listing for split, listing in renamed(source, request).items() if len(listing.images)}


def _read_path(path: Path, request: Request) -> Source:
    file = files.on_disk(path.name, path)
    if path.is_dir() or file.base.endswith((".zip", *files.TARS)):
        lister = files.walk if path.is_dir() else files.unzip if file.base.endswith(".zip") else files.untar
        return _read_files(path, lister(path, request), request)
    if file.base.endswith(".npz"):
        return npz.read_source(path, request)
    if file.base.endswith(cells.PARQUET) and (source := parquet.read_parquet(str(path), [file], request)):
        return source
    if problem := filetypes.unsupported(path.name):
        raise problem.of(path)
    if file.is_image() and request.need_labels:
        raise FedgenError(f"{path} is one file without a label; give class folders or a label table.")
    if file.is_image():
        return records.to_source([records.Record(path.name, records.images_in(file))], str(path), request)
    if filetypes.has_suffix(path.name) and not file.base.endswith(cells.SUFFIXES):
        remedy = "give a folder, a zip or tar archive, a label table, or an .npz or parquet file"
        raise FedgenError(f"{path} is not a kind of source that fedgen reads; {remedy}.")
    lookup = Lookup(path.parent, "", lambda: files.walk(path.parent, None, lambda _: suppress(OSError)))
    records.apply_pattern(rows := LabelTable(file, str(path), lookup, request).records(request), request)
    beside = [files.on_disk(one.name, one) for one in path.parent.iterdir() if one != path]
    name_numbers(rows, beside, path.parent, request)
    return records.to_source(rows, str(path), request)


def _read_files(path: Path, listed: Sequence[files.File], request: Request) -> Source:
    tables = [one for one in listed if one.base.endswith(cells.PARQUET) and one.base[:6] != "cache-"]
    # A few parquet files among many images are notes on those.
    names = (one.name for one in listed)
    is_published = any(parquet.SHARD.search(one.base) for one in tables)
    is_main = tables and (is_published or len([*filter(filetypes.is_image_name, names)]) <= len(tables))
    source = binary.read_idx(path, listed, request) or binary.read_cifar(path, listed)
    source = source or npz.read_loose(path, listed, request)
    source = source or (parquet.read_parquet(str(path), tables, request) if is_main else {})
    return source or folders.read_images(path, listed, request)


def _existing(source: str) -> Path:
    with reading(path := Path(os.path.expanduser(source))):  # noqa: PTH111 (Path's raises on `~name`)
        if path.exists():
            return path
    if path.suffix or path.name != source:
        raise FedgenError(f"{source} does not exist; check the path.")
    nearest = difflib.get_close_matches(source.lower(), named.NAMED, n=1)
    others = f"give a path or one of {', '.join(named.NAMED)}."
    remedy = f"did you mean {nearest[0]!r}?" if nearest else others
    raise FedgenError(f"There is no data set or path named {source!r}; {remedy}")
