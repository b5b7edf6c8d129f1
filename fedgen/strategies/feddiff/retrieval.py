"""The start from a public image's latent, noised to the share `public.value_step` of the schedule.

For a bundle's U-Net this is RAPID, whose keys find the images, within the sites' steering. Otherwise the
prior says which are like a class, which costs no budget. A public class of the same name goes before both.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from fedgen.classifier.networks import make_head
from fedgen.classifier.training import Trainer
from fedgen.codecs.base import recoded
from fedgen.config.running import ClassifierSettings
from fedgen.devices import seeded
from fedgen.progress import Notice, silent
from fedgen.public import steering
from fedgen.public.bundle import Bundle
from fedgen.public.networks import seated_outputs
from fedgen.public.rapid import entries_of, trajectory_keys
from fedgen.strategies.base import ServerWork, SiteWork
from fedgen.strategies.feddiff import class_means
from fedgen.strategies.feddiff.labelling import PriorSamples
from fedgen.strategies.feddiff.priors import Mixtures
from fedgen.strategies.feddiff.starts import FromPrior, Model, Start, mixed
from fedgen.strategies.feddiff.tuned import Tuned
from fedgen.strategies.sampling import Counts, Draw, sample_count
from fedgen.strategies.weighting import usual_strength

_STEERING_SHARE = 0.25
_MOST_QUERIES = 8192
_NEIGHBOURS = 8
# By default, the share of a class that is retrieved beside a prior, and the most samples of a labelled image.
_RETRIEVED_IF_STEERED = 0.7
_RETRIEVED_IF_LABELLED = 0.5
_USES = 3
_MOST_ENTRIES = 20_000
# The squared distance between the means of the public and the synthetic latents, over the latter's variance.
# It is 0.05 for other images of Fashion-MNIST, and 0.4 for CIFAR-100 beside CIFAR-10.
_MOST_SHIFT = 0.15
_UNLIKE = (
    "The bundle's images are unlike the sites', so no sample starts from them; "
    "sampling.retrieved would override that."
)


@dataclass(frozen=True)
class Found:
    """Public `latents` in the denoiser's codec, each class's `entries` among them, and its usual `share`."""

    latents: Tensor
    entries: Mapping[int, Tensor]
    share: Callable[[Model], float]


class FromRetrieval(Start):
    """Beside a prior, the samples that are not retrieved start `otherwise`."""

    def __init__(self, otherwise: Start, bundle: Bundle) -> None:
        super().__init__(otherwise.denoiser, otherwise.codec)
        self.otherwise = otherwise
        self.bundle = bundle
        self.title = "retrieval and prior" if isinstance(otherwise, FromPrior) else "retrieval"

    def find(self, work: ServerWork, counts: Counts, mixtures: Mixtures | None) -> Found:
        raise NotImplementedError

    def draws(self, work: ServerWork, counts: Counts, mixtures: Mixtures | None) -> Callable[[Model], Draw]:
        found = self.find(work, counts, mixtures)
        others = self.otherwise.draws(work, counts, mixtures)
        asked = work.settings.sampling.retrieved if mixtures else 1.0

        def of(model: Model) -> Draw:
            entries = found.entries.get(model.label, torch.empty(0))

            def starts(count: int, chance: torch.Generator) -> Tensor:
                picked = entries[torch.randint(len(entries), (count,), generator=chance)]
                return found.latents[picked].to(work.device)

            if not len(entries):
                return others(model)
            retrieved = self.denoised(model, starts, work.settings.public.value_step)
            return mixed(retrieved, others(model), found.share(model) if asked is None else asked)

        return of


class Labelled(FromRetrieval):
    """A classifier of the prior gives each public image to a class, unless they are unlike the sites'."""

    def find(self, work: ServerWork, counts: Counts, mixtures: Mixtures | None) -> Found:
        mixtures = cast(Mixtures, mixtures)
        seed = work.settings.seed
        generator = torch.Generator().manual_seed(seed)
        base = self.bundle.base
        chosen = torch.randperm(len(base.latents), generator=generator)[:_MOST_ENTRIES]
        learned = self.bundle.codec.to(work.device)
        parts = base.latents[chosen].split(8 * learned.at_once)
        public = torch.cat([recoded(part, learned, self.codec, generator).cpu() for part in parts])

        samples = PriorSamples.of(work, counts, mixtures)
        latents = samples.latents
        shift = latents.mean(0) - public.mean(0)
        if (
            work.settings.sampling.retrieved is None
            and shift.square().sum() > _MOST_SHIFT * latents.var(0).sum()
        ):
            work.progress(Notice(_UNLIKE))
            return Found(public, {}, lambda model: 0)

        with seeded(seed), torch.enable_grad():
            head = make_head(self.codec, samples.classes)
            trainer = Trainer(ClassifierSettings(), samples.classes, seed, work.device, silent)
            trainer.on_latents(head, latents, samples.labels.numpy(), usual_strength(work))
        # The autoencoder smooths every image alike, and this takes that out.
        public += shift
        given = head[1:](public.to(work.device)).argmax(1).cpu()
        labelled = {label: (given == label).nonzero().flatten() for label in range(samples.classes)}
        entries = entries_of(self.bundle.manifest, base.labels[chosen], work.settings.job().classes, labelled)

        def share(model: Model) -> float:
            # A class that could afford clusters has a better shape than public images can give it.
            if model.mixture and len(model.mixture.weights) > 1:
                return 0
            return min(
                _RETRIEVED_IF_LABELLED, _USES * len(entries[model.label]) / counts[:, model.label].sum()
            )

        return Found(public, entries, share)


