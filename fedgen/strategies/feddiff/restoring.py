"""The restorer as a site's second network. It is a part of decoding, and changes no latent."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fedgen.codecs.base import Render
from fedgen.codecs.descriptions import Descriptions
from fedgen.codecs.restorer import Restorer, restorer_inputs
from fedgen.config.settings import Job
from fedgen.diffusion.networks import ConvNet
from fedgen.privacy.clipping.gradients import Losses
from fedgen.privacy.plan import Plan, Training
from fedgen.privacy.training import Optimiser
from fedgen.strategies.base import ServerWork, SiteWork
from fedgen.strategies.feddiff.networks import Network
from fedgen.strategies.sampling import Counts

# It takes one pass over some of the records. The first steps bring most of what it can learn.
_STEPS = 40
_BATCH = 20
_LARGEST_BATCH = 100
_LEARNING_RATE = 0.025
_REFINED = 0.7
# The restorer of a smaller site spoils more pictures than it mends.
_FEWEST_RECORDS = 2000


class Restoring(Network):
    name = "restorer"
    codec: Descriptions
    optimiser = Optimiser(_LEARNING_RATE)
    share = 0.03

    def __init__(self, job: Job, codec: Descriptions) -> None:
        super().__init__(job, codec)
        steps = min(math.ceil(_STEPS * job.effort), job.denoiser.steps or math.inf)
        self.training = Training(self.name, 1 / steps, int(steps))

    def most_records(self, plan: Plan) -> float:
        """A batch grows with its noise."""
        training = plan.trainings[self.name]
        return training.steps * min(_LARGEST_BATCH, _BATCH * max(1, training.noise_multiplier))

    def untrained(self) -> nn.Module:
        job = self.job
        return ConvNet(restorer_inputs(job.channels), job.channels, job.denoiser.channels, len(job.classes))

    def losses(self, module: nn.Module, work: SiteWork, released: Mapping[str, Tensor]) -> Losses:
        restorer = Restorer(self.codec, module)
        labels = torch.tensor(work.data.labels, device=work.device)
        return lambda rows: restorer.losses(
            self.codec.planes(self.view(work, rows)), labels[rows], work.budget.stream
        )

    def renderers(self, work: ServerWork, counts: Counts) -> Callable[[int, int], Render | None]:
        """All sites restore one share of their pictures, or a picture's look would give away its class.

        So a site without a restorer uses the largest site's.
        """
        sizes = counts.sum(axis=1)
        having = [site for site, one in enumerate(work.releases) if sizes[site] and self.is_in(one.shapes)]
        if not having:
            return lambda site, label: None
        share = work.settings.sampling.refined
        if share is None:
            typical = float(np.average(sizes[having], weights=sizes[having]))
            share = _REFINED * min(1.0, typical / _FEWEST_RECORDS) ** 2

        def render(site: int, label: int) -> Render:
            release = work.releases[site if site in having else max(having, key=lambda other: sizes[other])]
            restorer = Restorer(self.codec.to(work.device), self.trained(release, work.device))
            return partial(restorer.render, label=label, share=share)

        return render
