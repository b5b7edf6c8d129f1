"""Each site trains a classifier, and the server takes the mean of their probabilities, weighted by size.

Under DP-SGD, a site that has one class raises its logit into the hundreds; label smoothing bounds it.
"""

from typing import Any

import numpy as np
from torch import nn

from fedgen.classifier.networks import Ensemble
from fedgen.release import Release
from fedgen.strategies.base import ServerWork
from fedgen.strategies.baselines.local import Local, Recipe
from fedgen.strategies.weighting import site_weights

LOCAL = Local(private=Recipe(2, 0.008, label_smoothing=0.2), plain=Recipe(3, 0.002), batch_norm=True)


def _members(work: ServerWork) -> tuple[list[Release], tuple[float, ...]]:
    """The sites that had something to train on, the largest first, and their shares."""
    sizes = site_weights(work)
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    shares = (sizes[order] / sizes.sum()).tolist()
    return [work.releases[site] for site in order], tuple(shares)


def ensemble_of(work: ServerWork) -> Ensemble:
    releases, shares = _members(work)
    return Ensemble(map(LOCAL.load, releases), shares)


def _card(work: ServerWork) -> dict[str, Any]:
    releases, shares = _members(work)
    batch_norm = LOCAL.has_batch_norm(work.settings.job())
    return {"members": len(releases), "shares": shares, "batch_norm": batch_norm}


def _gather(work: ServerWork, model: nn.Module) -> None:
    model.load_state_dict(ensemble_of(work).state_dict())


STRATEGY = LOCAL.strategy(combine=_gather, card=_card)
