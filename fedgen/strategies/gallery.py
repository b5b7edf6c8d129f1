"""A few of a run's samples with their origin and their FMF score, for people to look at."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from fedgen import files
from fedgen.data.images import fit, to_picture

MOST_GROUPS = 400
_KEPT = 8
_DROPPED = 4
_SIDE = 64


@dataclass(frozen=True, eq=False)
class Gallery:
    """Row i of each array describes one sample. A site's class has up to eight kept and four dropped ones.

    `images` is uint8 N×h×w×C, reduced to at most 64 pixels a side. The kept samples are a random choice
    and the dropped ones the worst. With very many pairs of site and class, only the largest appear.
    """

    images: NDArray[np.uint8]
    labels: NDArray[np.int64]
    sites: NDArray[np.str_]
    scores: NDArray[np.float64]
    dropped: NDArray[np.bool_]


def shown(scores: NDArray[np.floating], kept: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The indices of those to show of one site's samples of one class, which come in random order."""
    worst = np.argsort(-scores, kind="stable")[: min(_DROPPED, len(scores) - kept.sum())]
    return np.concatenate([np.flatnonzero(kept)[:_KEPT], worst])


def excerpt(
    site: str, label: int, images: NDArray[np.uint8], scores: NDArray[np.floating], kept: NDArray[np.bool_]
) -> Gallery:
    labels = np.full(len(images), label)
    sites = np.full(len(images), site)
    return Gallery(_thumbnails(images), labels, sites, scores.astype(np.float64), ~kept)


def _thumbnails(images: NDArray[np.uint8]) -> NDArray[np.uint8]:
    shrink = _SIDE / max(images.shape[1:3])
    if shrink >= 1:
        return images
    size = max(1, round(images.shape[1] * shrink)), max(1, round(images.shape[2] * shrink))
    return np.stack([fit(to_picture(image), size, images.shape[3]) for image in images])


def join(parts: Sequence[Gallery]) -> Gallery:
    return Gallery(
        *(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(Gallery))
    )


def write_gallery(path: Path, gallery: Gallery) -> None:
    with files.atomic(path) as file:
        np.savez(file, format=1, **vars(gallery))


def read_gallery(path: Path) -> Gallery | None:
    """None if it is gone or damaged: only the report's pictures depend on it."""
    try:
        with np.load(path) as stored:
            return Gallery(*(stored[field.name] for field in fields(Gallery)))
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        return None
