"""What a site's networks have in common, and the paper's denoiser, which is a network alone."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedgen.codecs.base import Codec, Render, as_input
from fedgen.codecs.planes import planes_of
from fedgen.config.settings import Job
from fedgen.devices import seeded
from fedgen.diffusion import denoisers, process
from fedgen.diffusion.networks import make_network
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.privacy.checkpoint import prefixed
from fedgen.privacy.clipping.gradients import Losses
from fedgen.privacy.plan import Plan, Training
from fedgen.privacy.training import Optimiser, train
from fedgen.privacy.views import augmented
from fedgen.public.tuning import tuned_weights
from fedgen.release import Release, Shapes
from fedgen.strategies.base import ServerWork, SiteWork, rows_clipped_together, strength
from fedgen.strategies.sampling import Counts

# Of a convolutional network that starts from nothing.
STEPS = 100
_LEARNING_RATE = 0.015
_SAMPLE_RATE = 0.02

# Noises some latents to a share of the schedule, and takes them back down.
Reverse = Callable[[Tensor, float, torch.Generator], Tensor]
# That of a site's class, given its pooled mixture if there is a prior.
Reverses = Callable[[int, int, Any], Reverse]


class Network:
    """Sites train it by DP-SGD on latents of its `codec`, unless it has no `training`.

    `name` is that of its entry in the plan and of its tensors. Beside a prior it has this `share` of the
    budget. It sees so many `views` of each record.
    """

    name = "denoiser"
    training: Training | None = None
    optimiser: Optimiser
    share = 0.0
    views = 1

    def __init__(self, job: Job, codec: Codec) -> None:
        self.job = job
        self.codec = codec

    def untrained(self) -> nn.Module:
        raise NotImplementedError

    def losses(self, module: Any, work: SiteWork, released: Mapping[str, Tensor]) -> Losses:
        """From indices of images to the loss of one view of each."""
        raise NotImplementedError

    def view(self, work: SiteWork, rows: Tensor) -> Tensor:
        """The pixels of these images, augmented."""
        pixels = as_input(work.data.images[rows.numpy()], work.device)
        return augmented(pixels, self.job.denoiser.augment, work.budget.stream)

    def most_records(self, plan: Plan) -> float:
        """It trains on about so many at most, which are chosen in secret."""
        return math.inf

    def untrusted(self, work: SiteWork) -> int | None:
        """As for `sgd.noised_gradients`."""
        return None

    def train(self, work: SiteWork, released: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """On the classes that the site models. It gives the tensors to release."""
        if not self.training:
            return {}
        modelled = released["modelled"].bool()
        count = float(released["counts"][modelled].sum())
        used = modelled[torch.tensor(work.data.labels)]
        share = min(1, self.most_records(work.budget.plan) / count)
        if share < 1:
            drawn = work.checkpoint.once(
                f"{self.name} records", lambda: {"": work.budget.stream.uniform(len(used))}
            )
            used &= drawn[""] < share
        with seeded(self.job.seed):
            module = self.untrained().to(work.device)
        self.codec.to(work.device)
        losses = self.losses(module, work, released)
        names = list(work.budget.plan.trainings)
        train(
            module,
            lambda batch: losses(batch.repeat_interleave(self.views)).view(len(batch), -1).mean(1),
            used.nonzero().flatten(),
            share * count,
            self.optimiser,
            work.budget,
            work.checkpoint,
            lambda done: work.on_step((names.index(self.name) + done) / len(names)),
            self.views,
            self.untrusted(work),
            self.name,
        )
        return prefixed(f"{self.name}.", tuned_weights(module))

    def is_in(self, shapes: Shapes) -> bool:
        return any(name.startswith(f"{self.name}.") for name in shapes)

    def trained(self, release: Release, device: torch.device) -> nn.Module:
        with seeded(self.job.seed):
            module = self.untrained()
        module.load_state_dict(release.tensors(f"{self.name}."), strict=False)
        return module.to(device).eval()

    def shapes(self) -> Shapes:
        with torch.device("meta"):
            weights = tuned_weights(self.untrained()) if self.training else {}
        return {f"{self.name}.{name}": tuple(weight.shape) for name, weight in weights.items()}

    def sizes(self) -> list[int]:
        """How many values its largest parts besides the weights have, such as a record's activations."""
        channels, *sides = planes_of(self.job).shape
        widths = sum(self.job.denoiser.channels) if self.training else 0
        return [math.prod(sides) * (channels + widths) * rows_clipped_together(self.job)]


