"""Scores of a classifier on labelled images. They read those images as they are, without noise."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.data.images import ImageSet


def score(data: ImageSet, probabilities: NDArray[np.float32]) -> dict[str, Any]:
    """`probabilities` is N×classes. Balanced accuracy averages over the classes that `data` has."""
    right = probabilities.argmax(1) == data.labels
    counts = data.counts()
    hits = np.bincount(data.labels[right], minlength=len(counts))
    return {
        "images": len(data),
        "accuracy": float(right.mean()),
        "balanced_accuracy": float((hits[counts > 0] / counts[counts > 0]).mean()),
    }
