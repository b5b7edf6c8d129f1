"""The default variant with a bundle: RAPID's jump as a second start, in the same latent and denoiser.

Sites do exactly what they do without a bundle, so public data takes none of their budget. The server gives
each public image to a class, and starts some samples from those, at `public.value_step`.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgen.classifier.networks import make_head
from fedgen.classifier.training import Trainer
from fedgen.config.running import ClassifierSettings
from fedgen.devices import seeded
from fedgen.progress import Notice, silent
from fedgen.public import store
from fedgen.strategies.base import ServerWork
from fedgen.strategies.feddiff.priors import Mixtures
from fedgen.strategies.feddiff.restored import Restored
from fedgen.strategies.sampling import Load, Sampler
from fedgen.strategies.weighting import apportion, usual_strength

# By default, the share of a class that is retrieved, and the most samples for each of its public images.
_RETRIEVED, _USES = 0.5, 3
_MOST_ENTRIES, _LABELLING_SAMPLES = 20_000, 24_000
# The squared distance between the means of the public and the synthetic latents, over the latter's variance.
# It is 0.05 for other images of Fashion-MNIST, and 0.4 for CIFAR-100 beside CIFAR-10.
_MOST_SHIFT = 0.15


class FromPriorAndRetrieval(Restored):
    def names(self) -> dict[str, str]:
        return super().names() | {"start": "retrieval and prior"}

    def generators(self, work: ServerWork) -> tuple[NDArray[np.float64], Load]:
        counts, mixtures = self.prior.pooled(work)
        render, asked = self.renderer(work, counts), work.settings.sampling.retrieved
        entries = self._entries(work, counts, mixtures)

        def load(site: int, label: int) -> Sampler:
            mixture, own = mixtures(site, label).to(work.device), entries[label].to(work.device)
            reverse = self.reverse_process(work, site, label, mixture)
            # A class that could afford clusters has a better shape than public images can give it.
            helps = len(mixture.weights) == 1
            share = (
                helps * min(_RETRIEVED, _USES * len(own) / counts[:, label].sum()) if asked is None else asked
            )

            def draw(count: int, chance: torch.Generator) -> Tensor:
                latents = reverse(mixture.sample(count, chance), 1.0, chance)
                retrieved = torch.rand(count, generator=chance) < share
                if len(own) and retrieved.any():
                    starts = own[torch.randint(len(own), (int(retrieved.sum()),), generator=chance)]
                    latents[retrieved] = reverse(starts, self.job.public.value_step, chance)
                return latents

            return Sampler(draw, render(site, label))

        return counts, load

    def _entries(self, work: ServerWork, counts: NDArray[np.float64], mixtures: Mixtures) -> list[Tensor]:
        """Each class's public latents. There are none if the public images are unlike the private ones.

        A class takes the public class of its name, or else what a classifier of the prior gives to it.
        """
        bundle = store.bundle_named(str(self.job.public.bundle))
        generator = torch.Generator().manual_seed(work.settings.seed)
        chosen = torch.randperm(len(bundle.base.latents), generator=generator)[:_MOST_ENTRIES]
        learned, codec = bundle.networks(work.device).codec, self.codec.to(work.device)
        parts = bundle.base.latents[chosen].split(8 * learned.at_once)
        public = torch.cat([codec.encode(learned.decode(part)) for part in parts])

        quotas = apportion(counts, _LABELLING_SAMPLES).T
        pairs = np.argwhere(quotas).tolist()
        latents = torch.cat(
            [mixtures(site, label).sample(quotas[label, site], generator) for label, site in pairs]
        )
        shift = latents.mean(0) - public.mean(0)
        if (
            work.settings.sampling.retrieved is None
            and shift.square().sum() > _MOST_SHIFT * latents.var(0).sum()
        ):
            work.progress(
                Notice(
                    "The bundle's images are unlike the sites', so no sample starts from them; "
                    "sampling.retrieved would override that."
                )
            )
            return [public[:0]] * len(quotas)

        labels = np.repeat(np.arange(len(quotas)), quotas.sum(axis=1))
        with seeded(work.settings.seed), torch.enable_grad():
            head = make_head(codec, len(quotas))
            trainer = Trainer(ClassifierSettings(), len(quotas), work.settings.seed, work.device, silent)
            trainer.on_latents(head, latents, labels, usual_strength(work))
        # The autoencoder smooths every image alike, and this takes that out.
        public = public + shift
        found, names = head[1:](public.to(work.device)).argmax(1).cpu(), bundle.manifest.classes
        return [
            public[bundle.base.labels[chosen] == names.index(name) if name in names else found == label]
            for label, name in enumerate(self.job.classes)
        ]
