"""The public facts about a data set: its classes, size and channels, stated or else inferred."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from pydantic import TypeAdapter, ValidationError

from fedgen.config.base import MAX_CLASSES, ClassName
from fedgen.config.data import DataSettings, ImageSpec
from fedgen.data.classes import class_list, union
from fedgen.data.convert import IMAGES_PER_STEP
from fedgen.data.decoding import form_of
from fedgen.data.faults import Unreadable, brief
from fedgen.data.listing import Form, Listing, Stack
from fedgen.errors import FedgenError
from fedgen.progress import Notice, Progress, Step

LONGEST_INFERRED_SIDE = 128
_SHORTEST_SIDE = 4
_CLASS_NAMES = TypeAdapter(tuple[ClassName, ...])


def left_open(settings: DataSettings) -> tuple[str, ...]:
    """The settings whose facts come from the data. A site column gives the clients their names."""
    inferred = tuple(name for name in ImageSpec._fields if getattr(settings, name) is None)
    return (*inferred, "site_column") if settings.site_column else inferred


def settle_classes(settings: DataSettings, listings: Sequence[Listing], origin: str) -> tuple[str, ...]:
    if settings.classes:
        class_list(settings.classes, "data.classes")
        return settings.classes
    classes = union([listing.required_labels() for listing in listings], origin)
    if len(classes) > MAX_CLASSES:
        raise FedgenError(f"There are {len(classes):,} classes in {origin}; give at most {MAX_CLASSES:,}.")
    try:
        return _CLASS_NAMES.validate_python(classes)
    except ValidationError as error:
        raise FedgenError(
            f"There is an empty or very long class name in {origin}; give each class a short name."
        ) from error


def note_unused_numbers(listings: Sequence[Listing], classes: Sequence[str], progress: Progress) -> None:
    """Integer labels count from 0, so the inferred classes include every number that they leave out."""
    sources = [listing.required_labels() for listing in listings]
    if any(labels.kind != "numbered" for labels in sources):
        return
    used = {labels.classes[index] for labels in sources for index in np.unique(labels.indices)}
    if empty := [name for name in classes if name not in used]:
        progress(
            Notice(
                f"Integer labels count from 0, which adds classes without images ({brief(empty)}); "
                "list the labels in use in data.classes to leave those out."
            )
        )


def settle_form(
    settings: DataSettings, listings: Sequence[Listing], progress: Progress, resolution: int | None = None
) -> Form:
    """Inferred, the size is the most common one within bounds, and one image in colour makes all so.

    For an encoder, the shorter side keeps its `resolution` unless the longer would be over twice that.
    """
    if settings.size and settings.channels:
        return Form(settings.size, settings.channels == 3)
    forms = _survey(listings, progress)
    colour = settings.channels == 3 if settings.channels else any(form.colour for form in forms)
    if settings.size:
        return Form(settings.size, colour)
    sizes: Counter[tuple[int, int]] = Counter()
    for form, count in forms.items():
        sizes[form.size] += count
    common = max(sizes, key=lambda size: (sizes[size], size[0] * size[1], size), default=(0, 0))
    scale = LONGEST_INFERRED_SIDE / max(*common, LONGEST_INFERRED_SIDE)
    if resolution:
        scale = resolution / max(min(common), max(common) / 2, resolution)
    height, width = (max(_SHORTEST_SIDE, round(side * scale)) for side in common)
    if sizes.keys() - {(height, width)}:
        found = "are" if len(sizes) == 1 else f"come in {len(sizes):,} sizes, most often"
        progress(
            Notice(
                f"The images {found} {common[0]}×{common[1]}, and are read at {height}×{width}; "
                "set data.size to choose another size."
            )
        )
    return Form((height, width), colour)


def _survey(listings: Sequence[Listing], progress: Progress) -> Counter[Form]:
    """How many images have each form. Unreadable ones are dealt with when the pixels are read."""
    forms: Counter[Form] = Counter()
    unseen = []
    for pixels in (listing.pixels for listing in listings):
        if isinstance(pixels, Stack):
            forms[pixels.form] += pixels.count
        elif pixels.forms is not None:
            forms += pixels.forms
        else:
            unseen.append(pixels)
    total = sum(pixels.count for pixels in unseen)
    for done, stored in enumerate((stored for pixels in unseen for stored in pixels.each()), start=1):
        try:
            forms[form_of(stored)] += 1
        except Unreadable:
            continue
        finally:
            if done % IMAGES_PER_STEP == 0 or done == total:
                progress(Step("Finding the images' size", done, total))
    return forms
