"""Class lists, and matching a source's labels to one by name."""

from collections import Counter

import numpy as np

from fedgen.data.images import ImageSet
from fedgen.errors import FedgenError


def numerals(count: int) -> tuple[str, ...]:
    """The class list of a source that has integer labels and no names."""
    return tuple(str(label) for label in range(count))


def require_distinct(classes: tuple[str, ...], origin: str) -> None:
    for name, count in Counter(classes).items():
        if count > 1:
            raise FedgenError(f"{origin} lists the class {name!r} more than once; give each class one name.")


def relabel(images: ImageSet, classes: tuple[str, ...], origin: str) -> ImageSet:
    """The same images with labels that index `classes`. Only classes that have images need be listed."""
    names = numerals(len(classes)) if _indexes(images, classes) else classes
    position = {name: index for index, name in enumerate(names)}
    labels = np.array([position.get(name, -1) for name in images.classes], dtype=np.int64)[images.labels]
    if (labels < 0).any():
        name = images.classes[images.labels[labels.argmin()]]
        raise FedgenError(
            f"{origin} has the label {name!r}, which is not among the classes ({_brief(classes)}); "
            "list every label in data.classes."
        )
    return ImageSet(images.images, labels, classes)


def _indexes(images: ImageSet, classes: tuple[str, ...]) -> bool:
    """Whether the labels are bare integers to be read as positions in `classes`, not as names in it."""
    return images.classes == numerals(len(images.classes)) and set(classes).isdisjoint(
        numerals(max(len(classes), len(images.classes)))
    )


def _brief(classes: tuple[str, ...], shown: int = 10) -> str:
    rest = f" and {len(classes) - shown:,} more" if len(classes) > shown else ""
    return ", ".join(repr(name) for name in classes[:shown]) + rest
