"""Which images the page shows, and their form inside it."""

import base64
import io
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedgen.data.images import ImageSet, to_picture
from fedgen.data.names import natural
from fedgen.strategies.gallery import Gallery

_SIDE = 64
_MOST_ROWS = 30
_MOST_FILTERED_ROWS = 6
_PER_FILTERED_SIDE = 4
_SMALL_IMAGE_BYTES = 64 * 64


@dataclass(frozen=True)
class Tile:
    uri: str
    score: float | None = None


@dataclass(frozen=True)
class Row:
    """Images of the class `name`. Real ones have no `site`."""

    name: str
    site: str | None
    tiles: list[Tile]
    dropped: Sequence[Tile] = ()


@dataclass(frozen=True)
class Samples:
    """`omitted` counts the gallery's pairs of class and site that are not in `kept`."""

    kept: list[Row]
    filtered: list[Row]
    omitted: int


def data_uri(pixels: NDArray[np.uint8], side: int = _SIDE) -> str:
    """H×W×C as a PNG of at most `side` pixels each way."""
    picture = to_picture(pixels)
    picture.thumbnail((side, side))
    encoded = io.BytesIO()
    picture.save(encoded, "PNG")
    return f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def samples(gallery: Gallery, classes: Sequence[str], noised_counts: Mapping[str, NDArray]) -> Samples:
    members: dict[tuple[int, str], list[int]] = {}
    for index, pair in enumerate(zip(gallery.labels.tolist(), gallery.sites.tolist(), strict=True)):
        members.setdefault(pair, []).append(index)

    def tiles(pair: tuple[int, str], dropped: bool, most: int) -> list[Tile]:
        chosen = [index for index in members[pair] if gallery.dropped[index] == dropped][:most]
        return [Tile(data_uri(gallery.images[index]), float(gallery.scores[index])) for index in chosen]

    pairs = _in_turn(list(members), noised_counts)
    kept = [
        Row(classes[pair[0]], pair[1], tiles(pair, False, _per_row(gallery.images)))
        for pair in sorted(pairs[:_MOST_ROWS], key=_place)
    ]
    with_dropped = [pair for pair in pairs if gallery.dropped[members[pair]].any()]
    filtered = [
        Row(classes[pair[0]], pair[1], *(tiles(pair, side, _PER_FILTERED_SIDE) for side in (False, True)))
        for pair in sorted(with_dropped[:_MOST_FILTERED_ROWS], key=_place)
    ]
    return Samples(kept, filtered, len(pairs) - len(kept))


def real_rows(real: ImageSet) -> list[Row]:
    rows = []
    for label in np.unique(real.labels)[:_MOST_ROWS]:
        first = np.flatnonzero(real.labels == label)[: _per_row(real.images)]
        rows.append(Row(real.classes[label], None, [Tile(data_uri(real.images[index])) for index in first]))
    return rows


def _place(pair: tuple[int, str]) -> tuple[int, tuple[str, str]]:
    return pair[0], natural(pair[1])


def _in_turn(pairs: list[tuple[int, str]], noised_counts: Mapping[str, NDArray]) -> list[tuple[int, str]]:
    """Every class's largest site, then every class's second largest, and so on."""

    def size(pair: tuple[int, str]) -> float:
        label, site = pair
        return float(noised_counts[site][label]) if site in noised_counts else 0.0

    seen: Counter[int] = Counter()
    turns = {}
    for pair in sorted(pairs, key=size, reverse=True):
        turns[pair] = seen[pair[0]]
        seen[pair[0]] += 1
    return sorted(turns, key=turns.__getitem__)


def _per_row(images: NDArray[np.uint8]) -> int:
    """Fewer of the larger images, which keeps the page small enough to send by mail."""
    shown_bytes = math.prod(min(side, _SIDE) for side in images.shape[1:])
    return 8 if shown_bytes <= _SMALL_IMAGE_BYTES else 4
