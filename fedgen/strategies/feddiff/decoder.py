"""A bundle's U-Net as the decoder of an encoder's latents. It changes no latent.

RAPID's way: the latent is the key that retrieves a public image, the forward process takes that to the step
v, and the U-Net runs the steps from there under the latent. Sites tune it unless `public.tune` is `none`.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from fedgen.codecs.base import Render, as_input
from fedgen.codecs.encoder import EncoderCodec
from fedgen.codecs.frequencies import dct_matrix
from fedgen.config.settings import Job
from fedgen.data.images import resized
from fedgen.diffusion import moments, process
from fedgen.privacy.clipping.gradients import Losses
from fedgen.public.bundle import Bundle
from fedgen.public.networks import PublicDenoiser, seated_outputs
from fedgen.public.rapid import Retrieval, entries_of
from fedgen.strategies.base import ServerWork, SiteWork
from fedgen.strategies.feddiff import class_means
from fedgen.strategies.feddiff.labelling import PriorSamples
from fedgen.strategies.feddiff.priors import Mixtures
from fedgen.strategies.feddiff.tuned import Tuned
from fedgen.strategies.sampling import Counts

_MOMENTS = "decoder means"
_MOMENTS_SHARE = 0.15
# In units of the typical distance of a public latent from their mean.
_CLIP = 1.1
_LARGEST_CLIP = 5.0
_PICTURES_FOR_A_MEAN = 256
_NEIGHBOURS = 128
# A class may retrieve at least this part of its even share of the public images, however unlike it they are.
_LEAST_ENTRIES = 0.5


class Decoder(Tuned):
    """`features` is the job's codec, and `codec` that of the pictures."""

    name = "decoder"

    def __init__(self, job: Job, bundle: Bundle, features: EncoderCodec) -> None:
        super().__init__(job, bundle, from_noise=not job.public.retrieval)
        self.features = features
        self.shares = {_MOMENTS: _MOMENTS_SHARE} if job.public.tune == "moments" else {}
        self.widths = dict.fromkeys(self.shares, math.prod(self.codec.shape))

    def measure(self, work: SiteWork, counts: Tensor) -> dict[str, Tensor]:
        """Each class's mean picture, in the U-Net's latent."""
        if not (self.shares and work.present(counts)):
            return {}
        images = resized(work.data.images, self.codec.size)
        rows = seated_outputs(self.codec, images, self.codec.shape, work.device, work.budget.stream)
        centre, *norms = self._public_moments()
        return {_MOMENTS: class_means.measured(work, _MOMENTS, rows.sub_(centre).flatten(1), counts, *norms)}

    def _public_moments(self) -> tuple[Tensor, float, float]:
        """The public latents' mean, and about that the usual clip norm and the largest."""
        variances, centre = torch.var_mean(self.bundle.base.latents, 0, correction=0)
        radius = math.sqrt(variances.sum() + 1e-6)
        return centre, _CLIP * radius, _LARGEST_CLIP * radius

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
        self.codec.to(work.device)

        def decoded(label: int, latents: Tensor, generator: torch.Generator) -> Tensor:
            own = self.features.features_in(latents.float().cpu())
            labels = torch.full((len(own),), label)
            starts = torch.zeros(len(own), *self.codec.shape)
            if settings.public.retrieval:
                keys = functional.normalize(own - centre)
                near = rapid.found(keys, labels, settings.sampling.neighbours or _NEIGHBOURS)
                chosen = torch.randint(near.shape[1], (len(near), 1), generator=generator)
                starts = rapid.latents[near.gather(1, chosen)[:, 0]]
            condition = self._condition(components(own.to(work.device)), labels.to(work.device))
            scheduler = settings.sampling.scheduler
            return process.sample(denoiser, starts.to(work.device), sigmas, condition, scheduler, generator)

        public_mean, *norms = self._public_moments()
        means = class_means.pooled(work, _MOMENTS, counts, *norms) if self.shares else {}

        @cache
        def render(label: int) -> Render:
            shift = torch.zeros((), device=work.device)
            if wanted := means.get(label):
                generator = torch.Generator().manual_seed(settings.seed + label)
                latents = mixtures(len(work.releases), label).sample(_PICTURES_FOR_A_MEAN, generator)
                drawn = decoded(label, latents, generator).cpu()
                gap = public_mean + wanted.mean.view(self.codec.shape) - drawn.mean(0)
                noise = math.sqrt(wanted.noise**2 + drawn.var(0).mean() / len(drawn))
                shift = _beyond_noise(gap, noise).to(work.device)
            return lambda latents, generator: decoded(label, latents, generator) + shift

        return render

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
        having = [site for site, one in enumerate(work.releases) if self.is_in(one.shapes)]
        if having:
            weights = torch.from_numpy(counts[having].sum(axis=1)).float().clamp(min=1e-9)
            states = [work.releases[site].tensors(f"{self.name}.") for site in having]
            mean = {
                name: torch.tensordot(weights / weights.sum(), torch.stack([one[name] for one in states]), 1)
                for name in states[0]
            }
            denoiser.load_state_dict(mean, strict=False)
        return denoiser.to(work.device)


def _beyond_noise(planes: Tensor, noise: float) -> Tensor:
    """C×H×W, with each half-octave of its frequencies shrunk by how much of that is `noise`."""
    rows, columns = (dct_matrix(side) for side in planes.shape[1:])
    radii = torch.hypot(torch.arange(len(rows)).float()[:, None], torch.arange(len(columns)).float())
    groups = (2 * (1 + radii).log2()).long().expand(planes.shape).flatten()
    spectrum = moments.shrunk((rows @ planes @ columns.T).flatten(), noise, groups)
    return rows.T @ spectrum.view(planes.shape) @ columns
