"""The server's half of the prior. Sites that hold one class estimate the same thing, each with its own noise.

So estimates narrow down from all classes to one class to one site's class, and each level keeps what its
own moments are too noisy to correct. Sites that really differ stay different.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from fedgen.codecs.base import VectorCodec
from fedgen.diffusion import moments
from fedgen.diffusion.prior.mixture import Mixture, factor
from fedgen.diffusion.prior.scatter import Covariance, Scatter
from fedgen.diffusion.prior.statistics import SiteStatistics, scale_of


@dataclass(frozen=True, eq=False)
class _Mean:
    """Of `count` records, with this `noise` on each entry. The `ceiling` bounds its weight in a pool."""

    value: Tensor
    noise: float
    count: float
    ceiling: float = math.inf

    @classmethod
    def pooled(cls, parts: Sequence["_Mean"]) -> "_Mean":
        """Each part weighs by its precision. A record's entries vary by about 1."""
        stated = [(one.noise, one.count, one.ceiling) for one in parts]
        noises, counts, ceilings = torch.tensor(stated, dtype=torch.float64).T
        weights = (1 / (noises**2 + 1 / counts)).minimum(ceilings)
        shares = weights / weights.sum()
        value = shares @ torch.stack([one.value for one in parts])
        return cls(value, float((shares * noises).norm()), float(counts.sum()))

    def towards(self, expected: Tensor, covariance: Covariance) -> Tensor:
        """Means differ most along the directions in which records vary most."""
        turned, groups = (
            covariance.directions.T @ (self.value - expected),
            moments.half_octaves(len(expected)),
        )
        return expected + covariance.directions @ moments.shrunk(turned, self.noise, groups)


class PooledPrior:
    """`counts` (sites×classes) are the sites' noised counts, and `modelled` marks those that stand out.

    `remainder` (sites×classes) has the weights with which the other sums are added up, which are 0 for a
    class whose pooled count does not stand out either.
    """

    def __init__(
        self,
        codec: VectorCodec,
        sites: Sequence[SiteStatistics],
        counts: Tensor,
        modelled: Tensor,
        remainder: Tensor,
    ) -> None:
        self._sites, self._modelled, self._scale = sites, modelled, scale_of(codec).double()
        self._means: list[dict[int | None, _Mean]] = [{} for _ in counts.T]
        rest = torch.zeros(len(self._means), *codec.shape, dtype=torch.float64)
        variances = torch.zeros(len(self._means), dtype=torch.float64)
        for site, (own, sizes, large) in enumerate(zip(sites, counts.double(), modelled, strict=True)):
            centre, sums, noise = own.sums()
            sums = sums + sizes[:, None] * centre
            rest += remainder[site, :, None] * sums
            variances += (remainder[site] * noise) ** 2
            for label in large.nonzero().flatten().tolist():
                size = max(1.0, float(sizes[label]))
                mean = _Mean(sums[label] / size, float(noise[label]) / size, size, own.mean_ceiling(label))
                self._means[label][site] = mean
        for label in remainder.any(0).nonzero().flatten().tolist():
            size = max(1.0, float((remainder * counts)[:, label].sum()))
            self._means[label][None] = _Mean(rest[label] / size, math.sqrt(variances[label]) / size, size)
        self._of_class = lru_cache(maxsize=1)(self._class)

    def mixture(self, site: int | None, label: int) -> Mixture:
        """Of one site's class or, for no `site`, of the remainder."""
        if site is not None and (clusters := self._sites[site].clusters(label)):
            return clusters
        mean, covariance, scatters = self._of_class(label)
        if len(self._means[label]) > 1:
            mean = self._means[label][site].towards(mean, covariance)
        if site in scatters and len(scatters) > 1:
            covariance = scatters[site].covariance(covariance)
        return self._gaussian(mean, covariance)

    def _gaussian(self, mean: Tensor, covariance: Covariance) -> Mixture:
        factors = factor(covariance.matrix()) * self._scale[:, None]
        return Mixture(torch.ones(1), (mean * self._scale)[None], factors[None]).to(torch.device("cpu"))

    def _class(self, label: int) -> tuple[Tensor, Covariance, dict[int | None, Scatter]]:
        (centre, covariance), scatters = self._overall, self._scatters(label)
        if scatters:
            covariance = Scatter.pooled(list(scatters.values())).covariance(covariance)
        return (
            _Mean.pooled(list(self._means[label].values())).towards(centre, covariance),
            covariance,
            scatters,
        )

    @cached_property
    def _overall(self) -> tuple[Tensor, Covariance]:
        """The mean of all classes, and the covariance within them."""
        parts = [found for site in self._sites if (found := site.scatter("joint"))]
        by_class = (list(self._scatters(label).values()) for label in range(len(self._means)))
        parts += [Scatter.pooled(found) for found in by_class if found]
        usual = Covariance.diagonal(self._scale**2)
        centre = _Mean.pooled([mean for means in self._means for mean in means.values()]).value
        return centre, Scatter.pooled(parts).covariance(usual) if parts else usual

    def _scatters(self, label: int) -> dict[int | None, Scatter]:
        sites = self._modelled[:, label].nonzero().flatten().tolist()
        return {site: found for site in sites if (found := self._sites[site].scatter(label))}
