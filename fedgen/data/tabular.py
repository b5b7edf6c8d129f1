"""Label tables and parquet files as listings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedgen.data import parquet, tables
from fedgen.data.classes import from_names
from fedgen.data.folders import list_files
from fedgen.data.images import Skipped
from fedgen.data.listing import SPLITS, Listing, Request, Singles, Source, Split
from fedgen.data.tree import on_disk
from fedgen.errors import FedgenError


def read_table(path: Path, request: Request) -> Source:
    rows = tables.read_table(path, **_columns(request), need_labels=request.need_labels)
    splits: dict[Split, Listing] = {}
    for split in SPLITS:
        # Without labels the splits do not matter, and results should follow the table's order.
        chosen = [row for row in rows if ((request.need_labels and row.split) or "train") == split]
        labels = [str(row.label) for row in chosen] if request.need_labels else None
        listing = list_files([on_disk(row.name, row.file) for row in chosen], labels, str(path))
        splits[split] = replace(listing, sites=[row.site for row in chosen])
    return Source(splits)


def read_parquet(path: Path, files: Mapping[Split | None, list[Path]], request: Request) -> Source:
    """`files` is what `parquet.find` found in `path`."""
    splits: dict[Split, Listing] = {}
    skipped: list[Skipped] = []
    for split in SPLITS:
        if not (chosen := [file for key in files if (key or "train") == split for file in files[key]]):
            continue
        try:
            splits[split] = _parquet_listing(path, chosen, request)
        except FedgenError:
            # Published data sets often withhold the labels of their test split.
            bare = parquet.read(chosen, **_columns(request), need_labels=False)
            if not splits or any(bare.labels):
                raise
            skipped += [Skipped(name, f"is in a {split} split without labels") for name in bare.names]
    return Source(splits, tuple(skipped))


def _parquet_listing(path: Path, files: Sequence[Path], request: Request) -> Listing:
    found = parquet.read(files, **_columns(request), need_labels=request.need_labels)
    labels = (
        from_names(list(map(str, found.labels)), str(path), found.classes) if request.need_labels else None
    )
    return Listing(str(path), Singles(found.count, found.images), labels, found.names, sites=found.sites)


def _columns(request: Request) -> dict[str, Any]:
    return request.settings.model_dump(include={"file_column", "label_column", "site_column"})
