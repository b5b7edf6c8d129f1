"""The site's half of the strategies that train the classifier itself: with DP-SGD, or plainly."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import update_bn

from fedgen.classifier.networks import layers_of, make_head, make_network
from fedgen.classifier.training import Trainer
from fedgen.codecs.base import VectorCodec, as_input
from fedgen.config.running import ClassifierSettings
from fedgen.config.settings import Job
from fedgen.devices import seeded
from fedgen.diffusion import moments
from fedgen.errors import FedgenError
from fedgen.privacy import training
from fedgen.privacy.budget import Budget
from fedgen.privacy.checkpoint import prefixed, unprefixed
from fedgen.privacy.plan import Plan, Training, make_plan
from fedgen.progress import silent
from fedgen.release import Release, Shapes
from fedgen.strategies.base import ServerWork, SiteWork, Strategy, feature_codec, rows_clipped_together
from fedgen.strategies.baselines import dp_mix
from fedgen.strategies.weighting import class_weights, is_balancing

_COUNTS = 0.02
_MEAN = 0.03
_CLIP_NORM = 1.0
_LARGEST_ACTIVATION = 48 * 32**2
_IMAGES_FOR_BATCH_NORM = 2048


@dataclass(frozen=True)
class Recipe:
    """Defaults for the `local` settings. Without privacy, small data gets more epochs, for `fewest_steps`."""

    epochs: float
    learning_rate: float
    sample_rate: float = 0.05
    fewest_steps: int = 0
    label_smoothing: float = 0


@dataclass(frozen=True)
class Local:
    """How one strategy's sites train. With `batch_norm`, convolutions get it where privacy is off.

    `on_features` replaces `private` for the network `envelopes`, whose steps cost far less. `on_encoder`
    replaces `private` and `plain` for a head on a pretrained encoder, whose features a site that is `alone`
    can also centre.
    """

    private: Recipe
    plain: Recipe
    on_features: Recipe | None = None
    on_encoder: tuple[Recipe, Recipe] | None = None
    alone: bool = False
    adam: bool = True
    batch_norm: bool = False

    def strategy(self, **server: Any) -> Strategy:
        found = Strategy(plan=self.plan, site=self.site, shapes=self.shapes, workload=self.workload, **server)
        return replace(found, defaults=self.defaults)

    def defaults(self, job: Job) -> dict[str, Any]:
        return {f"local.{name}": value for name, value in vars(self.recipe(job)).items() if value}

    def recipe(self, job: Job) -> Recipe:
        private = self.private
        plain = self.plain
        if self.on_encoder and feature_codec(job):
            private, plain = self.on_encoder
        elif self.on_features and job.network == "envelopes":
            private = self.on_features
        default = plain if math.isinf(job.privacy.epsilon) else private
        return replace(default, **job.local.model_dump(include=set(vars(default)), exclude_none=True))

    def has_batch_norm(self, job: Job) -> bool:
        return self.batch_norm and math.isinf(job.privacy.epsilon) and job.network in ("cnn", "resnet")

    def network(self, job: Job) -> nn.Module:
        """Every site starts from the same weights."""
        with seeded(job.seed):
            if codec := feature_codec(job):
                return layers_of(make_head(codec, len(job.classes), job.network or "linear"))
            return make_network(
                job.network or "cnn", job.size, job.channels, len(job.classes), self.has_batch_norm(job)
            )

    def load(self, release: Release) -> nn.Module:
        network = self.network(release.metadata.job)
        network.load_state_dict(weights(release))
        return network.eval()

    def plan(self, job: Job) -> Plan:
        if job.network == "linear" and (job.privacy.dropout or job.privacy.submodels > 1):
            raise FedgenError("classifier.kind=linear has no hidden layer to split; choose another network.")
        shares = {"counts": _COUNTS}
        if job.local.pool_share:
            shares["prior"] = job.local.pool_share
        if self.alone and feature_codec(job):
            shares["mean"] = _MEAN
        return make_plan(job.privacy, shares, self._training(job), job.rounds)

    def shapes(self, job: Job, claimed: Shapes) -> Shapes:
        with torch.device("meta"):
            state = prefixed("model.", self.network(job).state_dict())
        return {"counts": (len(job.classes),)} | {name: tuple(value.shape) for name, value in state.items()}

    def workload(self, job: Job) -> tuple[int, int]:
        sizes = [
            sum(map(math.prod, self.shapes(job, {}).values())),
            rows_clipped_together(job) * math.prod(job.size) * job.channels,
        ]
        sizes += dp_mix.prior_of(job).sizes() if job.local.pool_share else []
        return max(sizes), self._training(job).steps * job.rounds * job.views

    def site(self, work: SiteWork) -> dict[str, Tensor]:
        job = work.job
        data = work.data
        budget = work.budget
        network = self.network(job)
        recipe = self.recipe(job)
        if work.start:
            network.load_state_dict(unprefixed("model.", work.start))
        counts = work.start["counts"] if work.start else work.counts()
        count = float(counts[work.present(counts)].sum())
        pool = dp_mix.pool_of(work, counts) if count else None
        if pool is not None and job.local.pool_epochs and not work.start:
            pretraining = ClassifierSettings(epochs=job.local.pool_epochs)
            Trainer(pretraining, len(job.classes), job.seed, work.device, silent).on_images(
                network, pool.images, pool.labels
            )
        codec = feature_codec(job)
        centre = None
        latents = codec.latents_of(data) if codec else None
        if codec and latents is not None and self.alone and count:
            centre = _centre(work, latents, count, codec)
            latents = latents - centre
        if count and budget.plan.epsilon is None:
            # With privacy off the size is no secret, so batches can have the same size at every site.
            rate = min(1.0, job.local.batch_size / max(1, len(data)))
            budget = Budget(replace(budget.plan, training=self._training(job, rate)), budget.stream)

        def losses(batch: Tensor) -> Tensor:
            if self.has_batch_norm(job):
                network.train(len(batch) > 1)  # one image may have too few values to normalise
            if latents is None:
                images, labels = dp_mix.rows_of(batch, work, pool)
            else:
                images = latents[batch].to(work.device)
                labels = torch.tensor(data.labels[batch.numpy()]).to(work.device)
            found = functional.cross_entropy(
                network(images), labels, reduction="none", label_smoothing=recipe.label_smoothing
            )
            return found.view(len(batch), -1).mean(1)

        if count:
            span = (work.round - 1) / job.rounds, work.round / job.rounds
            optimiser = training.Optimiser(
                recipe.learning_rate, clip_norm=_CLIP_NORM, adam=self.adam, span=span
            )
            network.to(work.device)
            largest = max(math.prod(job.size) * job.channels, _LARGEST_ACTIVATION)
            training.train(
                network,
                losses,
                len(data),
                count,
                optimiser,
                budget,
                work.checkpoint,
                work.on_step,
                job.views,
                largest if work.start and work.untrusted_weights else None,
            )
            if self.has_batch_norm(job):
                _measure_batch_norm(network, work)
        if centre is not None:
            weight, bias, *_ = network.parameters()
            bias.data -= weight.data @ centre.to(weight)
        return {"counts": counts} | prefixed("model.", network.state_dict())

    def _training(self, job: Job, rate: float | None = None) -> Training:
        """Of one round. The epochs are shared among all rounds, and the rate is fitted to whole steps."""
        recipe = self.recipe(job)
        epochs = job.local.epochs or max(recipe.epochs, recipe.fewest_steps * (rate or 0))
        steps = max(1, round(epochs / (rate or recipe.sample_rate) / job.rounds))
        return Training("classifier", min(1.0, epochs / (steps * job.rounds)), steps)


def weights(release: Release) -> dict[str, Tensor]:
    """A negative variance would turn every logit of an ensemble into NaN."""
    sent = release.tensors("model.")
    return {
        name: value.clamp(min=0) if name.endswith("running_var") else value for name, value in sent.items()
    }


def balance_logits(work: ServerWork, network: nn.Module) -> None:
    """Take the classes' noised sizes out of a network that learned them along with the images."""
    totals = class_weights(replace(work, progress=silent)).sum(axis=0)
    if is_balancing(work.settings, totals):
        *_, bias = network.parameters()
        bias.data -= torch.from_numpy(np.log(np.where(totals > 0, totals, totals.max()) / totals.max())).to(
            bias
        )


def _centre(work: SiteWork, latents: Tensor, count: float, codec: VectorCodec) -> Tensor:
    """One kind of image has a large mean, which would take up most of each clipped gradient."""

    def measure() -> dict[str, Tensor]:
        records = work.budget.records("mean", latents)
        return {"": moments.mean(records, count, codec.longest, 1.0, codec.groups).float()}

    return work.checkpoint.once("mean", measure)[""]


def _measure_batch_norm(network: nn.Module, work: SiteWork) -> None:
    """The running averages lag behind a short training, and no checkpoint holds them."""
    chosen = work.budget.stream.uniform(len(work.data)).argsort()[:_IMAGES_FOR_BATCH_NORM]
    if len(chosen) > 1:
        parts = chosen.tensor_split(math.ceil(len(chosen) / 256))
        update_bn((as_input(work.data.images[part.numpy()], work.device) for part in parts), network)
