"""The private closed-form prior: a Gaussian mixture for one class, from noised moments alone.

Every size and clip norm here follows from the settings, the noised count or an earlier release.
"""

import math
from functools import partial

import torch
from torch import Tensor

from fedgen.config.settings import PriorSettings
from fedgen.diffusion import moments
from fedgen.diffusion.mixture import Mixture
from fedgen.privacy.statistics import Records

# A class's strength is its noised count over the noise multiplier of its whole allowance.
_STRENGTH_PER_DIMENSION = 5.0
_STRENGTH_PER_COMPONENT = 400.0
_RECORDS_PER_COMPONENT = 200.0

# Clip norms, in units of the rows' typical norm.
_MEAN_CLIP = 1.3
_MOMENT_CLIP = 1.0
# Gives back about the variance that clipping took.
_INFLATE = 1.15
# Independent coefficients look like noise, so the tail gets only this part of its variance.
_TAIL = 0.5
# Of a class with several components, the share that goes to the class as a whole.
_CLASS_SHARE = 0.3

_CLUSTER_DIRECTIONS = 12
_CLUSTER_ROUNDS = 5


def fit_mixture(
    records: Records, count: float, bands: Tensor, settings: PriorSettings, generator: torch.Generator
) -> Mixture:
    """Spend the allowance of one class's `records` (rows of D coefficients), of noised number `count`."""
    strength = count / max(records.noise_multiplier(), 1e-3)
    dimensions = min(settings.dimensions, len(bands), max(4, int(strength / _STRENGTH_PER_DIMENSION)))
    components = int(min(strength / _STRENGTH_PER_COMPONENT, count / _RECORDS_PER_COMPONENT))
    components = max(1, min(settings.components, components))

    # The weaker the class, the more of what can be learned about it lies in its mean.
    outline_share = min(0.6, max(0.04, 3 / math.sqrt(strength)))
    centre, variance = _outline(records.portion(outline_share), count, bands)

    # Half-way to white, so that the coarse directions do not use up the clip norm of the fine ones.
    scale = variance[:dimensions] ** 0.25
    shift, divisor = centre[:dimensions].float(), scale.float()
    head = records.portion(1 - outline_share).map(lambda rows: (rows[:, :dimensions] - shift) / divisor)
    expected = torch.diag(variance[:dimensions] / scale**2)
    if components == 1:
        found = [(count, *_gaussian(head, count, expected, bands[:dimensions]))]
    else:
        mean, covariance = _gaussian(head.portion(_CLASS_SHARE), count, expected, bands[:dimensions])
        found = _components(head.portion(1 - _CLASS_SHARE), count, mean, covariance, components, generator)

    sizes, means, covariances = zip(*found, strict=True)
    return Mixture(
        weights=torch.tensor(sizes) / sum(sizes),
        means=centre[:dimensions] + torch.stack(means) * scale,
        covariances=_INFLATE * torch.stack(covariances) * scale[:, None] * scale,
        tail_mean=centre[dimensions:],
        tail_variance=_TAIL * variance[dimensions:],
    ).to(torch.device("cpu"))


def _outline(records: Records, count: float, bands: Tensor) -> tuple[Tensor, Tensor]:
    """A first mean (D), and the variance (D) about it, which is one value in each band."""
    bound = 2 * math.sqrt(len(bands))
    radius = moments.typical_norm(records, count, bound, 0.04)
    centre = moments.mean(records, count, 1.1 * radius, 0.77, bands)

    shift, sizes = centre.float(), bands.bincount()
    band_norms = records.map(lambda rows: (moments.group_means((rows - shift) ** 2, bands) * sizes).sqrt())
    radius = moments.typical_norm(band_norms, count, bound, 0.04)
    clip_norm = 1.5 * radius
    norms = band_norms.sum(clip_norm, 0.15) / count
    floor = max(clip_norm * band_norms.noise_multiplier(0.15) / count, 1e-3 * radius)
    norms = norms.clamp(min=floor)
    norms = norms * radius / norms.norm()
    return centre, (norms**2 / sizes)[bands]


def _gaussian(records: Records, count: float, expected: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (d) and covariance (d×d) of rows that are roughly centred and have about `expected`."""
    radius = moments.typical_norm(records, count, 4 * math.sqrt(expected.trace()), 0.01)
    mean = moments.mean(records, count, _MEAN_CLIP * radius, 0.14, groups)
    shift = mean.float()
    expected = expected * radius**2 / expected.trace()
    centred = records.map(lambda rows: rows - shift)
    return mean, moments.covariance(centred, count, _MOMENT_CLIP * radius, 0.85, expected)


def _components(
    records: Records, count: float, mean: Tensor, covariance: Tensor, wanted: int, generator: torch.Generator
) -> list[tuple[float, Tensor, Tensor]]:
    """Cluster a class along its main directions, and give each cluster's size, mean and covariance."""
    variances, directions = (part.flip(-1) for part in torch.linalg.eigh(covariance))
    variances = variances.clamp(min=1e-12)
    main = directions[:, :_CLUSTER_DIRECTIONS]
    # In the class's own axes, a cluster's mean can be shrunk direction by direction.
    shift, axes = mean.float(), directions.float()
    rotated = records.map(lambda rows: (rows - shift) @ axes)
    centres = _k_means(rotated.portion(0.1), variances[: main.shape[1]], wanted, generator)

    groups = (2 * torch.log2(torch.arange(len(mean)) + 1.0)).long().unique(return_inverse=True)[1]
    within = variances.clone()
    within[: main.shape[1]] = (within[: main.shape[1]] - centres.var(0, correction=0)).clamp(
        min=within[: main.shape[1]] / 5
    )
    found = []
    for centre, cluster in zip(centres, rotated.split(partial(_nearest, centres), wanted, 0.9), strict=True):
        size = cluster.count(0.01)
        if size > max(count / wanted / 10, 3 * cluster.noise_multiplier(0.01)):
            start = torch.nn.functional.pad(centre, (0, len(mean) - len(centre)))
            centred = cluster.portion(0.99).map(partial(torch.add, -start.float()))
            offset, spread = _gaussian(centred, size, torch.diag(within), groups)
            found.append((size, mean + directions @ (start + offset), directions @ spread @ directions.T))
    return found or [(count, mean, covariance)]


def _k_means(records: Records, variances: Tensor, clusters: int, generator: torch.Generator) -> Tensor:
    """Centres (K×m) in the rows' first m columns, which have mean zero and these `variances` (m)."""
    points = records.map(lambda rows: rows[:, : len(variances)])
    centres = torch.randn(clusters, len(variances), generator=generator) * variances.sqrt() / 2
    clip_norm = 1.3 * math.sqrt(variances.sum()) + 1e-9
    for _ in range(_CLUSTER_ROUNDS):
        parts = points.split(partial(_nearest, centres), clusters, 1 / _CLUSTER_ROUNDS)
        sizes = torch.tensor([part.count(0.2) for part in parts])
        sums = torch.stack([part.sum(clip_norm, 0.8) for part in parts])
        centres = sums / sizes.clamp(min=1)[:, None]
        # A nearly empty cluster starts again beside the largest, to take half of it.
        for index in (sizes < sizes.sum() / clusters / 5).nonzero().flatten():
            nudge = torch.randn(len(variances), generator=generator) * variances.sqrt() / 20
            centres[index] = centres[sizes.argmax()] + nudge
    return centres


def _nearest(centres: Tensor, rows: Tensor) -> Tensor:
    return ((rows[:, None, : centres.shape[1]] - centres.float()) ** 2).sum(2).argmin(1)
