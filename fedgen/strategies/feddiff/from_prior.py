"""Diffusion on a vector codec's latents, which starts from the private prior.

The denoiser is the prior's closed form plus a residual network, whose inputs lie along each class's `axes.c`.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedgen.codecs.base import Codec, Render
from fedgen.devices import seeded
from fedgen.diffusion import process
from fedgen.diffusion.denoisers import MixtureDenoiser
from fedgen.diffusion.networks import make_network
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.diffusion.subspace import Subspace, leading_axes
from fedgen.privacy.plan import Training
from fedgen.release import Release, Shapes
from fedgen.strategies.base import ServerWork, SiteWork, strength
from fedgen.strategies.feddiff.priors import Prior, prior_of
from fedgen.strategies.feddiff.variant import SHARES, Objective, Variant, modelled
from fedgen.strategies.sampling import Load, Sampler

# The residual network's axes, sample rate, steps and learning rate: with privacy, and without.
_PRIVATE, _NOT_PRIVATE = (48, 0.1, 150, 0.003), (64, 0.03, 1500, 0.003)
_SAMPLING_STEPS = 10
# Far fewer records show a class in an encoder's features, so its count must stand out sooner.
_SHARES_ON_FEATURES = {"counts": 0.05}
_STRENGTH_FOR_NETWORKS = 1400.0

# Noises some latents to a share of the schedule, and takes them back down.
Reverse = Callable[[Tensor, float, torch.Generator], Tensor]


class FromPrior(Variant):
    # A site's own, unless its statistics came from a checkpoint. They take a while to compute.
    _mixtures: dict[int, Mixture] | None = None

    @cached_property
    def prior(self) -> Prior:
        return prior_of(self.job)

    @property
    def codec(self) -> Codec:
        return self.prior.codec

    @property
    def _residual(self) -> tuple[int, float, int, float]:
        axes, *rest = _PRIVATE if math.isfinite(self.job.privacy.epsilon) else _NOT_PRIVATE
        return min(axes, self.prior.codec.shape[0]), *rest  # type: ignore[return-value]

    def names(self) -> dict[str, str]:
        return {"codec": self.job.codec.kind, "start": "prior", "denoiser": self.job.denoiser.kind}

    def shares(self) -> dict[str, float]:
        shares = SHARES | (_SHARES_ON_FEATURES if self.job.codec.is_encoder else {})
        if not self.job.codec.has_pictures:
            del shares["magnitudes"]
        left = 1 - sum(shares.values()) - sum(share for _, share in self.further_trainings())
        return shares | {"prior": left * (1 - self.job.denoiser.share if self.training() else 1)}

    def training(self) -> Training | None:
        if not self.job.denoiser.is_residual:
            return super().training()
        _, sample_rate, steps, _ = self._residual
        return self.denoiser_training(sample_rate, round(steps * self.job.effort))

    def networks(self) -> dict[str, nn.Module]:
        with seeded(self.job.seed):
            return self.untrained()

    def untrained(self) -> dict[str, nn.Module]:
        job, wide = self.job, math.isinf(self.job.privacy.epsilon)
        if not job.denoiser.is_residual:
            return {}
        return {"denoiser": make_network(job.denoiser, self._residual[:1], len(job.classes), wide)}

    def is_too_small(self, work: SiteWork, counts: Tensor) -> bool:
        """A training that cannot be exchanged is paid for anyway, and so is done."""
        plan, size = work.budget.plan, float(counts[work.present(counts)].sum())
        return bool(
            plan.training and plan.training.gaussian_worth and strength(size, plan) < _STRENGTH_FOR_NETWORKS
        )

    def statistics(self, work: SiteWork, counts: Tensor) -> dict[str, Tensor]:
        tensors = self.prior.measure(work, counts)
        if self.job.denoiser.is_residual and not self.is_too_small(work, counts):
            self._mixtures = self.prior.own(tensors, counts, work.present(counts))
        return tensors

    def views_of(self, work: SiteWork) -> Callable[[Tensor], Tensor]:
        """From indices of images to a latent of each."""
        return self.prior.codec.latents_of(work.data).to(work.device).__getitem__

    def objectives(self, work: SiteWork, released: Mapping[str, Tensor]) -> Iterator[Objective]:
        if not (job := self.job).denoiser.is_residual:
            return
        network, views_of = self.networks()["denoiser"].to(work.device), self.views_of(work)
        labels = torch.tensor(work.data.labels, device=work.device)
        mixtures = self._mixtures or self.prior.own(released, released["counts"], modelled(job, released))
        spaces = {
            label: Subspace(mixture.to(work.device), leading_axes(mixture, self._residual[0]).to(work.device))
            for label, mixture in mixtures.items()
        }
        denoiser = MixtureDenoiser({label: one.mixture for label, one in spaces.items()}, network)

        def denoising(rows: Tensor) -> Tensor:
            views = views_of(rows)
            clean = views.new_empty(len(rows), self._residual[0])
            for label, space in spaces.items():
                clean[labels[rows] == label] = space.project(views[labels[rows] == label])
            return process.private_losses(denoiser, clean, labels[rows], work.budget.stream)

        yield Objective("denoiser", network, denoising, self.denoiser_optimiser(self._residual[3]), job.views)

    def generators(self, work: ServerWork) -> tuple[NDArray[np.float64], Load]:
        counts, mixtures = self.prior.pooled(work)
        render = self.renderer(work, counts)

        def load(site: int, label: int) -> Sampler:
            mixture = mixtures(site, label).to(work.device)
            reverse = self.reverse_process(work, site, label, mixture)
            return Sampler(
                lambda count, chance: reverse(mixture.sample(count, chance), 1.0, chance), render(site, label)
            )

        return counts, load

    def reverse_process(self, work: ServerWork, site: int, label: int, mixture: Mixture) -> Reverse:
        """That of a site's class, whose pooled `mixture` this is."""
        if site < len(work.releases) and (release := work.releases[site]).tensors("denoiser."):
            own = self.prior.own(release.tensors(""), release.tensor("counts"), release.modelled)[label]
            axes, network = (
                leading_axes(own, self._residual[0]),
                self.trained(release, "denoiser", work.device),
            )
        else:
            axes, network = leading_axes(mixture, self._residual[0]), None
        space, settings = Subspace(mixture, axes.to(work.device)), work.settings.sampling
        denoiser = MixtureDenoiser({label: space.mixture}, network)

        def reverse(starts: Tensor, first: float, generator: torch.Generator) -> Tensor:
            sigmas = process.trajectory(denoiser, settings.steps or _SAMPLING_STEPS, first)
            labels = torch.full((len(starts),), label, device=work.device)
            found = process.sample(
                denoiser, space.project(starts), sigmas, labels, settings.scheduler, generator
            )
            return space.complete(found, generator)

        return reverse

    def renderer(self, work: ServerWork, counts: NDArray[np.float64]) -> Callable[[int, int], Render | None]:
        """From a site and a label to what replaces the codec's own rendering."""
        return lambda site, label: None

    def trained(self, release: Release, name: str, device: torch.device) -> nn.Module:
        network = self.networks()[name]
        network.load_state_dict(release.tensors(f"{name}."), strict=False)
        return network.to(device).eval()

    def shapes(self, claimed: Shapes, labels: list[int]) -> Shapes:
        """A site that was too small has no networks."""
        shapes = dict(self.prior.shapes(claimed, labels))
        sent = {name.partition(".")[0] for name in claimed}
        shapes |= {name: one for name, one in self.weight_shapes().items() if name.partition(".")[0] in sent}
        return shapes

    def sizes(self) -> list[int]:
        return [*super().sizes(), *self.prior.sizes()]
