"""Private estimates of scale and mean. Each divides by a noised count."""

import math

import torch
from torch import Tensor

from fedgen.privacy.records import Records

# A typical norm is looked for between a known upper bound and this many e-folds below it.
_LOG_RANGE = 4.0
_REACH_SHARE = 0.04
_REACH_CLIP = 1.2
_PEOPLE_PER_NOISE = 10.0


def typical_norm(records: Records, count: float, bound: float, share: float) -> float:
    """The geometric mean of the rows' norms, which are taken to be at most `bound`."""
    half = _LOG_RANGE / 2
    middle = math.log(bound) - half
    logs = records.map(lambda rows: (rows.norm(dim=1, keepdim=True).log() - middle).clamp(-half, half))
    return math.exp(middle + float((logs.sum(half, share) / count).clamp(-half, half)))


def typical_norm_noise(records: Records, count: float, share: float) -> float:
    """The standard deviation of the logarithm of `typical_norm`."""
    return _LOG_RANGE / 2 * records.noise_multiplier(share) / count


def sensitivity(
    records: Records, count: float, clip_norm: float, power: int, share: float
) -> tuple[float, float]:
    """That of a sum (`power` 1) or a second moment (2), and what is left of its `share`.

    A person's records seldom all point one way. Where people are many, a little budget finds how far they do.
    """
    most = clip_norm**power
    part = _REACH_SHARE * share
    if not records.by_person or count < _PEOPLE_PER_NOISE * records.noise_multiplier(part):
        return most, share
    typical = typical_norm(records.reaches(clip_norm, power), count, most, part)
    return min(most, _REACH_CLIP * typical), share - part


def noised_sum(records: Records, count: float, clip_norm: float, share: float) -> tuple[Tensor, float]:
    """The sum of the rows (D), and the standard deviation of the noise on each entry."""
    reach, share = sensitivity(records, count, clip_norm, 1, share)
    return records.sum(clip_norm, share, reach), reach * records.noise_multiplier(share)


def mean(records: Records, count: float, clip_norm: float, share: float, groups: Tensor) -> Tensor:
    total, noise = noised_sum(records, count, clip_norm, share)
    return shrunk(total / count, noise / count, groups)


def shrunk(noised: Tensor, noise: float | Tensor, groups: Tensor) -> Tensor:
    """With each of the `groups` (D) of entries shrunk by how much of it is `noise` (James and Stein)."""
    power = group_means(noised**2, groups)[groups]
    return noised * (1 - noise**2 / power.clamp(min=1e-30)).clamp(min=0)


def half_octaves(size: int) -> Tensor:
    """Groups for entries that come in falling order of size."""
    return (2 * torch.log2(torch.arange(size) + 1.0)).long().unique(return_inverse=True)[1]


def group_means(values: Tensor, groups: Tensor) -> Tensor:
    """The means (...×G) of `values` (...×D) over each of the `groups` (D)."""
    sizes = groups.bincount()
    return values.new_zeros(*values.shape[:-1], len(sizes)).index_add(-1, groups, values) / sizes.clamp(min=1)
