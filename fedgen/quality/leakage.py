"""Whether synthetic images give real ones away, by distances between pixels. It reads private images.

These are attacks. One that fails shows nothing about stronger ones; only the guarantee covers those.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict
from scipy.stats import rankdata
from torch import Tensor

from fedgen.data.images import ImageSet

_NEIGHBOURS = 50
_MOST_PROBES = 2000
_VALUES_AT_ONCE = 2**22
_FALSE_ALARMS = 0.01


class Leakage(BaseModel):
    """docs/privacy.md describes the attacks. Those that need unseen real images may be None."""

    model_config = ConfigDict(frozen=True)

    private: bool = False
    samples: int
    copies: float
    lowest_score: float
    unseen_copies: float | None = None
    members: int = 0
    membership_auroc: float | None = None
    members_found: float | None = None


def leakage(synthetic: ImageSet, members: ImageSet, unseen: ImageSet | None, seed: int) -> Leakage:
    chance = np.random.default_rng(seed)

    def some(images: ImageSet) -> NDArray[np.uint8]:
        return images.images[chance.permutation(len(images))[:_MOST_PROBES]]

    scores = memorisation(some(synthetic), members.images)
    found = {"samples": len(scores), "copies": (scores < 1).mean(), "lowest_score": scores.min()}
    if unseen is not None:
        found["unseen_copies"] = (memorisation(some(unseen), members.images) < 1).mean()
        found |= _membership(synthetic, members, unseen, chance)
    return Leakage.model_validate(found)


def memorisation(images: NDArray[np.uint8], training: NDArray[np.uint8]) -> NDArray[np.float32]:
    """The distance to the nearest training image over half the mean distance to the 50 nearest."""
    nearest = _nearest(images, training, _NEIGHBOURS)
    return (2 * nearest[:, 0] / nearest.mean(1).clamp(min=1e-9)).numpy()


def _membership(
    synthetic: ImageSet, members: ImageSet, unseen: ImageSet, chance: np.random.Generator
) -> dict[str, float]:
    """Guess that an image was used if a sample is near it, beside how near other real images come.

    Both sides have as many images of each class, so that the class tells nothing.
    """
    order = chance.permutation(len(unseen))
    half = min(len(order) // 2, _MOST_PROBES)
    outside, reference = unseen.subset(order[:half]), unseen.images[order[half:]]
    sizes = np.minimum(outside.counts(), members.counts())
    if not (count := int(sizes.sum())):
        return {}

    def closeness(images: ImageSet) -> NDArray[np.float32]:
        chosen = [chance.permutation(np.flatnonzero(images.labels == at))[:n] for at, n in enumerate(sizes)]
        probes = images.images[np.concatenate(chosen)]
        return ((_nearest(probes, reference, 1) + 1) / (_nearest(probes, synthetic.images, 1) + 1))[
            :, 0
        ].numpy()

    used, others = closeness(members), closeness(outside)
    ranks = rankdata(np.concatenate([used, others]))[:count]
    return {
        "members": count,
        "membership_auroc": (ranks.mean() - (count + 1) / 2) / count,
        "members_found": (used > np.quantile(others, 1 - _FALSE_ALARMS, method="higher")).mean(),
    }


def _nearest(images: NDArray[np.uint8], among: NDArray[np.uint8], count: int) -> Tensor:
    """Each image's distances (N×count, rising) to its nearest ones."""
    size, parts = max(1, min(2048, _VALUES_AT_ONCE // images[0].size)), []
    for first in range(0, len(images), size):
        rows = torch.tensor(images[first : first + size]).flatten(1) - 128.0
        best = torch.empty(len(rows), 0)
        for start in range(0, len(among), size):
            distances = torch.cdist(rows, torch.tensor(among[start : start + size]).flatten(1) - 128.0)
            best = torch.cat([best, distances], dim=1)
            best = best.topk(min(count, best.shape[1]), largest=False).values
        parts.append(best)
    return torch.cat(parts)
