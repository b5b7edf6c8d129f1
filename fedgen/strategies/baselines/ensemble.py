"""Each site trains a classifier, and the server takes the mean of their probabilities, weighted by size.

Under DP-SGD, a site that has one class raises its logit into the hundreds; label smoothing bounds it. The
first revision has no smoothing, and takes the plain mean of the logits.
"""

from typing import Any

import numpy as np
from torch import nn

from fedgen.classifier.networks import Ensemble
from fedgen.strategies.base import ServerWork
from fedgen.strategies.baselines.local import Local, Recipe
from fedgen.strategies.weighting import site_weights

LOCAL = Local(private=Recipe(2, 0.008, label_smoothing=0.2), plain=Recipe(3, 0.002), batch_norm=True)


def ensemble_of(work: ServerWork) -> Ensemble:
    """Of the sites that had something to train on, the largest first."""
    sizes = site_weights(work)
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    shares = (sizes[order] / sizes.sum()).tolist() if work.settings.revision > 1 else ()
    return Ensemble((LOCAL.load(work.releases[site]) for site in order), shares)


def _card(work: ServerWork) -> dict[str, Any]:
    ensemble, batch_norm = ensemble_of(work), LOCAL.has_batch_norm(work.settings.job())
    return {"members": len(ensemble), "shares": tuple(ensemble.shares), "batch_norm": batch_norm}


def _gather(work: ServerWork, model: nn.Module) -> None:
    model.load_state_dict(ensemble_of(work).state_dict())


STRATEGY = LOCAL.strategy(combine=_gather, card=_card)
