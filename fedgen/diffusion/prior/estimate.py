"""The server's half of the prior: the sites' sums, added up.

Without noise, a class as a whole has the mean and covariance of all its records, however they fall among the
sites. With noise, estimates narrow down from all classes to one class to one site's class, and each level
keeps what its own moments are too noisy to correct. Sites that really differ stay different.
"""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from fedgen.codecs.base import VectorCodec
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.diffusion.prior.released import SiteMoments, scale_of
from fedgen.diffusion.prior.scatter import LEAST_VARIANCE, Covariance, Scatter
from fedgen.diffusion.prior.styles import Styles, weighted_mean
from fedgen.diffusion.prior.total import RosterMoments

# However noisy a class's mean is, this share of the noise's power is taken to be signal.
_LEAST_SIGNAL = 0.3


class Estimate:
    """`modelled` (sites×classes) marks the classes that stand out at each site.

    If it is `tied`, a class is the same at every site, and all classes have one covariance. If it is `even`,
    a class as a whole has each site's style in proportion to that site's size, and not to its cases.

    The `rosters` correct what their members' own moments show of each class as a whole.
    """

    def __init__(
        self,
        codec: VectorCodec,
        sites: Sequence[SiteMoments],
        modelled: Tensor,
        *,
        tied: bool,
        even: bool,
        rosters: Sequence[RosterMoments] = (),
    ) -> None:
        self._codec = codec
        self._sites = sites
        self._detailed = modelled & (not tied)
        self._scale = scale_of(codec).double()
        self._of_class = lru_cache(maxsize=1)(self._class)
        self._factor_of = lru_cache(maxsize=1)(self._factor)

        means, noises, precisions = (torch.stack(parts) for parts in zip(*map(_claims, sites), strict=True))
        stated = torch.stack([site.counts for site in sites]).double().clamp(min=1e-6)
        counts = stated.clamp(min=1)
        styles = _styles(means, precisions, counts, modelled, rosters)
        totals = styles.weights.sum(0)
        variances = (styles.weights * noises).square().sum(0) / totals**2
        of_classes = styles.means
        for roster in rosters:
            expected = of_classes + weighted_mean(styles.offsets[roster.members], roster.shares)
            gain = variances / (variances + roster.variances)
            of_classes = of_classes + gain[:, None] * (roster.means - expected)
            variances, totals = (1 - gain) * variances, totals + 1 / (roster.variances + 1 / roster.counts)
        self._rosters = [(roster, of_classes + styles.offsets[roster.members]) for roster in rosters]
        self._sizes = _sizes(precisions, float((noises * stated).median())).minimum(counts)
        pooled = weighted_mean(styles.offsets, self._sizes)
        self._offsets = styles.offsets - pooled
        self._means = _denoised(of_classes, variances, totals, self._within) + pooled
        self._evening = torch.zeros_like(pooled)
        if even:
            self._evening += weighted_mean(styles.lasting, self._sizes.sum(1, keepdim=True).expand_as(counts))
            self._evening -= weighted_mean(styles.lasting, self._sizes)

    def mixture(self, site: int, label: int) -> Mixture:
        """Of one site's class. One past the last site stands for all of them."""
        mean = self._means[label]
        if site == len(self._sites) or not self._detailed[site, label]:
            return self._gaussian(mean + self._evening[label], self._whole(label))
        if clusters := self._sites[site].clusters(label):
            return clusters
        covariance, scatters = self._of_class(label)
        if len(self._sites) > 1:
            centre, offsets, noises = self._sites[site].means()
            mean = mean + covariance.shrunk(centre + offsets[label] - mean, noises[label])
        if site in scatters and len(scatters) > 1:
            covariance = scatters[site].covariance(covariance)
        return self._gaussian(mean, covariance)

    def _gaussian(self, mean: Tensor, covariance: Covariance) -> Mixture:
        return Mixture(torch.ones(1), (mean * self._scale).float()[None], self._factor_of(covariance))

    def _whole(self, label: int) -> Covariance:
        covariance, scatters = self._of_class(label)
        return self._with_between(covariance, slice(label, label + 1)) if scatters else self._common

    @cached_property
    def _common(self) -> Covariance:
        return self._with_between(self._within, slice(None))

    def _with_between(self, within: Covariance, labels: slice) -> Covariance:
        """With the scatter between the sites. Without it, a style would seem to be a sure sign of a class."""
        sizes = self._sizes[:, labels]
        rows = (self._offsets[:, labels] * (sizes / sizes.sum()).sqrt()[..., None]).flatten(0, 1)
        return Covariance.of(within.matrix() + rows.T @ rows)

    @cached_property
    def _within(self) -> Covariance:
        """Of a class at one site."""
        parts = [found for site in self._sites if (found := site.scatter("joint"))]
        parts += self._shared("joint")
        by_class = (list(self._scatters(label).values()) for label in range(self._detailed.shape[1]))
        parts += [Scatter.combined(found) for found in by_class if found]
        usual = Covariance.diagonal(self._scale**2)
        if not parts:
            return usual
        whole = Scatter.combined(parts)
        # No public spread tells which directions of separable latents matter.
        return whole.along_its_own_directions() if self._codec.separable else whole.covariance(usual)

    def _class(self, label: int) -> tuple[Covariance, dict[int, Scatter]]:
        if not (scatters := self._scatters(label)):
            return self._within, scatters
        return Scatter.combined(list(scatters.values())).covariance(self._within), scatters

    def _scatters(self, label: int) -> dict[int, Scatter]:
        """By site. The rosters' come after the last."""
        sites = self._detailed[:, label].nonzero().flatten().tolist()
        own = {site: found for site in sites if (found := self._sites[site].scatter(label))}
        return own | dict(enumerate(self._shared(label), len(self._sites)))

    def _shared(self, of: int | str) -> list[Scatter]:
        return [found for roster, means in self._rosters if (found := roster.scatter(of, means))]

    def _factor(self, covariance: Covariance) -> Tensor:
        """1×d×d. Classes that share a covariance share its memory."""
        return (self._scale[:, None] * covariance.directions * covariance.variances.sqrt()).float()[None]


