"""A few of a run's samples with their origin and their FMF score, for people to look at."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from fedgen import files
from fedgen.data.images import resized, within

MOST_GROUPS = 400
_KEPT = 8
_DROPPED = 4
_SIDE = 64


@dataclass(frozen=True, eq=False)
class Gallery:
    """Row i of each array describes one sample. A site's class has up to eight kept and four dropped ones.

    `images` is uint8 N×h×w×C, reduced to at most 64 pixels a side. The kept samples are a random choice
    and the dropped ones the worst. With very many pairs of site and class, only the largest appear.
    A decoder's pictures have the `nearest` public images.
    """

    images: NDArray[np.uint8]
    labels: NDArray[np.int64]
    sites: NDArray[np.str_]
    scores: NDArray[np.float64]
    dropped: NDArray[np.bool_]
    nearest: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(0, np.uint8))


def shown(scores: NDArray[np.floating], kept: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The indices of those to show of one site's samples of one class, which come in random order."""
    worst = np.argsort(-scores, kind="stable")[: min(_DROPPED, len(scores) - kept.sum())]
    return np.concatenate([np.flatnonzero(kept)[:_KEPT], worst])


def excerpt(
    site: str,
    label: int,
    images: NDArray[np.uint8],
    scores: NDArray[np.floating],
    kept: NDArray[np.bool_],
    nearest: NDArray[np.uint8] | None = None,
) -> Gallery:
    labels = np.full(len(images), label)
    sites = np.full(len(images), site)
    size = within(images.shape[1:3], _SIDE)
    found = Gallery(resized(images, size)[:], labels, sites, scores.astype(np.float64), ~kept)
    return found if nearest is None else replace(found, nearest=resized(nearest, size)[:])


def join(parts: Sequence[Gallery]) -> Gallery:
    return Gallery(*(np.concatenate([getattr(part, one.name) for part in parts]) for one in fields(Gallery)))


def write_gallery(path: Path, gallery: Gallery) -> None:
    with files.atomic(path) as file:
        np.savez(file, format=1, **vars(gallery))


def read_gallery(path: Path) -> Gallery | None:
    """None if it is gone or damaged: only the report's pictures depend on it."""
    try:
        with np.load(path) as stored:
            return Gallery(**{one.name: stored[one.name] for one in fields(Gallery) if one.name in stored})
    except (OSError, ValueError, TypeError, EOFError, BadZipFile):
        return None
