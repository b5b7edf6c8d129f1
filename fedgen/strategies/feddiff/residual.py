"""The denoiser beside a prior: the mixture's closed form, plus a network along each class's leading axes."""

import math
from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor, nn

from fedgen.diffusion import process
from fedgen.diffusion.denoisers import MixtureDenoiser
from fedgen.diffusion.networks import make_network
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.diffusion.subspace import Subspace, leading_axes
from fedgen.privacy.clipping.gradients import Losses
from fedgen.strategies.base import ServerWork, SiteWork
from fedgen.strategies.feddiff.networks import Denoiser, Reverse, Reverses
from fedgen.strategies.feddiff.priors import Prior

# The number of axes, the sample rate and the steps: with privacy, and without.
_PRIVATE = (48, 0.1, 50)
_NOT_PRIVATE = (64, 0.03, 1500)
_LEARNING_RATE = 0.003


class Residual(Denoiser):
    """The axes follow from a site's released moments, so the server finds them again."""

    least_strength = 1400.0

    def __init__(self, prior: Prior, kind: str) -> None:
        super().__init__(job := prior.job, prior.codec)
        self.prior = prior
        self.title = kind
        self.is_wide = math.isinf(job.privacy.epsilon)
        axes, sample_rate, steps = _NOT_PRIVATE if self.is_wide else _PRIVATE
        self.axes = min(axes, self.codec.shape[0])
        if kind != "none":
            self.train_with(sample_rate, round(steps * job.effort), _LEARNING_RATE)

    def untrained(self) -> nn.Module:
        return make_network(self.title, (), (self.axes,), len(self.job.classes), self.is_wide)

    def _own(self, released: Mapping[str, Tensor]) -> dict[int, Subspace]:
        labels = released["modelled"].nonzero().flatten().tolist()
        mixtures = self.prior.own(released, released["counts"], labels)
        # Classes that share a covariance share its memory, and its axes.
        distinct = {id(one.factors): one for one in mixtures.values()}
        axes = {key: leading_axes(one, self.axes) for key, one in distinct.items()}
        return {label: Subspace(one, axes[id(one.factors)]) for label, one in mixtures.items()}

    def losses(self, module: nn.Module, work: SiteWork, released: Mapping[str, Tensor]) -> Losses:
        spaces = {label: space.to(work.device) for label, space in self._own(released).items()}
        denoiser = MixtureDenoiser({label: space.mixture for label, space in spaces.items()}, module)
        labels = torch.tensor(work.data.labels, device=work.device)

        def projected(latents: Tensor, of: Tensor) -> Tensor:
            found = latents.new_zeros(len(latents), self.axes)
            for label, space in spaces.items():
                found[of == label] = space.project(latents[of == label])
            return found

        fixed = projected(work.latents(self.codec).to(work.device), labels)

        def losses(rows: Tensor) -> Tensor:
            varies = self.job.denoiser.augment
            clean = projected(self.codec(self.view(work, rows)), labels[rows]) if varies else fixed[rows]
            return process.private_losses(denoiser, clean, labels[rows], work.budget.stream)

        return losses

    def reverse_processes(self, work: ServerWork) -> Reverses:
        @cache
        def axes_of(site: int) -> dict[int, Tensor]:
            return {label: space.axes for label, space in self._own(work.releases[site].tensors("")).items()}

        @cache
        def network_of(site: int) -> nn.Module | None:
            is_trained = (
                self.training and site < len(work.releases) and self.is_in(work.releases[site].shapes)
            )
            return self.trained(work.releases[site], work.device) if is_trained else None

        def of(site: int, label: int, mixture: Mixture) -> Reverse:
            network = network_of(site)

            def reverse(starts: Tensor, first: float, generator: torch.Generator) -> Tensor:
                # The closed form alone would give the mixture back.
                if first == 1 and network is None:
                    return starts
                axes = leading_axes(mixture, self.axes) if network is None else axes_of(site)[label]
                space = Subspace(mixture, axes).to(work.device)
                down = self.reverse(work, MixtureDenoiser({label: space.mixture}, network), label)
                return space.complete(down(space.project(starts), first, generator), generator)

            return reverse

        return of
