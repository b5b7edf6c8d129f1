"""A bundle's U-Net as the denoiser. Sites tune it as RAPID does, unless `public.tune` is `none`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedgen.config.settings import Job
from fedgen.diffusion import process
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.privacy.clipping.gradients import Losses
from fedgen.public import steering
from fedgen.public.bundle import Bundle
from fedgen.public.networks import Networks, PublicDenoiser
from fedgen.public.rapid import Retrieval, entries_of, keys_of
from fedgen.public.tuning import tunable, tuned_weights
from fedgen.strategies.base import ServerWork, SiteWork, rows_clipped_together
from fedgen.strategies.feddiff.networks import STEPS, Denoiser, Reverse, Reverses

# A public denoiser needs one pass, and smaller steps the more of its weights they move.
_SAMPLE_RATE = 0.01
_LEARNING_RATES = {"all": 0.003, "attention": 0.1, "adapters": 0.02}
_REFINED = 0.3


class Tuned(Denoiser):
    """Unless samples start `from_noise`, only the steps below `public.value_step` are trained."""

    own_codec = "public"

    def __init__(self, job: Job, bundle: Bundle, from_noise: bool) -> None:
        super().__init__(job, bundle.codec)
        self.bundle = bundle
        self.title = "public"
        self.first_step = 1.0 if from_noise else job.public.value_step
        if job.public.tune != "none":
            self.title = f"public, {job.public.tune} tuned"
        if job.public.tune in _LEARNING_RATES:
            self.train_with(_SAMPLE_RATE * job.effort, STEPS, _LEARNING_RATES[job.public.tune])

    def untrained(self) -> PublicDenoiser:
        only_shapes = torch.get_default_device().type == "meta"
        public = Networks(self.bundle.manifest) if only_shapes else self.bundle.networks(torch.device("cpu"))
        return tunable(public.denoiser, self.job)

    def untrusted(self, work: SiteWork) -> int | None:
        return self.bundle.manifest.activations() if work.untrusted_weights else None

    def losses(self, module: PublicDenoiser, work: SiteWork, released: Mapping[str, Tensor]) -> Losses:
        job = self.job
        stream = work.budget.stream
        held = released["modelled"].nonzero().flatten().tolist()
        steered: dict[int, Tensor | None] = dict.fromkeys(held)
        for label, mean in zip(held, released.get("steering", ()), strict=False):
            steered[label] = steering.like_one_class(self.bundle.base.descriptors, mean, 1 / len(job.classes))
        rapid = self.retrieval(steered)
        public = self.bundle.networks(work.device)

        def losses(rows: Tensor) -> Tensor:
            labels = torch.tensor(work.data.labels[rows.numpy()], device=work.device)
            clean = self.codec(self.view(work, rows))
            if job.public.retrieval:
                keys = keys_of(
                    public, clean, stream.normal(*clean.shape).to(clean), self.bundle.manifest.key_step
                )
                return rapid.losses(module, clean, rapid.found(keys, labels)[:, 0], labels, stream)
            return process.private_losses(module, clean, labels, stream, self.first_step)

        return losses

    def retrieval(self, steered: Mapping[int, Tensor | None]) -> Retrieval:
        base = self.bundle.base
        entries = entries_of(self.bundle.manifest, base.labels, self.job.classes, steered)
        return Retrieval(base.latents, base.keys, entries, self.job.public.value_step)

    def refined(self, work: ServerWork) -> float:
        """Beside retrieved samples, the prior's are there for the detail that the autoencoder loses."""
        asked = work.settings.sampling.refined
        usual = 0.0 if self.job.public.retrieval else _REFINED
        return usual if asked is None else asked

    def reverse_processes(self, work: ServerWork) -> Reverses:
        self.codec.to(work.device)
        denoiser = self.untrained().to(work.device)
        public = {name: value.clone() for name, value in tuned_weights(denoiser).items()}

        def of(site: int, label: int, mixture: Mixture | None) -> Reverse:
            own = work.releases[site].tensors("denoiser.") if site < len(work.releases) else {}
            denoiser.load_state_dict(own or public, strict=False)
            return self.reverse(work, denoiser, label)

        return of

    def sizes(self) -> list[int]:
        return [self.bundle.weights, self.bundle.manifest.activations() * rows_clipped_together(self.job)]
