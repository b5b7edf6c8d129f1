"""The private closed-form prior: a Gaussian mixture for each class, from noised moments alone.

It narrows down from the site to a class to a cluster. Each level starts from the Gaussian of the one above,
and keeps what its own records are too few to correct. Every size and clip norm follows from the settings, a
noised count or an earlier release.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedgen.config.settings import PriorSettings
from fedgen.diffusion import clusters, moments
from fedgen.diffusion.descriptions import Descriptions
from fedgen.diffusion.mixture import Mixture
from fedgen.privacy.statistics import Records

# The strength of some records is their noised count over the noise multiplier of their whole allowance.
_STRENGTH_PER_COEFFICIENT, _FEWEST_COEFFICIENTS = 12.0, 64
_STRENGTH_PER_DIMENSION = 2.0
_STRENGTH_PER_COMPONENT = 400.0
_RECORDS_PER_COMPONENT = 200.0

# The shares for a site's several classes together, and for a class's several clusters together.
_SITE_SHARE, _CLASS_SHARE = 0.5, 0.3
# No image's description is much longer.
_LONGEST = 60.0
# In units of the rows' typical norm.
_MEAN_CLIP = 1.1
# Gives back about the variance that clipping took.
_INFLATE = 1.15
_CLUSTER_DIRECTIONS = 12


@dataclass(frozen=True)
class _Gaussian:
    """Of `count` records, by a noised count."""

    count: float
    mean: Tensor
    covariance: Tensor

    def axes(self) -> tuple[Tensor, Tensor]:
        """The variances (d), largest first, and their directions (the columns of d×d)."""
        variances, directions = torch.linalg.eigh(self.covariance)
        return variances.flip(0).clamp(min=1e-12), directions.flip(1)

    def factor(self) -> Tensor:
        ridge = 1e-6 * self.covariance.diagonal().mean() + 1e-12
        return torch.linalg.cholesky(self.covariance + ridge * torch.eye(len(self.mean)))


def fit_mixtures(
    latents: Records,
    labels: Tensor,
    counts: Mapping[int, float],
    descriptions: Descriptions,
    settings: PriorSettings,
    generator: torch.Generator,
) -> dict[int, Mixture]:
    """Spend the allowance of `latents`, each of whose `labels` is among those of the noised `counts`."""
    weights, total = descriptions.weights, sum(counts.values())
    coefficients = max(_FEWEST_COEFFICIENTS, int(_strength(latents, total) / _STRENGTH_PER_COEFFICIENT))
    size = min(len(weights), descriptions.envelope_size + min(settings.dimensions, coefficients))
    records = latents.map(lambda rows: descriptions.describe(rows) * weights)

    share = min(0.4, max(0.02, 2 / math.sqrt(_strength(records, total))))
    centre, variance = _outline(records.portion(share), total, descriptions.groups)
    records = records.map(lambda rows: rows[:, :size]).portion(1 - share)
    site, left = _Gaussian(total, centre[:size], torch.diag(variance[:size])), 1.0
    if len(counts) > 1:
        site, left = _corrected(site, records.portion(_SITE_SHARE), total, last=False), 1 - _SITE_SHARE

    classes, mixtures = records.split_by(labels, max(counts) + 1, left), {}
    for label, count in counts.items():
        found = _components(site, classes[label], count, settings.components, generator)
        sizes = torch.tensor([one.count for one in found])
        mixtures[label] = Mixture(
            weights=sizes / sizes.sum(),
            means=torch.stack([one.mean for one in found]) / weights[:size],
            factors=torch.stack([one.factor() for one in found]) / weights[:size, None],
        ).to(torch.device("cpu"))
    return mixtures


def _strength(records: Records, count: float) -> float:
    return count / max(records.noise_multiplier(), 1e-3)


def _outline(records: Records, count: float, groups: Tensor) -> tuple[Tensor, Tensor]:
    """A first mean (D), and the variance (D) about it, which is one value in each group."""
    radius = moments.typical_norm(records, count, _LONGEST, 0.04)
    centre = moments.mean(records, count, _MEAN_CLIP * radius, 0.62, groups)

    shift, sizes = centre.float(), groups.bincount()
    group_norms = records.map(lambda rows: (moments.group_means((rows - shift) ** 2, groups) * sizes).sqrt())
    radius = moments.typical_norm(group_norms, count, _LONGEST, 0.04)
    clip_norm = 1.5 * radius
    norms = group_norms.sum(clip_norm, 0.3) / count
    norms = norms.clamp(min=max(clip_norm * group_norms.noise_multiplier(0.3) / count, 1e-3 * radius))
    norms = norms * radius / norms.norm()
    return centre, (norms**2 / sizes)[groups]


def _corrected(guess: _Gaussian, records: Records, count: float, *, last: bool = True) -> _Gaussian:
    """The records' own mean, and their own covariance in as many of the guess's main directions as shows."""
    variances, directions = guess.axes()
    # Half-way to white, so that the coarse directions do not use up the clip norm of the fine ones.
    scale = (variances + variances.mean() / 100) ** 0.25
    shift, axes, expected = guess.mean.float(), (directions / scale).float(), variances / scale**2
    records, strength = records.map(lambda rows: (rows - shift) @ axes), _strength(records, count)

    # The weaker the records, the more of what can be learned about them lies in their mean.
    share = min(0.85, max(0.1, 9 / math.sqrt(strength))) if last else 0.1
    radius = moments.typical_norm(records, count, 4 * math.sqrt(expected.sum()), 0.02)
    octaves = (2 * torch.log2(torch.arange(len(scale)) + 1.0)).long().unique(return_inverse=True)[1]
    mean = moments.mean(records, count, _MEAN_CLIP * radius, share, octaves)

    expected = expected * ((radius**2 - mean.square().sum()) / expected.sum()).clamp(0.3, 1)
    main = min(len(scale), max(4, int(strength / _STRENGTH_PER_DIMENSION)))
    offset, covariance = mean[:main].float(), torch.diag(expected)
    centred, clip_norm = records.map(lambda rows: rows[:, :main] - offset), math.sqrt(expected[:main].sum())
    covariance[:main, :main] = _INFLATE * moments.covariance(
        centred, count, clip_norm, 0.98 - share, covariance[:main, :main] / _INFLATE
    )
    back = directions * scale
    return _Gaussian(count, guess.mean + back @ mean, back @ covariance @ back.T)


def _components(
    site: _Gaussian, records: Records, count: float, most: int, generator: torch.Generator
) -> list[_Gaussian]:
    """One class's Gaussian or, if it is large enough, one for each cluster along its main directions."""
    wanted = int(
        min(most, _strength(records, count) / _STRENGTH_PER_COMPONENT, count / _RECORDS_PER_COMPONENT)
    )
    if wanted < 2:
        return [_corrected(site, records, count)]
    whole = _corrected(site, records.portion(_CLASS_SHARE), count, last=False)
    records = records.portion(1 - _CLASS_SHARE)
    variances, directions = (part[..., :_CLUSTER_DIRECTIONS] for part in whole.axes())
    shift, axes = whole.mean.float(), directions.float()

    def along(rows: Tensor) -> Tensor:
        return (rows - shift) @ axes

    centres = clusters.k_means(records.portion(0.1).map(along), variances, wanted, generator)
    between = centres.var(0, correction=0).clamp(max=0.8 * variances)
    within = whole.covariance - directions * between @ directions.T
    parts, found = records.split(lambda rows: clusters.nearest(centres, along(rows)), wanted, 0.9), []
    for centre, part in zip(centres, parts, strict=True):
        size = part.count(0.01)
        if size > max(count / wanted / 10, 3 * part.noise_multiplier(0.01)):
            guess = _Gaussian(size, whole.mean + directions @ centre, within)
            found.append(_corrected(guess, part.portion(0.99), size))
    return found or [whole]
