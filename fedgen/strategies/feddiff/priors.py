"""The prior in a release: moments that the server pools or, in the first revision, finished mixtures."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedgen.codecs.base import VectorCodec
from fedgen.codecs.descriptions import Descriptions, descriptions_of
from fedgen.codecs.encoder import encoder_codec_of
from fedgen.codecs.envelopes import band_count
from fedgen.codecs.planes import planes_of
from fedgen.config.settings import Job
from fedgen.diffusion.prior import mixture, shared, statistics
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.diffusion.prior.pooling import PooledPrior
from fedgen.diffusion.prior.shared import SharedPrior
from fedgen.diffusion.prior.site import Measurement
from fedgen.diffusion.prior.statistics import InMemory, SiteStatistics, Tensors
from fedgen.errors import ReleaseError
from fedgen.privacy.checkpoint import prefixed
from fedgen.privacy.statistics import Records
from fedgen.release import Shapes
from fedgen.strategies import strategy_named
from fedgen.strategies.base import ServerWork, SiteWork, count_noise, smallest_class
from fedgen.strategies.belief import least_multiplier
from fedgen.strategies.feddiff import claims
from fedgen.strategies.weighting import class_weights, plan_of, remainder, require_some, small_counts

# The mixture of a site's class. One past the last site stands for the remainder.
Mixtures = Callable[[int, int], Mixture]


@dataclass(frozen=True)
class Prior:
    job: Job
    codec: VectorCodec

    def measure(self, work: SiteWork, counts: Tensor) -> dict[str, Tensor]:
        """Spend the plan's entry "prior"."""
        held = {label: float(counts[label]) for label in work.present(counts)}
        everything = (
            float(counts.sum()) if counts.sum() >= smallest_class(work.budget.plan, len(counts)) else 0
        )
        starts, total = torch.Generator().manual_seed(self.job.seed), max(sum(held.values()), everything)
        measurement = Measurement(self.codec, len(counts), held, total, self.job.prior.components, starts)
        return measurement.tensors(self._labelled(work))

    def _labelled(self, work: SiteWork) -> Records:
        labels = torch.tensor(work.data.labels)[:, None]
        return work.budget.records("prior", torch.cat([self.codec.latents_of(work.data), labels], 1))

    def own(self, tensors: Mapping[str, Tensor], counts: Tensor, labels: list[int]) -> dict[int, Mixture]:
        """The mixtures that follow from one site's `tensors` alone."""
        site, modelled = self._statistics(InMemory(tensors)), torch.zeros(1, len(counts), dtype=torch.bool)
        modelled[0, labels] = True
        prior = PooledPrior(self.codec, [site], counts[None], modelled, torch.zeros(modelled.shape))
        return {label: prior.mixture(0, label) for label in labels}

    def pooled(self, work: ServerWork) -> tuple[NDArray[np.float64], Mixtures]:
        """The counts that the server believes (sites and remainder × classes), and each one's mixture."""
        counts = class_weights(work, required=False)
        rest = remainder(work, counts)
        modelled = torch.from_numpy(counts > 0)
        claimed = torch.stack([one.tensor("counts") for one in work.releases]).clamp(min=1)
        sites = self._believed(work, claimed * modelled)
        sizes = claimed.double().where(modelled, torch.from_numpy(small_counts(work)))
        weights = claims.remainder_weights(sites, sizes, modelled) * torch.from_numpy(rest > 0)
        prior = PooledPrior(self.codec, sites, sizes, modelled, weights)
        return require_some(np.vstack([counts, rest])), lambda site, label: prior.mixture(
            site if site < len(sites) else None, label
        )

    def shapes(self, claimed: Shapes, labels: list[int]) -> Shapes:
        size, most = self.codec.shape[0], self.job.prior.components
        return statistics.stored_shapes(claimed, labels, len(self.job.classes), size, most)

    def sizes(self) -> list[int]:
        """Of one class's covariances, and of a record's bands, which are held in several copies."""
        bands = band_count(self.job.channels) * math.prod(planes_of(self.job).shape[1:])
        return [self.job.prior.components * self.codec.shape[0] ** 2, 8 * bands]

    def _statistics(self, source: Tensors) -> SiteStatistics:
        return SiteStatistics(source, self.codec.shape[0])

    def _believed(self, work: ServerWork, counts: Tensor) -> list[SiteStatistics]:
        sites = [self._statistics(release) for release in work.releases]
        multiplier = least_multiplier(strategy_named(self.job.strategy).plan(self.job), "prior")
        return claims.believed(sites, counts, self.codec, multiplier, work.settings.sampling.cap)


