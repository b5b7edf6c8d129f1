"""Private estimates of scale, mean and covariance. Each divides by a noised count and undoes some noise."""

import math

import torch
from torch import Tensor

from fedgen.privacy.statistics import Records

# A typical norm is looked for between a known upper bound and this many e-folds below it.
_LOG_RANGE = 4.0
# The width, in units of the noise, over which the density of eigenvalues is smoothed.
_RESOLUTION = 1.5
_REACH_SHARE, _REACH_CLIP, _PEOPLE_PER_NOISE = 0.04, 1.2, 10.0


def typical_norm(records: Records, count: float, bound: float, share: float) -> float:
    """The geometric mean of the rows' norms, which are taken to be at most `bound`."""
    half = _LOG_RANGE / 2
    middle = math.log(bound) - half
    logs = records.map(lambda rows: (rows.norm(dim=1, keepdim=True).log() - middle).clamp(-half, half))
    return math.exp(middle + float((logs.sum(half, share) / count).clamp(-half, half)))


def sensitivity(
    records: Records, count: float, clip_norm: float, power: int, share: float
) -> tuple[float, float]:
    """That of a sum (`power` 1) or a second moment (2), and what is left of its `share`.

    A person's records seldom all point one way. Where people are many, a little budget finds how far they do.
    """
    most, part = clip_norm**power, _REACH_SHARE * share
    if not records.by_person or count < _PEOPLE_PER_NOISE * records.noise_multiplier(part):
        return most, share
    typical = typical_norm(records.reaches(clip_norm, power), count, most, part)
    return min(most, _REACH_CLIP * typical), share - part


def mean(records: Records, count: float, clip_norm: float, share: float, groups: Tensor) -> Tensor:
    """The mean row, with each of the `groups` (D) of columns shrunk by how much of it is noise."""
    reach, share = sensitivity(records, count, clip_norm, 1, share)
    noised = records.sum(clip_norm, share, reach) / count
    noise = (reach * records.noise_multiplier(share) / count) ** 2
    power = group_means(noised**2, groups)[groups]
    return noised * (1 - noise / power.clamp(min=1e-30)).clamp(min=0)


def group_means(values: Tensor, groups: Tensor) -> Tensor:
    """The means (...×G) of `values` (...×D) over each of the `groups` (D)."""
    sizes = groups.bincount()
    return values.new_zeros(*values.shape[:-1], len(sizes)).index_add(-1, groups, values) / sizes.clamp(min=1)


def covariance(records: Records, count: float, clip_norm: float, share: float, expected: Tensor) -> Tensor:
    """The second moment (D×D) of centred rows, which falls back to `expected` where noise hides it."""
    reach, share = sensitivity(records, count, clip_norm, 2, share)
    noised = records.second_moment(clip_norm, share, reach) / count
    noise = reach * records.noise_multiplier(share) / count / math.sqrt(2)
    trace_noise = 2 * len(noised) * noise**2
    surprise = noised.trace() - expected.trace()
    trust = float(surprise**2 / (surprise**2 + trace_noise + 1e-30))
    expected = expected * (1 + trust * surprise / expected.trace()).clamp(min=0.1)
    values, directions = torch.linalg.eigh(expected + _without_noise(noised - expected, noise))
    return directions * values.clamp(min=0) @ directions.T


def _without_noise(matrix: Tensor, noise: float) -> Tensor:
    """Estimate a symmetric matrix from a copy with independent `noise` on each entry.

    Noise pushes eigenvalues apart, by an amount that follows from their own density; this moves them
    back (the rotation-invariant estimator of Bun, Allez, Bouchaud and Potters, arXiv 1502.06736).
    """
    if noise == 0:
        return matrix
    values, directions = torch.linalg.eigh(matrix)
    gaps = values[:, None] - values
    repulsion = (gaps / (gaps**2 + (_RESOLUTION * noise) ** 2)).sum(1)
    return directions * (values - 2 * noise**2 * repulsion) @ directions.T