def _claims(site: SiteMoments) -> tuple[Tensor, Tensor, Tensor]:
    """Each class's mean, its noise and its believed precision. A record's entries vary by about 1."""
    centre, offsets, noises = site.means()
    ceilings = torch.tensor([site.mean_ceilings.get(label, math.inf) for label in range(len(noises))])
    return centre + offsets, noises, (1 / (noises**2 + 1 / site.counts)).minimum(ceilings).clamp(min=1e-30)


def _styles(
    means: Tensor, precisions: Tensor, counts: Tensor, modelled: Tensor, rosters: Sequence[RosterMoments]
) -> Styles:
    """A roster's sites spend little on their class means, so their overall means count as one more class."""
    if not rosters:
        return Styles.of(means, precisions, counts, modelled)
    gaps, overall = torch.zeros_like(means[:, 0]), torch.full((len(means),), 1e-30, dtype=torch.float64)
    for roster in rosters:
        gaps[roster.members], overall[roster.members] = roster.styles()
    columns = ((means, gaps), (precisions, overall), (counts, counts.sum(1)), (modelled, overall > 1e-30))
    found = Styles.of(*(torch.cat([table, more[:, None]], dim=1) for table, more in columns))
    return Styles(found.means[:-1], found.weights[:, :-1], found.offsets[:, :-1], found.lasting[:, :-1])


def _sizes(precisions: Tensor, noise: float) -> Tensor:
    """How many records give these precisions, where sums have this `noise`. A stated count could be false."""
    return (precisions + (precisions**2 + 4 * precisions * noise**2).sqrt()) / 2


def _denoised(means: Tensor, noises: Tensor, weights: Tensor, covariance: Covariance) -> Tensor:
    """Class means (K×d) that have noise of these variances (K), each drawn towards the mean of all.

    Classes are taken to differ most along the directions in which their records vary most.
    """
    shares = weights / weights.sum()
    centre = shares @ means
    offsets = (means - centre) @ covariance.directions
    noises = (noises * (1 - 2 * shares) + shares**2 @ noises)[:, None]
    power = (offsets.square().mean(1, keepdim=True) - noises).maximum(_LEAST_SIGNAL * noises)
    # An error in a class's count scales its mean, so its power is taken half-way to that of the usual class.
    power = (power * power.median()).sqrt()
    spreads = covariance.variances.clamp(min=LEAST_VARIANCE * covariance.variances.mean()) ** (1 / 3)
    signal = power * spreads / spreads.mean()
    return centre + offsets * signal / (signal + noises).clamp(min=1e-30) @ covariance.directions.T
