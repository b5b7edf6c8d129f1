"""RAPID as in its paper: a site fine-tunes a bundle's denoiser, and samples start from retrieved latents.

Without `public.retrieval` this is plain fine-tuning, sampled from pure noise.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedgen.codecs.base import Codec, as_input
from fedgen.codecs.descriptions import descriptions_of
from fedgen.codecs.planes import planes_of
from fedgen.diffusion import process
from fedgen.privacy.plan import Training
from fedgen.privacy.views import augmented
from fedgen.public import steering, store
from fedgen.public.bundle import Bundle
from fedgen.public.networks import Networks
from fedgen.public.rapid import Retrieval
from fedgen.public.tuning import tunable
from fedgen.release import Shapes
from fedgen.strategies.base import ServerWork, SiteWork, rows_clipped_together
from fedgen.strategies.belief import Claim, beyond_noise, ceilings, least_multiplier
from fedgen.strategies.feddiff.priors import prior_of
from fedgen.strategies.feddiff.variant import SHARES, STEPS, Objective, Variant, modelled
from fedgen.strategies.sampling import Load, Sampler, sample_count
from fedgen.strategies.weighting import class_weights, require_some

_STEERING_SHARE = 0.25
# A public denoiser needs one pass, and smaller steps the more of its weights they move.
_SAMPLE_RATE, _LEARNING_RATES = 0.01, {"all": 0.003, "attention": 0.1, "adapters": 0.02}
_SAMPLING_STEPS = 10
_MOST_QUERIES = 8192
_RETRIEVED, _REFINED = 0.7, 0.3


class Tuned(Variant):
    """A release has each class's mean descriptor as `steering.c`, if the job steers."""

    @cached_property
    def bundle(self) -> Bundle:
        return store.bundle_named(str(self.job.public.bundle))

    @property
    def codec(self) -> Codec:
        return self.bundle.networks(torch.device("cpu")).codec

    @property
    def first_step(self) -> float:
        """The share of the schedule at which sampling starts. Only the steps below it are trained."""
        return self.job.public.value_step if self.job.public.retrieval else 1.0

    def names(self) -> dict[str, str]:
        tuned = f", {self.job.public.tune} tuned" if self.training() else ""
        start = "retrieval" if self.job.public.retrieval else "noise"
        return {"codec": "public", "start": start, "denoiser": f"public{tuned}"}

    def shares(self) -> dict[str, float]:
        return SHARES | ({"steering": _STEERING_SHARE} if self.job.public.steers else {})

    def training(self) -> Training | None:
        return self.denoiser_training(_SAMPLE_RATE * self.job.effort, STEPS)

    def networks(self) -> dict[str, nn.Module]:
        return (
            {"denoiser": tunable(Networks(self.bundle.manifest).denoiser, self.job)}
            if self.training()
            else {}
        )

    def statistics(self, work: SiteWork, counts: Tensor) -> dict[str, Tensor]:
        if not self.job.public.steers:
            return {}
        rows = self.bundle.networks(work.device).describer.describe(work.data.images, work.budget.stream)
        classes = work.by_class("steering", rows)
        return {
            f"steering.{label}": steering.mean_descriptor(classes[label], float(counts[label]), rows.shape[1])
            for label in work.present(counts)
        }

    def objectives(self, work: SiteWork, released: Mapping[str, Tensor]) -> Iterator[Objective]:
        if not self.training():
            return
        job, stream, public = self.job, work.budget.stream, self.bundle.networks(work.device)
        denoiser, descriptors = tunable(public.denoiser, job), self.bundle.base.descriptors
        steered = {
            label: steering.like_one_class(descriptors, released[f"steering.{label}"], 1 / len(job.classes))
            if job.public.steers
            else None
            for label in modelled(job, released)
        }
        rapid = self.retrieval(public, steered)

        def losses(rows: Tensor) -> Tensor:
            labels = torch.tensor(work.data.labels[rows.numpy()], device=work.device)
            # A learned latent does not flip or shift with its image, so each view is encoded.
            pixels = as_input(work.data.images[rows.numpy()], work.device)
            clean = public.codec(augmented(pixels, job.denoiser.augment, stream))
            if job.public.retrieval:
                return rapid.losses(denoiser, clean, labels, stream)
            return process.private_losses(denoiser, clean, labels, stream, self.first_step)

        optimiser = self.denoiser_optimiser(_LEARNING_RATES[job.public.tune])
        untrusted = self.bundle.manifest.activations() if work.untrusted_weights else None
        yield Objective("denoiser", denoiser, losses, optimiser, job.views, untrusted=untrusted)

    def retrieval(self, public: Networks, steered: Mapping[int, Tensor | None]) -> Retrieval:
        """A class retrieves from the public class of its name, or else as `steered`, or else anywhere."""
        base, names, entries = self.bundle.base, self.bundle.manifest.classes, {}
        for label, chosen in steered.items():
            name = self.job.classes[label]
            entries[label] = torch.arange(len(base.keys)) if chosen is None else chosen
            if name in names and (named := base.labels == names.index(name)).any():
                entries[label] = named.nonzero().flatten()
        return Retrieval(public, base, entries, self.bundle.manifest.key_step, self.job.public.value_step)

    def generators(self, work: ServerWork) -> tuple[NDArray[np.float64], Load]:
        counts = class_weights(work)
        tuned = TunedSampling(self, work, counts, 1.0)

        def load(site: int, label: int) -> Sampler:
            tuned.load(site)
            return Sampler(
                lambda count, chance: tuned.finish(tuned.starts(label, count, chance), label, chance)
            )

        return counts, load

    def shapes(self, claimed: Shapes, labels: list[int]) -> Shapes:
        size = (self.bundle.manifest.descriptors,)
        steered = {f"steering.{label}": size for label in labels if self.job.public.steers}
        return {**steered, **super().shapes(claimed, labels)}

    def sizes(self) -> list[int]:
        return [self.bundle.weights, self.bundle.manifest.activations() * rows_clipped_together(self.job)]


