"""The server's half of the prior. Sites that hold one class estimate the same thing, each with its own noise.

So estimates narrow down from all classes to one class to one site's class, and each level keeps what its
own moments are too noisy to correct. Sites that really differ stay different.
"""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from fedgen.codecs.base import VectorCodec
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.diffusion.prior.released import SiteMoments, scale_of
from fedgen.diffusion.prior.scatter import Covariance, Scatter

# However noisy a class's mean is, this share of the noise's power is taken to be signal.
_LEAST_SIGNAL = 0.3
# Of the mean variance. Classes may differ even where their records seem not to vary.
_LEAST_VARIANCE = 0.05


def expected_counts(counts: Tensor, noise: float | Tensor) -> Tensor:
    """Sites×classes: noised counts, drawn towards their site's mean as far as they differ only by `noise`."""
    variances, means = torch.var_mean(counts, 1, keepdim=True)
    return (means + (counts - means) * (1 - noise**2 / variances.clamp(min=1e-9)).clamp(min=0)).clamp(min=0)


class Estimate:
    """`detailed` (sites×classes) marks where a site's class may differ from the class as a whole."""

    def __init__(self, codec: VectorCodec, sites: Sequence[SiteMoments], detailed: Tensor) -> None:
        self._codec = codec
        self._sites = sites
        self._detailed = detailed
        self._scale = scale_of(codec).double()
        self._of_class = lru_cache(maxsize=1)(self._class)
        self._factor_of = lru_cache(maxsize=1)(self._factor)

    def mixture(self, site: int, label: int) -> Mixture:
        """Of one site's class. One past the last site stands for all of them."""
        is_detailed = site < len(self._sites) and self._detailed[site, label]
        if is_detailed and (clusters := self._sites[site].clusters(label)):
            return clusters
        mean = self._means[label]
        covariance, scatters = self._of_class(label)
        if is_detailed and len(self._sites) > 1:
            centre, offsets, noises = self._sites[site].means()
            mean = mean + covariance.shrunk(centre + offsets[label] - mean, noises[label])
        if site in scatters and len(scatters) > 1:
            covariance = scatters[site].covariance(covariance)
        return Mixture(torch.ones(1), (mean * self._scale).float()[None], self._factor_of(covariance))

    @cached_property
    def _covariance(self) -> Covariance:
        """Within all classes."""
        parts = [found for site in self._sites if (found := site.scatter("joint"))]
        by_class = (list(self._scatters(label).values()) for label in range(self._detailed.shape[1]))
        parts += [Scatter.combined(found) for found in by_class if found]
        usual = Covariance.diagonal(self._scale**2)
        if not parts:
            return usual
        whole = Scatter.combined(parts)
        # No public spread tells which directions of separable latents matter.
        return whole.spiked() if self._codec.separable else whole.covariance(usual)

    @cached_property
    def _means(self) -> Tensor:
        """Classes×d. Each site's mean weighs by its precision. A record's entries vary by about 1."""
        classes = self._detailed.shape[1]
        totals = torch.zeros(classes, len(self._scale), dtype=torch.float64)
        weights = torch.zeros(classes, dtype=torch.float64)
        variances = torch.zeros_like(weights)
        for site in self._sites:
            centre, offsets, noises = site.means()
            ceilings = torch.tensor([site.mean_ceilings.get(label, math.inf) for label in range(classes)])
            weight = (1 / (noises**2 + 1 / site.counts)).minimum(ceilings).clamp(min=1e-30)
            totals += weight[:, None] * (centre + offsets)
            weights += weight
            variances += (weight * noises) ** 2
        return _denoised(totals / weights[:, None], variances / weights**2, weights, self._covariance)

    def _class(self, label: int) -> tuple[Covariance, dict[int, Scatter]]:
        if not (scatters := self._scatters(label)):
            return self._covariance, scatters
        return Scatter.combined(list(scatters.values())).covariance(self._covariance), scatters

    def _scatters(self, label: int) -> dict[int, Scatter]:
        sites = self._detailed[:, label].nonzero().flatten().tolist()
        return {site: found for site in sites if (found := self._sites[site].scatter(label))}

    def _factor(self, covariance: Covariance) -> Tensor:
        """1×d×d. Classes that share a covariance share its memory."""
        return (self._scale[:, None] * covariance.directions * covariance.variances.sqrt()).float()[None]


def _denoised(means: Tensor, noises: Tensor, weights: Tensor, covariance: Covariance) -> Tensor:
    """Class means (K×d) that have noise of these variances (K), each drawn towards the mean of all.

    Classes are taken to differ most along the directions in which their records vary most.
    """
    shares = weights / weights.sum()
    centre = shares @ means
    offsets = (means - centre) @ covariance.directions
    noises = (noises * (1 - 2 * shares) + shares**2 @ noises)[:, None]
    power = (offsets.square().mean(1, keepdim=True) - noises).maximum(_LEAST_SIGNAL * noises)
    spreads = covariance.variances.clamp(min=_LEAST_VARIANCE * covariance.variances.mean()).sqrt()
    signal = power * spreads / spreads.mean()
    return centre + offsets * signal / (signal + noises).clamp(min=1e-30) @ covariance.directions.T
