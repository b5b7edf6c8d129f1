"""The public facts about a data set: its classes, size and channels, stated or else inferred."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedgen.config.base import MAX_CLASSES
from fedgen.config.data import DataSettings, ImageSpec
from fedgen.data.classes import class_list, union
from fedgen.data.faults import brief, option
from fedgen.data.listing import Form, Listing, Request
from fedgen.data.names import in_order
from fedgen.data.pixels.convert import survey
from fedgen.errors import FedgenError

LONGEST_INFERRED_SIDE = 128
_SHORTEST_SIDE = 4


def left_open(settings: DataSettings) -> tuple[str, ...]:
    """The settings whose facts come from the data. A site column or field gives the clients their names."""
    inferred = [name for name in ImageSpec._fields if getattr(settings, name) is None]
    if settings.has_sites:
        inferred.append("site_column" if settings.site_column else "pattern")
    return tuple(inferred)


def settle_classes(listings: Sequence[Listing], origin: str, request: Request) -> tuple[str, ...]:
    """Inferred classes merge names that differ in case, and include every number up to the largest label."""
    if stated := request.settings.classes:
        class_list(stated, "data.classes")
        return stated
    classes = union(sources := [one.labels for one in listings if one.labels], origin)
    if len(classes) > MAX_CLASSES:
        raise FedgenError(f"There are {len(classes):,} classes in {origin}; give at most {MAX_CLASSES:,}.")
    if not all(0 < len(name) <= 500 for name in classes):
        raise FedgenError(f"There is an empty or very long class name in {origin}; give each a short name.")
    names = in_order({name for labels in sources for name in labels.classes})
    if merged := in_order(set(names) - set(classes)):
        remedy = f"set {option('classes', ','.join(names[:200]))} to keep them apart"
        request.note(f"Classes that differ only in case were merged ({brief(merged)}); {remedy}.")
    used = {labels.classes[at] for labels in sources for at in np.unique(labels.indices) if at >= 0}
    if all(one.kind == "numbered" for one in sources) and (empty := in_order(set(classes) - used)):
        text = f"Integer labels count from 0, which adds classes without images ({brief(empty)})"
        request.note(f"{text}; list the labels in use in data.classes to leave those out.")
    return classes


def settle_form(listings: Sequence[Listing], request: Request, resolution: int | None = None) -> Form:
    """Inferred, the size is the most common one within bounds, and one image in colour makes all so.

    For an encoder, the shorter side keeps its `resolution` unless the longer would be over twice that.
    """
    settings = request.settings
    forms = [] if settings.size and settings.channels else survey(listings, request)
    channels: int = settings.channels or max([1, *(form.channels for form in forms)])
    if settings.size:
        return Form(settings.size, channels)
    sizes = Counter(form.size for form in forms)
    common = max(sizes, key=lambda size: (sizes[size], size[0] * size[1], size), default=(0, 0))
    scale = LONGEST_INFERRED_SIDE / max(*common, LONGEST_INFERRED_SIDE)
    if resolution:
        scale = resolution / max(min(common), max(common) / 2, resolution)
    height, width = (max(_SHORTEST_SIDE, round(side * scale)) for side in common)
    if sizes.keys() - {(height, width)}:
        found = "are" if len(sizes) == 1 else f"come in {len(sizes):,} sizes, most often"
        text = f"The images {found} {common[0]}×{common[1]}, and are read at {height}×{width}"
        request.note(f"{text}; set data.size to choose another size.")
    return Form((height, width), channels)
