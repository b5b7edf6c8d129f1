"""The prior in a release: the moments that a site measures, and the mixtures that follow from them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgen.codecs.base import VectorCodec
from fedgen.codecs.envelopes import band_count
from fedgen.codecs.planes import planes_of
from fedgen.config.settings import Job
from fedgen.diffusion.prior.estimate import Estimate
from fedgen.diffusion.prior.measuring import Measurement
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.diffusion.prior.released import SiteMoments, expected_counts, stored_shapes
from fedgen.diffusion.prior.shared import SHARED_PART, SharedMeasurement, layout_of, shared_shapes
from fedgen.diffusion.prior.total import RosterMoments
from fedgen.privacy.assumption import SHARED
from fedgen.privacy.checkpoint import unprefixed
from fedgen.privacy.sharing import Layout
from fedgen.release import Shapes
from fedgen.strategies import belief, strategy_named
from fedgen.strategies.base import EVIDENCE, ServerWork, SiteWork, count_noise, smallest_class
from fedgen.strategies.belief import Claim, Name
from fedgen.strategies.weighting import class_weights, plan_of, remainder, require_some, totals_of

# The mixture of a site's class. One past the last site stands for the remainder.
Mixtures = Callable[[int, int], Mixture]

# A mean is at most this many times a codec's `longest`, since clipped sums are scaled back.
_LONGEST_MEAN = 1.5
# A scatter's trace is at most this many times the codec's usual one, and its norm at most the usual trace.
_TRACES = 4.0


@dataclass(frozen=True)
class Prior:
    """If it is `tied`, or the codec is separable, a class is one Gaussian, and all have one covariance."""

    job: Job
    codec: VectorCodec
    tied: bool = False

    @property
    def _components(self) -> int:
        return 0 if self.tied or self.codec.separable else self.job.prior.components

    @property
    def layout(self) -> Layout:
        """Of the sums that a roster shares."""
        privacy = self.job.privacy
        classes, size = len(self.job.classes), self.codec.shape[0]
        return layout_of(classes, size, privacy.epsilon, privacy.honest or 1, tied=not self._components)

    def measure(self, work: SiteWork, counts: Tensor) -> dict[str, Tensor]:
        """Spend the plan's entries that `prior_shares` names."""
        held = {label: float(counts[label]) for label in work.present(counts)}
        total = max(1.0, float(counts.sum()))
        # Separable latents need their centre and radius, however rough.
        if total < smallest_class(work.budget.plan, len(counts)) and not self.codec.separable:
            total = 0
        total = max(total, sum(held.values()))
        starts = torch.Generator().manual_seed(self.job.seed)
        known = self.codec, counts, held, total, self._components, starts
        latents, labels = work.latents(self.codec), torch.tensor(work.data.labels)
        if (contribution := work.budget.contribution) is None:
            return Measurement(*known).tensors(work.budget.records("prior", latents).labelled(labels))
        measurement = SharedMeasurement(*known, contribution, self.job.privacy.honest or 1)
        tensors = measurement.tensors(work.budget.records("prior", latents, SHARED).labelled(labels))
        return tensors | {SHARED: contribution.masked(work.budget.stream)}

    def own(self, tensors: Mapping[str, Tensor], counts: Tensor, labels: list[int]) -> dict[int, Mixture]:
        """The mixtures that follow from one site's `tensors` alone."""
        modelled = torch.zeros(len(counts), dtype=torch.bool)
        modelled[labels] = True
        site = SiteMoments(partial(unprefixed, values=tensors), counts.clamp(min=1) * modelled)
        estimate = Estimate(self.codec, [site], modelled[None], tied=not self._components, even=False)
        return {label: estimate.mixture(0, label) for label in labels}

    def pooled(self, work: ServerWork) -> tuple[NDArray[np.float64], Mixtures]:
        """The counts that the server believes (sites and remainder × classes), and each one's mixture."""
        counts = class_weights(work, required=False)
        modelled = torch.from_numpy(counts > 0)
        tied = not self._components
        sites, rosters = self._believed(work, modelled & (not tied))
        even = work.settings.sampling.balance is not False
        estimate = Estimate(self.codec, sites, modelled, tied=tied, even=even, rosters=rosters)
        return require_some(np.vstack([counts, remainder(work, counts)])), estimate.mixture

    def shapes(self, claimed: Shapes, labels: list[int]) -> Shapes:
        detailed = labels if self._components else []
        own = stored_shapes(claimed, detailed, len(self.job.classes), self.codec.shape[0], self._components)
        return {**own, **shared_shapes(self.layout)} if self.job.privacy.is_shared else own

    def sizes(self) -> list[int]:
        """Of one class's covariances, and of a record's bands, which are held in several copies."""
        bands = band_count(self.job.channels) * math.prod(planes_of(self.job).shape[1:])
        return [max(1, self._components) * self.codec.shape[0] ** 2, 8 * bands]

    def _believed(self, work: ServerWork, detailed: Tensor) -> tuple[list[SiteMoments], list[RosterMoments]]:
        """The releases' moments, read as claims, and given the weights that `belief` allows.

        Nothing tells a roster's sites apart in its total, so that counts as one site beside those outside it.
        """
        noise = torch.tensor([[count_noise(plan_of(release))] for release in work.releases])
        stated = torch.stack([release.tensor("counts") for release in work.releases])
        counts = expected_counts(stated, noise)
        plan = strategy_named(self.job.strategy).plan(self.job)
        is_faint = _faint(stated, counts, count_noise(plan))
        sites = [
            SiteMoments(release.tensors, own) for release, own in zip(work.releases, counts, strict=True)
        ]
        multiplier = belief.least_multiplier(plan, "prior", SHARED)

        def weighed(units: list[SiteMoments], is_faint: Tensor, detailed: Tensor) -> list[SiteMoments]:
            ceilings = partial(belief.ceilings, sites=len(units), cap=work.settings.sampling.cap)
            of_means = ceilings(lambda at: self._means(units[at], is_faint[at], multiplier))
            of_scatters = ceilings(lambda at: self._scatters(units[at], detailed[at], multiplier))
            return [
                replace(unit, mean_ceilings=of_means[at], scatter_ceilings=of_scatters[at])
                for at, unit in enumerate(units)
            ]

        totals = totals_of(work.releases)
        rosters = [RosterMoments(self.codec, total, sites, members) for total, members in totals.items()]
        if rosters:
            outside = [at for at, release in enumerate(work.releases) if release.total is None]
            is_small = torch.stack([total.counts < EVIDENCE * total.count_noise for total in totals])
            units = weighed(
                [roster.as_site() for roster in rosters] + [sites[at] for at in outside],
                torch.cat([is_small, is_faint[outside]]),
                torch.cat([~is_small & bool(self._components), detailed[outside]]),
            )
            for roster, unit in zip(rosters, units, strict=False):
                roster.limit_to(unit)
        return weighed(sites, is_faint, detailed), rosters

    def _means(self, site: SiteMoments, is_faint: Tensor, multiplier: float) -> dict[Name, Claim]:
        centre, offsets, noises = site.means()
        claims: dict[Name, Claim] = {}
        for label in site.counts.nonzero().flatten().tolist():
            count = float(site.counts[label])
            noise = float(noises[label])
            mean = centre + offsets[label]
            excess = belief.beyond_noise(mean, noise) / (_LONGEST_MEAN * self.codec.longest)
            least = multiplier * belief.beyond_noise(offsets[label], noise) / count
            claim = Claim(label, mean, count, noise, excess=excess, least_noise=least)
            claims[label] = replace(claim, is_faint=bool(is_faint[label]))
        return claims

    def _scatters(self, site: SiteMoments, detailed: Tensor, multiplier: float) -> dict[Name, Claim]:
        usual = float(self.codec.spread.sum())
        claims: dict[Name, Claim] = {}
        for name in ("joint", *detailed.nonzero().flatten().tolist()):
            if one := site.scatter(name):
                matrix = one.matrix.double()
                norm = belief.beyond_noise(matrix, one.noise)
                trace = belief.beyond_noise(matrix.trace(), one.noise * len(matrix))
                excess = max(norm, trace / _TRACES) / usual
                least = multiplier * norm / (math.sqrt(2) * one.count)
                variance = (usual / len(matrix)) ** 2
                claims[name] = Claim("scatter", matrix, one.count, one.noise, variance, excess, least)
        return claims


def prior_shares(job: Job, share: float) -> dict[str, float]:
    """The plan's entries for a prior with this `share` of the budget."""
    if not job.privacy.is_shared:
        return {"prior": share}
    return {"prior": share * (1 - SHARED_PART), SHARED: share * SHARED_PART}


def _faint(stated: Tensor, expected: Tensor, noise: float) -> Tensor:
    """Sites×classes: the counts that stand out from the job's `noise` neither alone nor with their like.

    A site's own word for its noise would let any count pass for faint.
    """
    is_small = stated.maximum(expected) < EVIDENCE * noise
    totals = (stated.clamp(min=-EVIDENCE * noise) * is_small).sum(0)
    return is_small & (totals < EVIDENCE * noise * is_small.sum(0).sqrt())
