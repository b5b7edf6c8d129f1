"""Whether synthetic images give real ones away, by distances between pixels. It reads private images.

These are attacks. One that fails shows nothing about stronger ones; only the guarantee covers those.
"""

from dataclasses import replace

import numpy as np
import scipy
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from fedgen.data.images import ImageSet, resized
from fedgen.data.spool import Array
from fedgen.quality.distances import nearest

_NEIGHBOURS = 50
_MOST_PROBES = 2000
_MID_GREY = 128.0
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
    """The real images are compared at the size of the synthetic ones."""
    chance = np.random.default_rng(seed)
    members = replace(members, images=resized(members.images, synthetic.size))
    unseen = unseen and replace(unseen, images=resized(unseen.images, synthetic.size))

    def some(images: ImageSet) -> NDArray[np.uint8]:
        return images.images[chance.permutation(len(images))[:_MOST_PROBES]]

    scores = memorisation(some(synthetic), members.images)
    found = {"samples": len(scores), "copies": (scores < 1).mean(), "lowest_score": scores.min()}
    if unseen is not None:
        found["unseen_copies"] = (memorisation(some(unseen), members.images) < 1).mean()
        found |= _membership(synthetic, members, unseen, chance)
    return Leakage.model_validate(found)


def memorisation(images: NDArray[np.uint8], training: Array) -> NDArray[np.float32]:
    """The distance to the nearest training image over half the mean distance to the 50 nearest."""
    distances = nearest(images, training, _NEIGHBOURS, _MID_GREY)
    return (2 * distances[:, 0] / distances.mean(1).clamp(min=1e-9)).numpy()


def _membership(
    synthetic: ImageSet, members: ImageSet, unseen: ImageSet, chance: np.random.Generator
) -> dict[str, float]:
    """Guess that an image was used if a sample is near it, beside how near other real images come.

    Both sides have as many images of each class, so that the class tells nothing.
    """
    order = chance.permutation(len(unseen))
    half = min(len(order) // 2, _MOST_PROBES)
    outside = unseen.subset(order[:half])
    reference = unseen.subset(order[half:]).images
    sizes = np.minimum(outside.counts(), members.counts())
    if not (count := int(sizes.sum())):
        return {}

    def closeness(images: ImageSet) -> NDArray[np.float32]:
        chosen = [chance.permutation(np.flatnonzero(images.labels == at))[:n] for at, n in enumerate(sizes)]
        probes = images.images[np.concatenate(chosen)]
        to_real = nearest(probes, reference, 1, _MID_GREY)[:, 0]
        to_sample = nearest(probes, synthetic.images, 1, _MID_GREY)[:, 0]
        return ((to_real + 1) / (to_sample + 1)).numpy()

    used = closeness(members)
    others = closeness(outside)
    wins = scipy.stats.mannwhitneyu(used, others, method="asymptotic").statistic
    return {
        "members": count,
        "membership_auroc": float(wins) / count**2,
        "members_found": (used > np.quantile(others, 1 - _FALSE_ALARMS, method="higher")).mean(),
    }
