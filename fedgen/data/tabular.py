"""Label tables and parquet files as listings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedgen.data import groups, parquet, tables
from fedgen.data.classes import from_names
from fedgen.data.dicom.frames import records
from fedgen.data.faults import brief
from fedgen.data.folders import list_files, note_frames
from fedgen.data.images import Skipped
from fedgen.data.listing import SPLITS, Listing, Request, Singles, Source, Split
from fedgen.data.tree import on_disk
from fedgen.errors import FedgenError
from fedgen.formatting import counted
from fedgen.progress import Notice


def read_table(path: Path, request: Request) -> Source:
    by_tag = groups.is_patient_id(request.settings.group)
    rows = tables.read_table(
        path,
        **_columns(request),
        need_labels=request.need_labels,
        group=request.settings.group,
        need_people=request.need_people and not by_tag,
    )
    found = [records(on_disk(row.name, row.file), row.file.name) for row in rows]
    if others := [row.name for row, images in zip(rows, found, strict=True) if not images]:
        ignored = counted(len(others), "file")
        request.progress(Notice(f"Ignoring {ignored} in {path} besides images: {brief(others)}."))
    listed = [(row, image) for row, images in zip(rows, found, strict=True) for image in images]
    splits: dict[Split, Listing] = {}
    for split in SPLITS:
        # Without labels the splits do not matter, and results should follow the table's order.
        pairs = [pair for pair in listed if ((request.need_labels and pair[0].split) or "train") == split]
        chosen, images = [row for row, _ in pairs], [image for _, image in pairs]
        labels = [str(row.label) for row in chosen] if request.need_labels else None
        listing = list_files(images, labels, str(path), request)
        if split == "train":
            note_frames(images, str(path), request)
        if any(row.person is not None for row in chosen):
            listing = replace(listing, people=[groups.person(row.person) for row in chosen])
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
            splits[split] = _parquet_listing(path, chosen, request, request.need_people and split == "train")
        except FedgenError:
            # Published data sets often withhold the labels of their test split.
            bare = parquet.read(chosen, **_columns(request), need_labels=False)
            if not splits or any(bare.labels):
                raise
            skipped += [Skipped(name, f"is in a {split} split without labels") for name in bare.names]
    return Source(splits, tuple(skipped))


def _parquet_listing(path: Path, files: Sequence[Path], request: Request, need_people: bool) -> Listing:
    found = parquet.read(
        files,
        **_columns(request),
        need_labels=request.need_labels,
        group=request.settings.group,
        need_people=need_people,
    )
    people = list(map(groups.person, found.people)) if request.settings.group else None
    labels = (
        from_names(list(map(str, found.labels)), str(path), found.classes) if request.need_labels else None
    )
    return Listing(
        str(path), Singles(found.count, found.images), labels, found.names, sites=found.sites, people=people
    )


def _columns(request: Request) -> dict[str, Any]:
    return request.settings.model_dump(include={"file_column", "label_column", "site_column"})
