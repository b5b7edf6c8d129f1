"""The default variant: diffusion on descriptions, which starts from the private prior.

The denoiser is the prior's closed form plus a residual network, whose inputs lie along each class's `axes.c`.
A second network, the `restorer`, is a part of decoding. With `denoiser.kind=conv` or `unet` the restorer is
the only network, and is stored as the `denoiser`.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedgen.codecs.base import Codec, Render, as_input
from fedgen.codecs.descriptions import descriptions_of
from fedgen.codecs.grids import grid_of
from fedgen.codecs.restorer import Restorer, restorer_inputs
from fedgen.devices import seeded
from fedgen.diffusion import process
from fedgen.diffusion.denoisers import MixtureDenoiser
from fedgen.diffusion.networks import make_convolutional, make_network
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.diffusion.subspace import Subspace, leading_axes
from fedgen.privacy.plan import Training
from fedgen.privacy.training import Optimiser
from fedgen.privacy.views import augmented
from fedgen.release import Release, Shapes
from fedgen.strategies.base import ServerWork, SiteWork, strength
from fedgen.strategies.feddiff.priors import Prior, prior_of
from fedgen.strategies.feddiff.variant import LEARNING_RATE, SHARES, Objective, Variant, modelled
from fedgen.strategies.sampling import Load, Sampler

# The residual network's axes, sample rate, steps and learning rate: with privacy, and without.
_PRIVATE, _NOT_PRIVATE = (48, 0.1, 150, 0.003), (64, 0.03, 1500, 0.003)
_SAMPLING_STEPS = 10
_STRENGTH_FOR_NETWORKS = 1400.0

# Beside a residual network, the restorer takes one pass over so many of the records.
_RESTORER_SHARE, _RESTORER_STEPS, _RESTORER_RECORDS = 0.03, 60, 3000
_REFINED = 0.7
# A restorer that has seen fewer records spoils more pictures than it mends.
_RECORDS_FOR_A_RESTORER = 2000

# Noises some latents to a share of the schedule, and takes them back down.
Reverse = Callable[[Tensor, float, torch.Generator], Tensor]


class FromPrior(Variant):
    @cached_property
    def prior(self) -> Prior:
        return prior_of(self.job)

    @property
    def codec(self) -> Codec:
        return descriptions_of(self.job)

    @property
    def _residual(self) -> tuple[int, float, int, float]:
        axes, *rest = _PRIVATE if math.isfinite(self.job.privacy.epsilon) else _NOT_PRIVATE
        return min(axes, self.prior.codec.shape[0]), *rest  # type: ignore[return-value]

    @property
    def _restorer_name(self) -> str:
        return "restorer" if self.job.denoiser.is_residual else "denoiser"

    def names(self) -> dict[str, str]:
        return {"codec": self.job.codec.kind, "start": "prior", "denoiser": self.job.denoiser.kind}

    def shares(self) -> dict[str, float]:
        left = 1 - sum(SHARES.values()) - sum(share for _, share in self.further_trainings())
        return SHARES | {"prior": left * (1 - self.job.denoiser.share if self.training() else 1)}

    def training(self) -> Training | None:
        if not self.job.denoiser.is_residual:
            return super().training()
        _, sample_rate, steps, _ = self._residual
        return self.denoiser_training(sample_rate, round(steps * self.job.effort))

    def further_trainings(self) -> tuple[tuple[Training, float], ...]:
        if not self.job.denoiser.is_residual:
            return ()
        steps = min(_RESTORER_STEPS, self.job.denoiser.steps or _RESTORER_STEPS)
        return ((Training("restorer", 1 / steps, steps), _RESTORER_SHARE),)

    def networks(self) -> dict[str, nn.Module]:
        job, networks = self.job, {}
        with seeded(job.seed):
            if job.denoiser.is_residual:
                wide = math.isinf(job.privacy.epsilon)
                networks["denoiser"] = make_network(job.denoiser, self._residual[:1], len(job.classes), wide)
            if job.denoiser.kind != "none":
                inputs = restorer_inputs(job.channels)
                restorer = make_convolutional(job.denoiser, inputs, job.channels, len(job.classes))
                networks[self._restorer_name] = restorer
        return networks

    def is_too_small(self, work: SiteWork, counts: Tensor) -> bool:
        """A training that cannot be exchanged is paid for anyway, and so is done."""
        plan, size = work.ledger.plan, float(counts[work.present(counts)].sum())
        return bool(
            plan.training and plan.training.gaussian_worth and strength(size, plan) < _STRENGTH_FOR_NETWORKS
        )

    def statistics(self, work: SiteWork, counts: Tensor) -> dict[str, Tensor]:
        tensors = self.prior.measure(work, counts)
        if self.job.denoiser.is_residual and not self.is_too_small(work, counts):
            for label, mixture in self.prior.own(tensors, counts, work.present(counts)).items():
                tensors[f"axes.{label}"] = leading_axes(mixture, self._residual[0])
        return tensors

    def objectives(self, work: SiteWork, released: Mapping[str, Tensor]) -> Iterator[Objective]:
        job, stream = self.job, work.ledger.stream
        networks = {name: network.to(work.device) for name, network in self.networks().items()}
        codec, labels = (
            descriptions_of(job).to(work.device),
            torch.tensor(work.data.labels, device=work.device),
        )

        def planes(rows: Tensor) -> Tensor:
            pixels = as_input(work.data.images[rows.numpy()], work.device)
            return augmented(codec.grid(pixels), job.denoiser.augment, stream)

        def restoring(rows: Tensor) -> Tensor:
            return Restorer(codec, networks[self._restorer_name]).losses(planes(rows), labels[rows], stream)

        if not job.denoiser.is_residual:
            optimiser = self.denoiser_optimiser(LEARNING_RATE)
            yield from (
                Objective(name, one, restoring, optimiser, job.views) for name, one in networks.items()
            )
            return

        mixtures = self.prior.own(released, released["counts"], modelled(job, released))
        spaces = {
            label: Subspace(mixture.to(work.device), released[f"axes.{label}"].to(work.device))
            for label, mixture in mixtures.items()
        }
        denoiser = MixtureDenoiser(
            {label: one.mixture for label, one in spaces.items()}, networks["denoiser"]
        )
        latents = None if job.denoiser.augment else codec.encode(work.data.images).to(work.device)

        def denoising(rows: Tensor) -> Tensor:
            views = codec.describe(planes(rows)) if latents is None else latents[rows]
            clean = views.new_empty(len(rows), self._residual[0])
            for label, space in spaces.items():
                clean[labels[rows] == label] = space.project(views[labels[rows] == label])
            return process.private_losses(denoiser, clean, labels[rows], stream)

        optimiser = self.denoiser_optimiser(self._residual[3])
        yield Objective("denoiser", networks["denoiser"], denoising, optimiser, job.views)
        most = _RESTORER_RECORDS * job.effort
        yield Objective("restorer", networks["restorer"], restoring, Optimiser(LEARNING_RATE), most=most)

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
        if site < len(work.releases) and f"axes.{label}" in (release := work.releases[site]).shapes:
            axes, network = release.tensor(f"axes.{label}"), self._trained(release, "denoiser", work.device)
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
        """All sites restore one share of their pictures, or a picture's look would give away its class.

        So a site without a restorer uses the largest site's.
        """
        prefix, sizes = f"{self._restorer_name}.", counts.sum(axis=1)
        having = [
            at for at, one in enumerate(work.releases) if any(name.startswith(prefix) for name in one.shapes)
        ]
        if not (having := [site for site in having if sizes[site]]):
            return lambda site, label: None
        share, codec = work.settings.sampling.refined, descriptions_of(self.job).to(work.device)
        if share is None:
            typical = float(np.average(sizes[having], weights=sizes[having]))
            share = _REFINED * min(1.0, typical / _RECORDS_FOR_A_RESTORER) ** 2
        steps = 1 if self.job.denoiser.is_residual else work.settings.sampling.steps or 1

        def render(site: int, label: int) -> Render:
            release = work.releases[site if site in having else max(having, key=lambda other: sizes[other])]
            restorer = Restorer(codec, self._trained(release, self._restorer_name, work.device))
            return partial(restorer.render, label=label, share=share, steps=steps)

        return render

    def _trained(self, release: Release, name: str, device: torch.device) -> nn.Module:
        network = self.networks()[name]
        network.load_state_dict(release.tensors(f"{name}."), strict=False)
        return network.to(device).eval()

    def shapes(self, claimed: Shapes, labels: list[int]) -> Shapes:
        """A site that was too small has no networks."""
        shapes = dict(self.prior.shapes(claimed, labels))
        if labels and any(name.startswith("denoiser.") for name in claimed):
            size = (self._residual[0], *self.prior.codec.shape)
            shapes |= {f"axes.{label}": size for label in labels if self.job.denoiser.is_residual}
            shapes |= self.weight_shapes()
        return shapes

    def sizes(self) -> list[int]:
        return [*super().sizes(), *self.prior.sizes()]


class FromPriorAsPictures(FromPrior):
    """The first revision. Each site chose its number of coefficients, so only the pictures are comparable."""

    @property
    def codec(self) -> Codec:
        return grid_of(self.job)

    def is_too_small(self, work: SiteWork, counts: Tensor) -> bool:
        return False

    def generators(self, work: ServerWork) -> tuple[NDArray[np.float64], Load]:
        (counts, load), plain = super().generators(work), descriptions_of(self.job).to(work.device).render

        def rendered(site: int, label: int) -> Sampler:
            sampler = load(site, label)
            return Sampler(
                lambda count, chance: (sampler.render or plain)(sampler.draw(count, chance), chance)
            )

        return counts, rendered