class Denoiser(Network):
    """`title` names it in results, and `own_codec` a codec that it brings along.

    It is trained from the share `first_step` of the schedule down. A site whose `strength` is below the
    `least_strength` gives its training's budget to the prior.
    """

    title: str
    own_codec = ""
    first_step = 1.0
    least_strength = 0.0
    sampling_steps = 10
    # The network that renders its samples, if one does.
    restorer: Any = None

    def train_with(self, sample_rate: float, steps: int, learning_rate: float) -> None:
        """These values hold where the job leaves them open."""
        settings = self.job.denoiser
        self.training = Training(self.name, settings.sample_rate or sample_rate, settings.steps or steps)
        self.optimiser = Optimiser(settings.learning_rate or learning_rate, settings.ema)
        self.share = settings.share
        self.views = settings.views

    def needs_more_than(self, records: float, plan: Plan) -> bool:
        """A training that cannot be exchanged is paid for anyway, and so is done."""
        return bool(
            plan.training and plan.training.gaussian_worth and strength(records, plan) < self.least_strength
        )

    def refined(self, work: ServerWork) -> float:
        """The share of the prior's samples that it takes through its steps."""
        return 1.0

    def reverse_processes(self, work: ServerWork) -> Reverses:
        raise NotImplementedError

    def reverse(self, work: ServerWork, denoiser: denoisers.Denoiser, label: int) -> Reverse:
        settings = work.settings.sampling

        def reverse(starts: Tensor, first: float, generator: torch.Generator) -> Tensor:
            sigmas = process.trajectory(denoiser, settings.steps or self.sampling_steps, first)
            labels = torch.full((len(starts),), label, device=work.device)
            return process.sample(
                denoiser, starts.to(work.device), sigmas, labels, settings.scheduler, generator
            )

        return reverse

    def renderers(self, work: ServerWork, counts: Counts) -> Callable[[int, int], Render | None]:
        """From a site and a label to what replaces the codec's own rendering."""
        return self.restorer.renderers(work, counts) if self.restorer else lambda site, label: None


class Standalone(Denoiser):
    """FedDiff's own: a network of this `kind` that predicts the noise on small images."""

    sampling_steps = 50

    def __init__(self, job: Job, codec: Codec, kind: str) -> None:
        super().__init__(job, codec)
        self.title = kind
        self.train_with(_SAMPLE_RATE * job.effort, STEPS, _LEARNING_RATE)

    def untrained(self) -> nn.Module:
        return make_network(
            self.title, self.job.denoiser.channels, self.codec.shape, len(self.job.classes), True
        )

    def losses(self, module: nn.Module, work: SiteWork, released: Mapping[str, Tensor]) -> Losses:
        denoiser = denoisers.NoisePredictor(module, self.codec.bound).to(work.device)
        labels = torch.tensor(work.data.labels, device=work.device)
        return lambda rows: process.private_losses(
            denoiser, self.codec(self.view(work, rows)), labels[rows], work.budget.stream
        )

    def reverse_processes(self, work: ServerWork) -> Reverses:
        def of(site: int, label: int, mixture: Mixture | None) -> Reverse:
            denoiser = denoisers.NoisePredictor(
                self.trained(work.releases[site], work.device), self.codec.bound
            )
            return self.reverse(work, denoiser.to(work.device), label)

        return of
