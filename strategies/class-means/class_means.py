"""A whole strategy: sites send each class's noised sum, and the server trains on speckled mean images.

pip install ./strategies/class-means
fedgen run strategy=class-means options.speckle=0.2
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fedgen import FedgenError
from fedgen.plugin import ImageSet, Job, Plan, ServerWork, SiteWork, Strategy, Synthesis, make_plan


def plan(job: Job) -> Plan:
    """Shares of the budget, by name. Each name can be charged once."""
    if not isinstance(job.options.get("speckle", 0.2), int | float):
        raise FedgenError("options.speckle must be a number, such as 0.2.")
    return make_plan(job.privacy, {"counts": 0.05, "sums": 0.95})


def site(work: SiteWork) -> dict[str, Tensor]:
    """Images are read only as `Records`, which answer with clipped, noised sums."""
    rows = torch.tensor(work.data.images).flatten(1) / 255 - 0.5
    longest = 0.5 * math.sqrt(rows.shape[1])
    sums = [records.sum(clip_norm=longest, share=1.0) for records in work.by_class("sums", rows)]
    return {"counts": work.counts(), "sums": torch.stack(sums)}


def shapes(job: Job, claimed: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """The server sets aside a release with any other tensors."""
    return {"counts": (len(job.classes),), "sums": (len(job.classes), math.prod(job.size) * job.channels)}


def synthesise(work: ServerWork) -> Synthesis:
    """Post-processing, which costs no privacy. fedgen trains the classifier on these images."""
    job = work.settings.job()
    counts, sums = (
        torch.stack([one.tensor(name) for one in work.releases]).sum(0) for name in ("counts", "sums")
    )
    means = sums / counts.clamp(min=1)[:, None] + 0.5
    labels = torch.arange(work.settings.sampling.count or 10_000) % len(job.classes)
    speckles = torch.randn(len(labels), means.shape[1], generator=torch.Generator().manual_seed(job.seed))
    pixels = (means[labels] + job.options.get("speckle", 0.2) * speckles).clamp(0, 1) * 255
    images = pixels.round().byte().view(-1, *job.size, job.channels)
    return Synthesis(ImageSet(images.numpy(), labels.numpy(), job.classes))


STRATEGY = Strategy(plan=plan, site=site, shapes=shapes, synthesise=synthesise)
