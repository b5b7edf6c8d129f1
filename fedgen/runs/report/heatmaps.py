"""Heat maps: a table while its numbers can be read, and a picture beyond that."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedgen.data.names import in_order
from fedgen.runs.report.pictures import data_uri

# From nothing to the largest value. The page's style sheet takes its classes h0, h1, … from these.
SHADES = ("#f7f9fb", "#dfeaf5", "#c0d7ec", "#98bee0", "#6ba1d0", "#3372ad", "#1d568e", "#0d3866")

_MOST_ROWS, _MOST_COLUMNS = 30, 20
# A picture has no more cells along a side than a phone has pixels for it, so that none is lost.
_MOST_CELLS = 200
_MOST_MISTAKES = 8


@dataclass(frozen=True, eq=False)
class Heat:
    """`shades` indexes `SHADES`. A cell of the `picture` is the darkest of `block` rows × columns."""

    rows: Sequence[str]
    columns: Sequence[str]
    values: NDArray
    shades: NDArray[np.uint8]
    picture: str | None
    block: tuple[int, int]

    @property
    def names_every_row(self) -> bool:
        return len(self.rows) <= _MOST_ROWS


def partition(counts: Mapping[str, NDArray], classes: Sequence[str]) -> Heat:
    """Classes × sites, with noised counts below zero as zero.

    Each map has its own scale: one shared with the true counts would put a true count in the noised map.
    """
    sites = in_order(counts)
    values = np.stack([counts[site] for site in sites], axis=1).clip(min=0).round()
    return _heat(classes, sites, values, values / max(values.max(), 1))


def confusion(matrix: Sequence[Sequence[int]], classes: Sequence[str]) -> Heat:
    """True × predicted classes, shaded by the share of the true class."""
    values = np.array(matrix)
    return _heat(classes, classes, values, values / values.sum(1, keepdims=True).clip(min=1))


def commonest_mistakes(heat: Heat) -> list[tuple[str, str, int, float]]:
    """Each one's true and predicted class, its images, and their share of the true class."""
    wrong = heat.values.copy()
    np.fill_diagonal(wrong, 0)
    rows, columns = np.nonzero(wrong)
    worst = np.argsort(-wrong[rows, columns], kind="stable")[:_MOST_MISTAKES]
    return [
        (heat.rows[r], heat.columns[c], int(wrong[r, c]), float(wrong[r, c] / heat.values[r].sum()))
        for r, c in zip(rows[worst], columns[worst], strict=True)
    ]


def _heat(rows: Sequence[str], columns: Sequence[str], values: NDArray, shares: NDArray) -> Heat:
    # The square root keeps small values visible, and rounding up tells them from zero.
    shades = np.ceil(np.sqrt(shares.clip(0, 1)) * (len(SHADES) - 1)).astype(np.uint8)
    if len(rows) <= _MOST_ROWS and len(columns) <= _MOST_COLUMNS:
        return Heat(rows, columns, values, shades, None, (1, 1))
    block = math.ceil(len(rows) / _MOST_CELLS), math.ceil(len(columns) / _MOST_CELLS)
    cells = shades
    for axis, step in enumerate(block):
        cells = np.maximum.reduceat(cells, np.arange(0, cells.shape[axis], step), axis)
    palette = np.array([list(bytes.fromhex(shade[1:])) for shade in SHADES], dtype=np.uint8)
    return Heat(rows, columns, values, shades, data_uri(palette[cells], _MOST_CELLS), block)
