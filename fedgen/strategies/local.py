"""The site's half of the strategies that train the classifier itself: with DP-SGD, or plainly."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen.classifier.networks import make_network
from fedgen.classifier.training import as_input
from fedgen.config.settings import Job
from fedgen.devices import seeded
from fedgen.privacy import training
from fedgen.privacy.checkpoint import prefixed, unprefixed
from fedgen.privacy.ledger import Ledger
from fedgen.privacy.plan import Plan, Training, make_plan
from fedgen.release import Release, Shapes
from fedgen.strategies.base import SiteWork

_COUNTS = 0.02
_CLIP_NORM = 1.0


@dataclass(frozen=True)
class Recipe:
    """Defaults for the `local` settings."""

    epochs: float
    learning_rate: float
    sample_rate: float = 0.05


@dataclass(frozen=True)
class Local:
    """How one strategy's sites train. With `batch_norm`, they use it where privacy is off."""

    private: Recipe
    plain: Recipe
    adam: bool = True
    batch_norm: bool = False

    def recipe(self, job: Job) -> Recipe:
        default = self.plain if math.isinf(job.privacy.epsilon) else self.private
        return replace(default, **job.local.model_dump(exclude={"batch_size"}, exclude_none=True))

    def has_batch_norm(self, job: Job) -> bool:
        return self.batch_norm and math.isinf(job.privacy.epsilon)

    def network(self, job: Job) -> nn.Module:
        """Every site starts from the same weights."""
        with seeded(job.seed):
            return make_network(
                job.network or "cnn", job.size, job.channels, len(job.classes), self.has_batch_norm(job)
            )

    def load(self, release: Release) -> nn.Module:
        network = self.network(release.metadata.job)
        network.load_state_dict(release.tensors("model."))
        return network.eval()

    def plan(self, job: Job) -> Plan:
        return make_plan(job.privacy, (("counts", _COUNTS),), self._training(job), job.rounds)

    def shapes(self, job: Job, claimed: Shapes) -> Shapes:
        with torch.device("meta"):
            weights = prefixed("model.", self.network(job).state_dict())
        return {"counts": (len(job.classes),)} | {name: tuple(value.shape) for name, value in weights.items()}

    def effort(self, job: Job) -> tuple[int, int]:
        return sum(map(math.prod, self.shapes(job, {}).values())), self._training(job).steps * job.rounds

    def site(self, work: SiteWork) -> dict[str, Tensor]:
        job, data, ledger = work.job, work.data, work.ledger
        network, recipe = self.network(job), self.recipe(job)
        if work.start:
            network.load_state_dict(unprefixed("model.", work.start))
        counts = work.start["counts"] if work.start else work.counts()
        count = float(counts[work.present(counts)].sum())
        if count and ledger.plan.epsilon is None:
            # With privacy off the size is no secret, so batches can have the same size at every site.
            rate = min(1.0, job.local.batch_size / max(1, len(data)))
            ledger = Ledger(replace(ledger.plan, training=self._training(job, rate)), ledger.stream)

        def losses(batch: Tensor) -> Tensor:
            logits = network(as_input(data.images[batch.numpy()], work.device))
            labels = torch.from_numpy(data.labels[batch.numpy()]).to(work.device)
            return functional.cross_entropy(logits, labels, reduction="none")

        if count:
            span = (work.round - 1) / job.rounds, work.round / job.rounds
            optimiser = training.Optimiser(
                recipe.learning_rate, clip_norm=_CLIP_NORM, adam=self.adam, span=span
            )
            network.to(work.device)
            training.train(
                network, losses, len(data), count, optimiser, ledger, work.checkpoint, work.on_step
            )
        return {"counts": counts} | prefixed("model.", network.state_dict())

    def _training(self, job: Job, rate: float | None = None) -> Training:
        """Of one round. The epochs are shared among all rounds."""
        recipe = self.recipe(job)
        rate = rate or recipe.sample_rate
        return Training("classifier", rate, max(1, round(recipe.epochs / rate / job.rounds)))
