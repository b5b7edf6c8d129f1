"""The prior on a pretrained encoder's features: a Gaussian for each class, all with one covariance.

Classes are nearly linearly separable there, and no public scale tells which directions matter. So the whole
budget goes to class sums and one scatter matrix, which the server adds up over the sites.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedgen.diffusion import moments
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.diffusion.prior.scatter import Covariance, Scatter
from fedgen.diffusion.prior.statistics import SiteStatistics
from fedgen.privacy.checkpoint import prefixed
from fedgen.privacy.statistics import Records

# In units of the rows' typical norm. Nearly all rows are clipped, and so their sums are scaled back.
_CLIP = 0.8
_RADIUS_SHARE = 0.015
# How far the logarithm of a set's typical norm usually lies from that of the uncentred rows.
_RADIUS_SPREAD = 0.5
# However noisy a class's mean is, this share of the noise's power is taken to be signal.
_LEAST_SIGNAL = 0.3


def measure(labelled: Records, counts: Tensor, longest: float) -> dict[str, Tensor]:
    """Spend the allowance of these rows, each a latent and then its label. `counts` are noised.

    Every site, an empty one too, releases the same tensors of `SiteStatistics`.
    """
    total, classes = max(1.0, float(counts.sum())), len(counts)
    strength = total / max(labelled.noise_multiplier(), 1e-3)
    # The weaker the records, the more it takes to centre them, and the less their scatter can show.
    for_centre = min(0.2, max(0.015, 2.2 * strength**-0.5))
    left = 1 - for_centre - _RADIUS_SHARE
    for_sums = left * min(0.8, max(0.3, 1.6 * (strength / classes) ** -0.23))

    found, noise = moments.noised_sum(labelled.map(lambda rows: rows[:, :-1]), total, longest, for_centre)
    centre = _shrunk(found, noise).float() / total
    shift = torch.cat([centre, torch.zeros(1)])
    centred = labelled.map(lambda rows: rows - shift)
    radius = _radius(centred.map(lambda rows: rows[:, :-1]), total, longest)

    scale = 1 / _CLIP if noise else 1
    parts = centred.split(lambda rows: rows[:, -1], classes, for_sums)
    sums, noises = torch.empty(classes, len(centre)), torch.empty(classes)
    for label, part in enumerate(part.map(lambda rows: rows[:, :-1]) for part in parts):
        found, noise = moments.noised_sum(part, float(counts[label]), _CLIP * radius, 1.0)
        sums[label], noises[label] = scale * found, scale * noise

    offsets = _shrunk(sums, noises[:, None]) / counts.maximum(noises / radius * 4).clamp(min=1)[:, None]
    within = centred.portion(left - for_sums).map(lambda rows: rows[:, :-1] - offsets[rows[:, -1].long()])
    statistics = prefixed("prior.all.", {"centre": centre, "sums": sums, "noise": noises})
    return statistics | prefixed("prior.joint.", Scatter.of_radius(within, total, radius, 1.0).tensors())


def _shrunk(noised: Tensor, noise: float | Tensor) -> Tensor:
    """Each row, by how much of it is noise (James and Stein)."""
    return noised * (1 - noise**2 / noised.square().mean(-1, keepdim=True).clamp(min=1e-30)).clamp(min=0)


def _radius(centred: Records, count: float, longest: float) -> float:
    """Where the estimate is noisy it errs towards `longest`: too small a radius would overstate precision."""
    noise = moments.typical_norm_noise(centred, count, _RADIUS_SHARE)
    trust = 1 / (1 + (noise / _RADIUS_SPREAD) ** 2)
    return longest ** (1 - trust) * moments.typical_norm(centred, count, 3 * longest, _RADIUS_SHARE) ** trust


def expected_counts(counts: Tensor, noise: float | Tensor) -> Tensor:
    """Sites×classes: noised counts, drawn towards their site's mean as far as they differ only by `noise`."""
    variances, means = torch.var_mean(counts, 1, keepdim=True)
    return (means + (counts - means) * (1 - noise**2 / variances.clamp(min=1e-9)).clamp(min=0)).clamp(min=0)


class SharedPrior:
    """`counts` (sites×classes) are from `expected_counts`."""

    def __init__(self, sites: Sequence[SiteStatistics], counts: Tensor) -> None:
        scatters = [found for site in sites if (found := site.scatter("joint"))]
        size = sites[0].size
        covariance = Scatter.pooled(scatters).spiked() if scatters else Covariance.diagonal(torch.ones(size))
        self._factor = (covariance.directions * covariance.variances.sqrt()).float()

        # Each site adds terms that follow from its own release, weighted by their precision.
        totals = torch.zeros(counts.shape[1], size, dtype=torch.float64)
        weights, variances = totals.new_zeros(2, len(totals))
        for site, sizes in zip(sites, counts.double(), strict=True):
            centre, sums, noise = site.sums()
            weight = sizes / (noise**2 + sizes.clamp(min=1) * covariance.variances.mean())
            ceilings = sizes.new_tensor([site.mean_ceiling(label) for label in range(len(sizes))])
            weight = weight.minimum(ceilings / sizes)
            totals += weight[:, None] * (sums + sizes[:, None] * centre)
            weights, variances = weights + weight * sizes, variances + (weight * noise) ** 2
        weights = weights.clamp(min=1e-30)
        self.means = _denoised(totals / weights[:, None], variances / weights**2, weights, covariance).float()

    def mixture(self, label: int) -> Mixture:
        return Mixture(torch.ones(1), self.means[label, None], self._factor[None])


def _denoised(means: Tensor, noises: Tensor, weights: Tensor, covariance: Covariance) -> Tensor:
    """Class means (K×d) that have noise of these variances (K), each drawn towards the mean of all.

    Classes are taken to differ most along the directions in which their records vary most.
    """
    shares = weights / weights.sum()
    centre = shares @ means
    offsets = (means - centre) @ covariance.directions
    noises = (noises * (1 - 2 * shares) + shares**2 @ noises)[:, None]
    power = (offsets.square().mean(1, keepdim=True) - noises).maximum(_LEAST_SIGNAL * noises)
    signal = power * covariance.variances.sqrt() / covariance.variances.sqrt().mean()
    return centre + offsets * signal / (signal + noises).clamp(min=1e-30) @ covariance.directions.T
