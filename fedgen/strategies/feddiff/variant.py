"""What a variant of FedDiff says: how it spends the budget, what a site trains, and how it is sampled."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedgen.codecs.base import Codec
from fedgen.codecs.planes import planes_of
from fedgen.config.settings import Job
from fedgen.privacy.clipping.gradients import Losses
from fedgen.privacy.plan import Plan, Training, make_plan
from fedgen.privacy.training import Optimiser, train
from fedgen.public.tuning import tuned_weights
from fedgen.release import Shapes
from fedgen.strategies.base import ServerWork, SiteWork, rows_clipped_together
from fedgen.strategies.sampling import Load

SHARES = {"counts": 0.02, "magnitudes": 0.01}
# Of a convolutional network that starts from nothing.
STEPS, SAMPLE_RATE, LEARNING_RATE = 100, 0.02, 0.015


def modelled(job: Job, released: Mapping[str, Tensor]) -> list[int]:
    return released["modelled"].nonzero().flatten().tolist()


@dataclass(frozen=True)
class Objective:
    """The plan's training of this `name`. `losses` maps indices of images to the loss of one view of each.

    It uses about the `most` records, chosen in secret. `untrusted` is as for `sgd.noised_gradients`.
    """

    name: str
    network: nn.Module
    losses: Losses
    optimiser: Optimiser
    views: int = 1
    most: float = math.inf
    untrusted: int | None = None

    def train(self, work: SiteWork, released: Mapping[str, Tensor]) -> None:
        held, names = modelled(work.job, released), list(work.budget.plan.trainings)
        count = float(released["counts"][held].sum())
        used, share = (
            torch.isin(torch.tensor(work.data.labels), torch.tensor(held)),
            min(1, self.most / count),
        )
        if share < 1:
            drawn = work.checkpoint.once(
                f"{self.name} records", lambda: {"": work.budget.stream.uniform(len(used))}
            )
            used &= drawn[""] < share
        train(
            self.network,
            lambda batch: self.losses(batch.repeat_interleave(self.views)).view(len(batch), -1).mean(1),
            used.nonzero().flatten(),
            share * count,
            self.optimiser,
            work.budget,
            work.checkpoint,
            lambda done: work.on_step((names.index(self.name) + done) / len(names)),
            self.views,
            self.untrusted,
            self.name,
        )


class Variant:
    """The defaults here are those of one network, the denoiser, and no statistics of the variant's own."""

    def __init__(self, job: Job) -> None:
        self.job = job

    @property
    def codec(self) -> Codec:
        """That of the samples."""
        return planes_of(self.job)

    def names(self) -> dict[str, str]:
        """Its codec, start and denoiser, for results."""
        raise NotImplementedError

    def shares(self) -> dict[str, float]:
        """Of the budget, for each statistic. The training has what is left."""
        return SHARES

    def training(self) -> Training | None:
        return self.denoiser_training(SAMPLE_RATE * self.job.effort, STEPS)

    def further_trainings(self) -> tuple[tuple[Training, float], ...]:
        return ()

    def networks(self) -> dict[str, nn.Module]:
        """An untrained one for each training, by its name."""
        raise NotImplementedError

    def is_too_small(self, work: SiteWork, counts: Tensor) -> bool:
        """Whether a site of these noised `counts` gives its training's budget to the prior."""
        return False

    def statistics(self, work: SiteWork, counts: Tensor) -> dict[str, Tensor]:
        return {}

    def objectives(self, work: SiteWork, released: Mapping[str, Tensor]) -> Iterator[Objective]:
        raise NotImplementedError

    def generators(self, work: ServerWork) -> tuple[NDArray[np.float64], Load]:
        """The counts in proportion to which the sites' classes are sampled, and how to load each."""
        raise NotImplementedError

    def shapes(self, claimed: Shapes, labels: list[int]) -> Shapes:
        """Of its own tensors, in a release that models these `labels`."""
        return self.weight_shapes() if labels else {}

    def sizes(self) -> list[int]:
        """How many values its largest parts besides the weights have, such as a record's activations."""
        channels, *grid = planes_of(self.job).shape
        widths = sum(self.job.denoiser.channels) if self.training() else 0
        return [math.prod(grid) * (channels + widths) * rows_clipped_together(self.job)]

    def plan(self) -> Plan:
        shares = tuple(self.shares().items())
        return make_plan(self.job.privacy, shares, self.training(), 1, self.further_trainings())

    def denoiser_training(self, sample_rate: float, steps: int) -> Training | None:
        """With these values where the job leaves them open."""
        settings = self.job.denoiser
        if settings.kind == "none":
            return None
        return Training("denoiser", settings.sample_rate or sample_rate, settings.steps or steps)

    def denoiser_optimiser(self, learning_rate: float) -> Optimiser:
        return Optimiser(self.job.denoiser.learning_rate or learning_rate, self.job.denoiser.ema)

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        with torch.device("meta"):
            networks = self.networks()
        return {
            f"{prefix}.{name}": tuple(weight.shape)
            for prefix, network in networks.items()
            for name, weight in tuned_weights(network).items()
        }

    def workload(self) -> tuple[int, int]:
        main, weights = self.training(), sum(map(math.prod, self.weight_shapes().values()))
        steps = sum(one.steps for one, _ in self.further_trainings())
        return max(weights, *self.sizes()), steps + (main.steps * self.job.views if main else 0)
