"""Which images the page shows, and their form inside it."""

import base64
import io
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fedgen.data.images import ImageSet, to_picture
from fedgen.data.names import natural
from fedgen.data.spool import Array

if TYPE_CHECKING:
    from fedgen.strategies.gallery import Gallery

_SIDE = 64
_MOST_ROWS = 30
_MOST_FILTERED_ROWS = 6
_SMALL_IMAGE_BYTES = 64 * 64


@dataclass(frozen=True, eq=False)
class Row:
    """The indices of images of the class `name`. Real ones have no `site`."""

    name: str
    site: str | None
    kept: NDArray[np.intp]
    dropped: NDArray[np.intp] | None = None


def data_uri(pixels: NDArray[np.uint8], side: int = _SIDE) -> str:
    """H×W×C as a PNG of at most `side` pixels each way."""
    picture = to_picture(pixels)
    picture.thumbnail((side, side))
    encoded = io.BytesIO()
    picture.save(encoded, "PNG")
    return f"data:image/png;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def samples(
    gallery: "Gallery", classes: Sequence[str], noised_counts: Mapping[str, NDArray]
) -> dict[str, Any]:
    """The rows `kept` and `filtered`, and how many of the gallery's pairs of class and site are `omitted`."""

    def rows(pairs: list[tuple[int, str]]) -> Iterator[Row]:
        for label, site in sorted(pairs, key=lambda pair: (pair[0], natural(pair[1]))):
            own = (gallery.labels == label) & (gallery.sites == site)
            kept = np.flatnonzero(own & ~gallery.dropped)[: _per_row(gallery.images)]
            yield Row(classes[label], site, kept, np.flatnonzero(own & gallery.dropped))

    origins = list(zip(gallery.labels.tolist(), gallery.sites.tolist(), strict=True))
    pairs = _in_turn(list(dict.fromkeys(origins)), noised_counts)
    with_dropped = set(compress(origins, gallery.dropped))
    filtered = list(rows([pair for pair in pairs if pair in with_dropped][:_MOST_FILTERED_ROWS]))
    return {"kept": list(rows(pairs[:_MOST_ROWS])), "filtered": filtered, "omitted": len(pairs[_MOST_ROWS:])}


def real_rows(real: ImageSet) -> list[Row]:
    return [
        Row(real.classes[label], None, np.flatnonzero(real.labels == label)[: _per_row(real.images)])
        for label in np.unique(real.labels)[:_MOST_ROWS]
    ]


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


def _per_row(images: Array) -> int:
    """Fewer of the larger images, which keeps the page small enough to send by mail."""
    shown_bytes = math.prod(min(side, _SIDE) for side in images.shape[1:])
    return 8 if shown_bytes <= _SMALL_IMAGE_BYTES else 4
