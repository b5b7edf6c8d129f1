"""Each site trains a classifier, and the server takes the mean of their logits."""

from typing import Any

from torch import nn

from fedgen.release import Release
from fedgen.strategies.base import ServerWork
from fedgen.strategies.baselines.local import Local, Recipe, weights
from fedgen.strategies.weighting import site_weights

LOCAL = Local(private=Recipe(2, 0.008), plain=Recipe(3, 0.002), batch_norm=True)


def members(work: ServerWork) -> list[Release]:
    """The sites that had something to train on."""
    return [release for release, weight in zip(work.releases, site_weights(work), strict=True) if weight]


def _card(work: ServerWork) -> dict[str, Any]:
    return {"members": len(members(work)), "batch_norm": LOCAL.has_batch_norm(work.settings.job())}


def _gather(work: ServerWork, ensemble: nn.Module) -> None:
    for member, release in zip(ensemble.children(), members(work), strict=True):
        member.load_state_dict(weights(release))


STRATEGY = LOCAL.strategy(combine=_gather, card=_card)
