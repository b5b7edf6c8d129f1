"""The default variant: diffusion on descriptions, with a second network that is a part of decoding.

That is the `restorer`. With `denoiser.kind=conv` or `unet` it is the only network, and is stored as the
`denoiser`.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedgen.codecs.base import Render, as_input
from fedgen.codecs.descriptions import descriptions_of
from fedgen.codecs.planes import planes_of
from fedgen.codecs.restorer import Restorer, restorer_inputs
from fedgen.diffusion.networks import make_convolutional
from fedgen.privacy.plan import Training
from fedgen.privacy.training import Optimiser
from fedgen.privacy.views import augmented
from fedgen.strategies.base import ServerWork, SiteWork
from fedgen.strategies.feddiff.from_prior import FromPrior
from fedgen.strategies.feddiff.variant import LEARNING_RATE, Objective

# Beside a residual network, the restorer takes one pass over so many of the records.
_SHARE, _STEPS, _RECORDS = 0.03, 60, 3000
_REFINED = 0.7
# A restorer that has seen fewer records spoils more pictures than it mends.
_FEWEST_RECORDS = 2000


class Restored(FromPrior):
    @property
    def _restorer_name(self) -> str:
        return "restorer" if self.job.denoiser.is_residual else "denoiser"

    def further_trainings(self) -> tuple[tuple[Training, float], ...]:
        if not self.job.denoiser.is_residual:
            return ()
        steps = min(_STEPS, self.job.denoiser.steps or _STEPS)
        return ((Training("restorer", 1 / steps, steps), _SHARE),)

    def untrained(self) -> dict[str, nn.Module]:
        job, networks = self.job, super().untrained()
        if job.denoiser.kind != "none":
            inputs = restorer_inputs(job.channels)
            restorer = make_convolutional(job.denoiser, inputs, job.channels, len(job.classes))
            networks[self._restorer_name] = restorer
        return networks

    def views_of(self, work: SiteWork) -> Callable[[Tensor], Tensor]:
        if not self.job.denoiser.augment:
            return super().views_of(work)
        codec, planes = descriptions_of(self.job).to(work.device), self._planes_of(work)
        return lambda rows: codec.describe(planes(rows))

    def _planes_of(self, work: SiteWork) -> Callable[[Tensor], Tensor]:
        grid = planes_of(self.job).to(work.device)

        def planes(rows: Tensor) -> Tensor:
            pixels = as_input(work.data.images[rows.numpy()], work.device)
            return augmented(grid(pixels), self.job.denoiser.augment, work.budget.stream)

        return planes

    def objectives(self, work: SiteWork, released: Mapping[str, Tensor]) -> Iterator[Objective]:
        yield from super().objectives(work, released)
        job, planes = self.job, self._planes_of(work)
        if (network := self.networks().get(self._restorer_name)) is None:
            return
        restorer = Restorer(descriptions_of(job).to(work.device), network.to(work.device))
        labels = torch.tensor(work.data.labels, device=work.device)

        def restoring(rows: Tensor) -> Tensor:
            return restorer.losses(planes(rows), labels[rows], work.budget.stream)

        if job.denoiser.is_residual:
            yield Objective(
                "restorer", network, restoring, Optimiser(LEARNING_RATE), most=_RECORDS * job.effort
            )
        else:
            yield Objective("denoiser", network, restoring, self.denoiser_optimiser(LEARNING_RATE), job.views)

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
            share = _REFINED * min(1.0, typical / _FEWEST_RECORDS) ** 2
        steps = 1 if self.job.denoiser.is_residual else work.settings.sampling.steps or 1

        def render(site: int, label: int) -> Render:
            release = work.releases[site if site in having else max(having, key=lambda other: sizes[other])]
            restorer = Restorer(codec, self.trained(release, self._restorer_name, work.device))
            return partial(restorer.render, label=label, share=share, steps=steps)

        return render
