"""A few of a run's samples with their origin and their FMF score, for people to look at."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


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
