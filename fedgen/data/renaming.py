"""`data.rename`: a source's labels in other words."""

from dataclasses import replace

import numpy as np

from fedgen.config.data import DataSettings
from fedgen.data.classes import Labels
from fedgen.data.listing import Listing, Request, Source
from fedgen.data.names import identity, tidy
from fedgen.formatting import counted, listing


def new_name(label: str, settings: DataSettings) -> str | None:
    """None if it is to be left out. Letter case counts only where `data.rename` has both spellings."""
    names = settings.rename or {}
    for form in (tidy, identity):
        if len(found := [old for old in names if form(old) == form(label)]) == 1:
            return None if (new := names[found[0]]) is None else tidy(new)
    return label


def with_old_names(request: Request) -> Request:
    """Readers know labels by the stated classes, and meet them before they are renamed."""
    settings = request.settings
    if not (settings.rename and settings.classes):
        return request
    classes = tuple(dict.fromkeys([*settings.classes, *settings.rename]))
    return replace(request, settings=settings.model_copy(update={"classes": classes}))


def renamed(source: Source, request: Request) -> Source:
    if not (request.settings.rename and request.need_labels):
        return source
    found = {identity(name) for one in source.values() if one.labels for name in one.labels.classes}
    if request.for_training and (
        unused := [old for old in request.settings.rename if identity(old) not in found]
    ):
        labels = listing(sorted(found))
        request.note(
            f"Warning: data.rename names {listing(unused)}, which is not among the labels ({labels})."
        )
    return {split: _renamed(one, one.labels, request) for split, one in source.items() if one.labels}


def _renamed(records: Listing, labels: Labels, request: Request) -> Listing:
    names = [new_name(name, request.settings) for name in labels.classes]
    classes = tuple(dict.fromkeys(filter(None, names)))
    positions = {name: at for at, name in enumerate(classes)}
    indices = np.array([*(positions.get(name or "", -1) for name in names), -1], np.int64)[labels.indices]
    # By the setting alone, as one record's label must not change how the others are matched.
    new_names = filter(None, (request.settings.rename or {}).values())
    has_names_now = labels.kind == "numbered" and not all(map(str.isdecimal, new_names))
    records = replace(records, labels=Labels(indices, classes, "listed" if has_names_now else labels.kind))
    # A record without a label stays, to be reported as faulty.
    kept = np.flatnonzero((indices >= 0) | (labels.indices < 0))
    if len(kept) == len(indices):
        return records
    request.note(f"data.rename leaves out {counted(len(indices) - len(kept), 'image')} of {records.origin}.")
    return records.subset(kept)