class Steered(FromRetrieval):
    """The U-Net's own trajectories find the entries. Steering keeps them to those like a class's mean."""

    denoiser: Tuned

    def __init__(self, otherwise: Start, bundle: Bundle) -> None:
        super().__init__(otherwise, bundle)
        if self.denoiser.job.public.steer:
            self.shares = {"steering": _STEERING_SHARE}
            self.widths = {"steering": bundle.manifest.descriptors}

    def measure(self, work: SiteWork, counts: Tensor) -> dict[str, Tensor]:
        if not self.shares or not (held := work.present(counts)):
            return {}
        describer = self.bundle.networks(work.device).describer
        shape = (self.bundle.manifest.descriptors,)
        rows = seated_outputs(
            describer, work.data.images, work.job.size, shape, work.device, work.budget.stream
        )
        classes = work.by_class("steering", rows)
        means = [
            steering.mean_descriptor(classes[label], float(counts[label]), rows.shape[1]) for label in held
        ]
        return {"steering": torch.stack(means)}

    def find(self, work: ServerWork, counts: Counts, mixtures: Mixtures | None) -> Found:
        settings = work.settings
        held = np.flatnonzero(counts.any(axis=0)).tolist()
        steered = self._steered(work, counts[: len(work.releases)]) if self.shares else dict.fromkeys(held)
        rapid = self.denoiser.retrieval(steered)
        count = min(_MOST_QUERIES, sample_count(settings, self.codec, counts.sum()))
        steps = settings.sampling.steps or self.denoiser.sampling_steps
        public = self.bundle.networks(work.device)
        chance = torch.Generator().manual_seed(settings.seed + 1)
        queries = trajectory_keys(public, count, steps, self.bundle.manifest.key_step, chance)
        entries = rapid.candidates(queries, settings.sampling.neighbours or _NEIGHBOURS)
        return Found(self.bundle.base.latents, entries, lambda model: _RETRIEVED_IF_STEERED)

    def _steered(self, work: ServerWork, counts: Counts) -> dict[int, Tensor]:
        """Every site's mean descriptors are pooled, so that each class is told from all the others."""
        descriptors = self.bundle.base.descriptors
        size = descriptors.shape[1]
        found = class_means.pooled(
            work, "steering", counts, math.sqrt(size), steering.longest_descriptor(size)
        )
        if not found:
            return {}
        means = torch.stack([one.mean for one in found.values()])
        sizes = torch.from_numpy(counts.sum(0)[list(found)])
        return dict(zip(found, steering.among_classes(descriptors, means, sizes), strict=True))
