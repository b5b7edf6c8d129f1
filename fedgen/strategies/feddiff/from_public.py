"""FedDiff from a public bundle, at the server. A sample starts from retrieval, the prior or noise."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgen.config.settings import SamplingSettings
from fedgen.diffusion.codecs import make_codec
from fedgen.diffusion.descriptions import Descriptions
from fedgen.diffusion.mixture import Mixture
from fedgen.public import steering
from fedgen.public.bundle import Bundle
from fedgen.public.rapid import Retrieval, rows_at_once
from fedgen.public.tuning import tunable
from fedgen.release import Release
from fedgen.strategies.base import ServerWork
from fedgen.strategies.feddiff.fine_tuning import retrieval
from fedgen.strategies.sampling import Draw, sample_count

_STEPS = 10
_MOST_QUERIES = 8192


class FromPublic:
    """`counts` (sites×classes) are the noised ones that the server believes."""

    def __init__(
        self, work: ServerWork, settings: SamplingSettings, bundle: Bundle, counts: NDArray[np.float64]
    ) -> None:
        self.work, self.bundle, self.counts = work, bundle, counts
        self.job, self.settings = work.settings.job(), settings
        self.samples = sample_count(work.settings, counts.sum())
        self.public = bundle.networks(work.device)
        self.denoiser = tunable(self.public.denoiser, self.job)
        self.steps = self.settings.steps or _STEPS
        self.retrieved = self.job.public.retrieval * (
            self.settings.retrieved if self.job.prior.enabled else 1
        )

    @cached_property
    def rapid(self) -> Retrieval:
        """Every site's mean descriptors are pooled, so that each class is told from all the others."""
        held = np.flatnonzero(self.counts.any(axis=0)).tolist()
        if not self.job.public.steers:
            return retrieval(self.job, self.bundle, self.public, dict.fromkeys(held))
        sums = torch.zeros(len(self.job.classes), self.bundle.manifest.descriptors, dtype=torch.float64)
        # A mean's noise falls with the count, so its precision grows with the square.
        weights = self.counts**2
        for site, label in np.argwhere(weights).tolist():
            sums[label] += (
                weights[site, label] * self.work.releases[site].tensor(f"steering.{label}").double()
            )
        means = sums[held] / torch.from_numpy(weights.sum(0)[held, None])
        entries = steering.among_classes(
            self.bundle.base.descriptors, means, torch.from_numpy(self.counts.sum(0)[held])
        )
        return retrieval(self.job, self.bundle, self.public, dict(zip(held, entries, strict=True)))

    @cached_property
    def candidates(self) -> dict[int, Tensor]:
        count = max(1, min(_MOST_QUERIES, round(self.retrieved * self.samples)))
        queries = self.rapid.queries(count, self.steps, torch.Generator().manual_seed(self.job.seed + 1))
        return self.rapid.candidates(queries, self.settings.neighbours)

    def load(self, release: Release, label: int) -> Draw:
        self.denoiser.load_state_dict(release.tensors("denoiser."), strict=False)
        prior = Mixture.from_tensors(release.tensors(f"prior.{label}.")) if self.job.prior.enabled else None
        codec, learned = make_codec(self.job), self.public.codec

        def from_retrieval(count: int, generator: torch.Generator) -> NDArray[np.uint8]:
            entries = self.candidates[label]
            chosen = entries[torch.randint(len(entries), (count,), generator=generator)]
            return self._finish(self.bundle.base.latents[chosen], label, generator)

        def from_prior(count: int, generator: torch.Generator) -> NDArray[np.uint8]:
            if prior is None:
                return self._finish(torch.zeros(count, *learned.shape), label, generator)
            images = codec.decode(Descriptions(codec).render(prior.sample(count, generator), generator))
            # Beside retrieved samples, the prior's are there for the detail that the autoencoder loses.
            if refined := 0 if self.retrieved else round(count * (self.settings.refined or 0)):
                images[:refined] = self._finish(learned.encode(images[:refined]), label, generator)
            return images

        def draw(count: int, generator: torch.Generator) -> NDArray[np.uint8]:
            retrieved = int((torch.rand(count, generator=generator) < self.retrieved).sum())
            quotas = ((from_retrieval, retrieved), (from_prior, count - retrieved))
            return np.concatenate([start(quota, generator) for start, quota in quotas if quota])

        return draw

    def _finish(self, starts: Tensor, label: int, generator: torch.Generator) -> NDArray[np.uint8]:
        """Noise the `starts` to step v, or to pure noise if there are none, and take the steps from there."""
        first = self.job.public.value_step if self.job.prior.enabled or self.job.public.retrieval else 1.0
        timesteps, parts = self.denoiser.trajectory(self.steps, first), []
        chance = generator if self.settings.scheduler == "ddpm" else None
        for part in starts.to(self.work.device).split(rows_at_once(starts.shape)):
            noisy = self.denoiser.noised(
                part, torch.randn(part.shape, generator=generator).to(part), timesteps[0]
            )
            labels = torch.full((len(part),), label, device=part.device)
            parts.append(self.denoiser.follow(noisy, timesteps, labels, chance))
        return self.public.codec.decode(torch.cat(parts))