class TunedBesidePrior(Tuned):
    """Some of the samples come from the prior. Only as pictures are the two kinds comparable."""

    @property
    def codec(self) -> Codec:
        return planes_of(self.job)

    @property
    def first_step(self) -> float:
        return self.job.public.value_step

    def names(self) -> dict[str, str]:
        return super().names() | {"start": "retrieval and prior" if self.job.public.retrieval else "prior"}

    def shares(self) -> dict[str, float]:
        left = 1 - sum(super().shares().values())
        return super().shares() | {"prior": left * (1 - self.job.denoiser.share if self.training() else 1)}

    def statistics(self, work: SiteWork, counts: Tensor) -> dict[str, Tensor]:
        return super().statistics(work, counts) | prior_of(self.job).measure(work, counts)

    def generators(self, work: ServerWork) -> tuple[NDArray[np.float64], Load]:
        counts, mixtures = prior_of(self.job).pooled(work)
        counts, settings, codec = (
            counts[: len(work.releases)],
            work.settings.sampling,
            descriptions_of(self.job),
        )
        share = self.job.public.retrieval * (_RETRIEVED if settings.retrieved is None else settings.retrieved)
        # Beside retrieved samples, the prior's are there for the detail that the autoencoder loses.
        refined = 0 if share else _REFINED if settings.refined is None else settings.refined
        tuned = TunedSampling(self, work, require_some(counts), share)
        learned = tuned.public.codec

        def load(site: int, label: int) -> Sampler:
            def finished(starts: Tensor, chance: torch.Generator) -> Tensor:
                return codec.planes.encode(learned.decode(tuned.finish(starts, label, chance)))

            def draw(count: int, chance: torch.Generator) -> Tensor:
                planes = torch.empty(count, *codec.planes.shape)
                retrieved = torch.rand(count, generator=chance) < share
                if retrieved.any():
                    planes[retrieved] = finished(tuned.starts(label, int(retrieved.sum()), chance), chance)
                if not retrieved.all():
                    planes[~retrieved] = codec.render(mixture.sample(int((~retrieved).sum()), chance), chance)
                if some := round(count * refined):
                    planes[:some] = finished(learned.encode(codec.planes.decode(planes[:some])), chance)
                return planes.to(work.device)

            tuned.load(site)
            mixture = mixtures(site, label)
            return Sampler(draw)

        return counts, load

    def shapes(self, claimed: Shapes, labels: list[int]) -> Shapes:
        return {**super().shapes(claimed, labels), **prior_of(self.job).shapes(claimed, labels)}

    def sizes(self) -> list[int]:
        return [*super().sizes(), *prior_of(self.job).sizes()]


