"""A bundle's U-Net as the decoder of an encoder's latents. It changes no latent.

RAPID's way: the latent is the key that retrieves a public image, the forward process takes that to the step
v, and the U-Net runs the steps from there under the latent. Sites tune it unless `public.tune` is `none`.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from fedgen.codecs.base import Render, as_input
from fedgen.codecs.encoder import EncoderCodec
from fedgen.config.settings import Job
from fedgen.data.images import resized
from fedgen.diffusion import process
from fedgen.privacy.clipping.gradients import Losses
from fedgen.public.bundle import Bundle
from fedgen.public.networks import PublicDenoiser
from fedgen.public.rapid import Retrieval, entries_of
from fedgen.public.tuning import tuned_weights
from fedgen.strategies.base import ServerWork, SiteWork
from fedgen.strategies.belief import within_reach
from fedgen.strategies.feddiff import correction
from fedgen.strategies.feddiff.labelling import PriorSamples
from fedgen.strategies.feddiff.priors import Mixtures
from fedgen.strategies.feddiff.tuned import Tuned
from fedgen.strategies.sampling import Counts

_STARTS_FOR_MOMENTS = 1024
_NEIGHBOURS = 128
# A class may retrieve at least this part of its even share of the public images, however unlike it they are.
_LEAST_ENTRIES = 0.5


class Decoder(Tuned):
    """`features` is the job's codec, and `codec` that of the pictures."""

    name = "decoder"

    def __init__(self, job: Job, bundle: Bundle, features: EncoderCodec) -> None:
        super().__init__(job, bundle, from_noise=not job.public.retrieval)
        self.features = features
        self.correction = correction.Correction(bundle) if job.public.tune == "moments" else None
        self.shares = {correction.NAME: correction.SHARE} if self.correction else {}
        self.widths = {correction.NAME: self.correction.width} if self.correction else {}

    def measure(self, work: SiteWork, counts: Tensor) -> dict[str, Tensor]:
        if not (self.correction and work.present(counts)):
            return {}
        return {correction.NAME: self.correction.measure(work, counts)}

    def sizes(self) -> list[int]:
        return [*super().sizes(), len(self.job.classes) * sum(self.widths.values())]

    def _retrieval(self, entries: Mapping[int, Tensor]) -> Retrieval:
        """Keys are compared by their direction from the mean of their own data set."""
        base = self.bundle.base
        keys = functional.normalize(base.keys - base.keys.mean(0))
        return Retrieval(base.latents, keys, entries, self.job.public.value_step)

    def _condition(self, components: Tensor, labels: Tensor) -> Tensor:
        if not self.training:
            return components
        return torch.cat([components, functional.one_hot(labels, len(self.job.classes)).to(components)], 1)

    def losses(self, module: PublicDenoiser, work: SiteWork, released: Mapping[str, Tensor]) -> Losses:
        stream = work.budget.stream
        base = self.bundle.base
        components = self.bundle.networks(work.device).components
        everything = dict.fromkeys(range(len(self.job.classes)), torch.arange(len(base.keys)))
        rapid = self._retrieval(everything)
        features = self.features.features_in(work.latents(self.features))
        centre = base.keys.mean(0)

        def losses(rows: Tensor) -> Tensor:
            labels = torch.tensor(work.data.labels[rows.numpy()], device=work.device)
            images = resized(work.data.images[rows.numpy()], self.codec.size)[:]
            clean = self.codec(as_input(images, work.device))
            condition = self._condition(components(features[rows].to(work.device)), labels)
            if not self.job.public.retrieval:
                return process.private_losses(module, clean, condition, stream)
            entries = rapid.found(functional.normalize(features[rows] - centre), labels)[:, 0]
            return rapid.losses(module, clean, entries, condition, stream)

        return losses

    def renders(self, work: ServerWork, counts: Counts, mixtures: Mixtures) -> Callable[[int], Render]:
        """From a label to what turns that class's latents into the `codec`'s."""
        settings = work.settings
        samples = PriorSamples.of(work, counts, mixtures)
        features = self.features.features_in(samples.latents)
        centre = features.mean(0)
        rapid = self._retrieval(self._entries(samples, features))
        components = self.bundle.networks(work.device).components
        denoiser = self._pooled(work, counts)
        first = settings.public.value_step if settings.public.retrieval else 1.0
        sigmas = process.trajectory(denoiser, settings.sampling.steps or self.sampling_steps, first)
        fit = self.correction.pooled(work, counts) if self.correction else None
        self.codec.to(work.device)

        def retrieved(label: int, latents: Tensor, generator: torch.Generator) -> Tensor:
            if not settings.public.retrieval:
                return torch.zeros(len(latents), *self.codec.shape)
            keys = functional.normalize(self.features.features_in(latents) - centre)
            near = rapid.found(
                keys, torch.full((len(keys),), label), settings.sampling.neighbours or _NEIGHBOURS
            )
            chosen = torch.randint(near.shape[1], (len(near), 1), generator=generator)
            return rapid.latents[near.gather(1, chosen)[:, 0]]

        @cache
        def corrected(label: int) -> Callable[[Tensor], Tensor]:
            if fit is None:
                return lambda starts: starts
            generator = torch.Generator().manual_seed(settings.seed + label)
            latents = mixtures(len(work.releases), label).sample(_STARTS_FOR_MOMENTS, generator)
            return fit(label, retrieved(label, latents, generator))

        def render(label: int, latents: Tensor, generator: torch.Generator) -> Tensor:
            latents = latents.float().cpu()
            starts = corrected(label)(retrieved(label, latents, generator)).to(work.device)
            labels = torch.full((len(starts),), label, device=work.device)
            condition = self._condition(
                components(self.features.features_in(latents).to(work.device)), labels
            )
            return process.sample(denoiser, starts, sigmas, condition, settings.sampling.scheduler, generator)

        return lambda label: partial(render, label)

    def _entries(self, samples: PriorSamples, features: Tensor) -> dict[int, Tensor]:
        """The public images that a classifier of the prior gives to each class, or most nearly does."""
        base = self.bundle.base
        logits = samples.discriminant(features, base.keys)
        margins = logits - logits.max(1, keepdim=True).values
        shares = samples.labels.bincount(minlength=margins.shape[1]) / len(samples.labels)
        alike = {}
        for label, margin in enumerate(margins.T):
            least = math.ceil(_LEAST_ENTRIES * len(margin) * min(float(shares[label]), 1 / len(shares)))
            alike[label] = margin.topk(max(1, least, int((margin == 0).sum()))).indices
        return entries_of(self.bundle.manifest, base.labels, self.job.classes, alike)

    def _pooled(self, work: ServerWork, counts: Counts) -> PublicDenoiser:
        """The U-Net, with the mean of the sites' tuned weights, which has less noise than any one site's."""
        denoiser = (self.untrained() if self.training else self.bundle.networks(work.device).denoiser).eval()
        sizes = {site: counts[site].sum() for site, one in enumerate(work.releases) if self.is_in(one.shapes)}
        if sum(sizes.values()):
            weights = tuned_weights(denoiser)
            states = (work.releases[site].tensors(f"{self.name}.") for site in sizes)
            rows = torch.stack([torch.cat([state[name].flatten() for name in weights]) for state in states])
            shares = torch.tensor(list(sizes.values())).float()
            mean = shares / shares.sum() @ within_reach(rows)
            for weight, values in zip(
                weights.values(), mean.split([one.numel() for one in weights.values()]), strict=True
            ):
                weight.detach().copy_(values.view(weight.shape))
        return denoiser.to(work.device)
