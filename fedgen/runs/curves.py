"""The points of the report's ROC, precision-recall and reliability plots. They are not private."""

import numpy as np
from numpy.typing import NDArray

from fedgen import metrics
from fedgen.data.images import ImageSet
from fedgen.runs.result import Curves, Points

_MOST_CLASSES = 6
_MOST_POINTS = 150


def curves_of(test: ImageSet, probabilities: NDArray[np.floating], scores: dict) -> Curves:
    """Of the classes with the lowest AUROC in these `scores`."""
    from sklearn.calibration import calibration_curve
    from sklearn.metrics import precision_recall_curve, roc_curve

    areas = {label: one["auroc"] for label, one in enumerate(scores["classes"]) if one["auroc"] is not None}
    roc, precision_recall = {}, {}
    for label in sorted(sorted(areas, key=areas.__getitem__)[:_MOST_CLASSES]):
        inside, found, name = test.labels == label, probabilities[:, label], test.classes[label]
        roc[name] = _thinned(*roc_curve(inside, found)[:2])
        precision, recall, _ = precision_recall_curve(inside, found, drop_intermediate=True)
        precision_recall[name] = _thinned(recall[:-1], precision[:-1])
    is_right = probabilities.argmax(1) == test.labels
    right, stated = calibration_curve(is_right, probabilities.max(1), pos_label=True, n_bins=metrics.BINS)
    sizes = np.bincount(metrics.bins_of(probabilities.max(1)))
    return Curves(
        roc=roc,
        precision_recall=precision_recall,
        reliability=_thinned(stated, right),
        sizes=sizes[sizes > 0].tolist(),
    )


def _thinned(across: NDArray[np.floating], up: NDArray[np.floating]) -> Points:
    """At even steps along the line."""
    lengths = np.cumsum(np.hypot(np.diff(across, prepend=across[0]), np.diff(up, prepend=up[0])))
    steps = np.searchsorted(lengths, np.linspace(0, lengths[-1], _MOST_POINTS))
    kept = np.unique(steps) if len(across) > _MOST_POINTS else slice(None)
    return list(zip(across[kept].round(4).tolist(), up[kept].round(4).tolist(), strict=True))