class TunedSampling:
    """The tuned denoiser at the server, where this `share` of the samples may start from retrieval."""

    def __init__(self, variant: Tuned, work: ServerWork, counts: NDArray[np.float64], share: float) -> None:
        self.variant, self.work, self.counts, self.share = variant, work, counts, share
        self.public = variant.bundle.networks(work.device)
        self.denoiser = tunable(self.public.denoiser, variant.job)
        self.steps = work.settings.sampling.steps or _SAMPLING_STEPS

    def load(self, site: int) -> None:
        self.denoiser.load_state_dict(self.work.releases[site].tensors("denoiser."), strict=False)

    def starts(self, label: int, count: int, generator: torch.Generator) -> Tensor:
        if not self.variant.job.public.retrieval:
            return torch.zeros(count, *self.public.codec.shape)
        entries = self._candidates[label]
        return self.variant.bundle.base.latents[
            entries[torch.randint(len(entries), (count,), generator=generator)]
        ]

    def finish(self, starts: Tensor, label: int, generator: torch.Generator) -> Tensor:
        device, scheduler = self.work.device, self.work.settings.sampling.scheduler
        sigmas = process.trajectory(self.denoiser, self.steps, self.variant.first_step)
        labels = torch.full((len(starts),), label, device=device)
        return process.sample(self.denoiser, starts.to(device), sigmas, labels, scheduler, generator)

    @cached_property
    def _candidates(self) -> dict[int, Tensor]:
        settings, rapid = self.work.settings, self.variant.retrieval(self.public, self._steered())
        count = max(1, min(_MOST_QUERIES, round(self.share * sample_count(settings, self.counts.sum()))))
        queries = rapid.queries(count, self.steps, torch.Generator().manual_seed(settings.seed + 1))
        return rapid.candidates(queries, settings.sampling.neighbours)

    def _descriptors(self, site: int) -> dict[int, Claim]:
        claims = {}
        multiplier = least_multiplier(self.variant.plan(), "steering")
        for label in np.flatnonzero(self.counts[site]).tolist():
            mean = self.work.releases[site].tensor(f"steering.{label}").double()
            count = float(self.counts[site, label])
            noise = multiplier * math.sqrt(len(mean)) / count
            longest = steering.longest_descriptor(len(mean))
            excess = beyond_noise(mean, noise) / longest
            claims[label] = Claim(label, mean[None].renorm(2, 0, longest)[0], count, noise, excess=excess)
        return claims

    def _steered(self) -> Mapping[int, Tensor | None]:
        """Every site's mean descriptors are pooled, so that each class is told from all the others."""
        held, descriptors = (
            np.flatnonzero(self.counts.any(axis=0)).tolist(),
            self.variant.bundle.base.descriptors,
        )
        if not self.variant.job.public.steers:
            return dict.fromkeys(held)
        sums = torch.zeros(self.counts.shape[1], descriptors.shape[1], dtype=torch.float64)
        # A mean's noise falls with the count, so its precision grows with the square.
        weights = self.counts**2
        for site, most in enumerate(
            ceilings(self._descriptors, len(weights), self.work.settings.sampling.cap)
        ):
            for label, claim in self._descriptors(site).items():
                weights[site, label] *= max(1e-30, min(1.0, most.get(label, math.inf) / claim.precision()))
                sums[label] += weights[site, label] * claim.value
        means = sums[held] / torch.from_numpy(weights.sum(0)[held, None])
        entries = steering.among_classes(descriptors, means, torch.from_numpy(self.counts.sum(0)[held]))
        return dict(zip(held, entries, strict=True))
