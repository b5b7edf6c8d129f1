"""A calibrated classifier's scores: on each image and, where the data names them, on each person."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen import metrics
from fedgen.classifier.calibration import Calibration, Probabilities
from fedgen.data.images import ImageSet
from fedgen.runs.operating import operating_points


def scores_of(
    data: ImageSet, probabilities: Probabilities, calibration: Calibration, sensitivity: float | None = None
) -> dict[str, Any]:
    """A person has the mean of their images' probabilities. One with several labels is `mixed`."""

    def scored(data: ImageSet, probabilities: Probabilities) -> dict[str, Any]:
        found = metrics.score(data, probabilities, calibration.evidence(probabilities).argmax(1))
        found["calibration_error"] = metrics.calibration_error(data.labels, probabilities)
        return found | {
            "operating_points": operating_points(data, probabilities, sensitivity) if sensitivity else None
        }

    by_person = None
    if data.people is not None:
        _, first, owners = np.unique(data.people, return_index=True, return_inverse=True)
        is_alike = np.bincount(owners, data.labels != data.labels[first][owners]) == 0
        if is_alike.any():
            by_person = scored(data.subset(first[is_alike]), means_by(owners, probabilities)[is_alike])
            by_person["mixed"] = int(np.count_nonzero(~is_alike))
    return scored(data, probabilities) | {"by_person": by_person}


def means_by(owners: NDArray[np.integer], rows: NDArray[np.floating]) -> Probabilities:
    """`owners` number the people from 0."""
    sums = np.zeros((owners.max() + 1, rows.shape[1]))
    np.add.at(sums, owners, rows)
    return sums / np.bincount(owners)[:, None]
