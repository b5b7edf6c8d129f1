"""FedDiff from a public bundle, at a site: describe each class, and fine-tune the denoiser."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fedgen.classifier.training import as_input
from fedgen.config.settings import Job
from fedgen.privacy.gradients import Losses
from fedgen.privacy.views import augmented
from fedgen.public import steering
from fedgen.public.bundle import Bundle
from fedgen.public.manifest import Networks
from fedgen.public.rapid import Retrieval
from fedgen.public.tuning import tunable
from fedgen.strategies.base import SiteWork


def mean_descriptors(work: SiteWork, public: Networks, counts: Tensor) -> dict[str, Tensor]:
    """Spend the plan's entry "steering"."""
    rows = public.describer.describe(work.data.images, work.ledger.stream)
    classes = work.by_class("steering", rows)
    return {
        f"steering.{label}": steering.mean_descriptor(classes[label], float(counts[label]), rows.shape[1])
        for label in work.present(counts)
    }


def retrieval(job: Job, bundle: Bundle, public: Networks, steered: Mapping[int, Tensor | None]) -> Retrieval:
    """A class retrieves from the public class of its name, or else as `steered`, or else anywhere."""
    base, names, entries = bundle.base, bundle.manifest.classes, {}
    for label, chosen in steered.items():
        name = job.classes[label]
        entries[label] = torch.arange(len(base.keys)) if chosen is None else chosen
        if name in names and (named := base.labels == names.index(name)).any():
            entries[label] = named.nonzero().flatten()
    return Retrieval(public, base, entries, bundle.manifest.key_step, job.public.value_step)


def objective(
    work: SiteWork,
    bundle: Bundle,
    public: Networks,
    released: Mapping[str, Tensor],
    held: list[int],
) -> tuple[nn.Module, Losses]:
    """The denoiser to train, and each row's loss. Only the steps that sampling will use are trained."""
    job, stream, denoiser = work.job, work.ledger.stream, tunable(public.denoiser, work.job)
    steered = {
        label: steering.like_one_class(
            bundle.base.descriptors, released[f"steering.{label}"], 1 / len(job.classes)
        )
        if job.public.steers
        else None
        for label in held
    }
    rapid = retrieval(job, bundle, public, steered)
    last = denoiser.timestep(job.public.value_step if job.prior.enabled else 1)

    def losses(rows: Tensor) -> Tensor:
        labels = torch.tensor(work.data.labels[rows.numpy()], device=work.device)
        # A learned latent does not flip or shift with its image, so each view is encoded.
        pixels = as_input(work.data.images[rows.numpy()], work.device)
        clean = public.codec.latents(augmented(pixels, job.denoiser.augment, stream))
        if job.public.retrieval:
            return rapid.losses(denoiser, clean, labels, stream)
        timesteps = (stream.uniform(len(clean)) * (last + 1)).long().to(work.device)
        return denoiser.losses(clean, stream.normal(*clean.shape).to(clean), timesteps, labels)

    return denoiser, losses