@dataclass(frozen=True)
class FinishedPrior(Prior):
    """A class has `prior.c.{weights,means,factors}`. The site chose how many (unweighted) coefficients."""

    codec: Descriptions

    def measure(self, work: SiteWork, counts: Tensor) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        units = self._units()
        for label, one in super().own(super().measure(work, counts), counts, work.present(counts)).items():
            stored = Mixture(one.weights, one.means / units, one.factors / units[:, None])
            tensors |= prefixed(f"prior.{label}.", stored.tensors())
        return tensors

    def own(self, tensors: Mapping[str, Tensor], counts: Tensor, labels: list[int]) -> dict[int, Mixture]:
        return {label: self._read(InMemory(tensors), label) for label in labels}

    def pooled(self, work: ServerWork) -> tuple[NDArray[np.float64], Mixtures]:
        return class_weights(work), lambda site, label: self._read(work.releases[site], label)

    def shapes(self, claimed: Shapes, labels: list[int]) -> Shapes:
        shapes: dict[str, tuple[int, ...]] = {}
        for label in labels:
            size = claimed.get(f"prior.{label}.means", ())
            if not (
                len(size) == 2
                and 1 <= size[0] <= self.job.prior.components
                and self.codec.envelope_size < size[1] <= self.codec.shape[0]
            ):
                raise ReleaseError(f"its prior for class {self.job.classes[label]!r} does not fit the job")
            shapes |= {f"prior.{label}.{name}": one for name, one in mixture.stored_shapes(*size).items()}
        return shapes

    def _units(self) -> Tensor:
        weights = torch.full((self.codec.coefficients,), self.codec.weight)
        return functional.pad(weights, (self.codec.envelope_size, 0), value=1)

    def _read(self, source: Tensors, label: int) -> Mixture:
        """The coefficients that the site left out get the grain that rendering gives to finer ones."""
        stored = Mixture.from_tensors(source.tensors(f"prior.{label}."))
        size, units = stored.means.shape[1], self._units()
        grain = self.codec.grain(size - self.codec.envelope_size, self.codec.coefficients).diag()
        factors = [torch.block_diag(one * units[:size, None], grain) for one in stored.factors]
        means = functional.pad(stored.means * units[:size], (0, len(grain)))
        return Mixture(stored.weights, means, torch.stack(factors))


class PriorOnFeatures(Prior):
    """Every site's class has the one Gaussian that all sites estimate together."""

    def measure(self, work: SiteWork, counts: Tensor) -> dict[str, Tensor]:
        return shared.measure(self._labelled(work), counts, self.codec.longest)

    def own(self, tensors: Mapping[str, Tensor], counts: Tensor, labels: list[int]) -> dict[int, Mixture]:
        prior = SharedPrior([self._statistics(InMemory(tensors))], counts[None].clamp(min=0))
        return {label: prior.mixture(label) for label in labels}

    def pooled(self, work: ServerWork) -> tuple[NDArray[np.float64], Mixtures]:
        counts, prior = class_weights(work, required=False), self.shared(work)
        return require_some(np.vstack([counts, remainder(work, counts)])), lambda site, label: prior.mixture(
            label
        )

    def shared(self, work: ServerWork) -> SharedPrior:
        noise = torch.tensor([[count_noise(plan_of(release))] for release in work.releases])
        counts = shared.expected_counts(torch.stack([one.tensor("counts") for one in work.releases]), noise)
        return SharedPrior(self._believed(work, counts), counts)

    def sizes(self) -> list[int]:
        return [self.codec.shape[0] ** 2, *super().sizes()[1:]]


def prior_of(job: Job) -> Prior:
    if job.codec.is_encoder:
        return PriorOnFeatures(job, encoder_codec_of(job))
    return Prior(job, descriptions_of(job))
