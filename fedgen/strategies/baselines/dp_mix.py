"""What a site's classifier sees of one record: its views, their mixups, and mixups with a pool's images.

That is DP-Mix (Bao et al., NeurIPS 2023): Self, and Diff. Two private records are never mixed.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedgen.codecs.base import as_input
from fedgen.codecs.descriptions import descriptions_of
from fedgen.config.settings import Job
from fedgen.data.images import ImageSet
from fedgen.privacy.views import augmented, mixup_shares
from fedgen.strategies.base import SiteWork
from fedgen.strategies.feddiff.priors import Prior
from fedgen.strategies.weighting import apportion

_OWN_POOL = 4000


def prior_of(job: Job) -> Prior:
    return Prior(job, descriptions_of(job))


def pool_of(work: SiteWork, counts: Tensor) -> ImageSet | None:
    """The public pool or, with `local.pool_share`, samples of the site's own private prior."""
    job = work.job
    if not job.local.pool_share:
        return work.pool
    prior = prior_of(job)
    held = work.present(counts)
    mixtures = prior.own(work.checkpoint.once("pool", lambda: prior.measure(work, counts)), counts, held)
    quotas = apportion(counts[held].double().numpy(), _OWN_POOL)
    generator = torch.Generator().manual_seed(job.seed)
    images = [
        prior.codec.picture_codec.decode(prior.codec.render(mixture.sample(int(quota), generator), generator))
        for mixture, quota in zip(mixtures.values(), quotas, strict=True)
        if quota
    ]
    return ImageSet(np.concatenate(images), np.repeat(held, quotas), job.classes)


def rows_of(batch: Tensor, work: SiteWork, pool: ImageSet | None) -> tuple[Tensor, Tensor]:
    """Images ((B·K)×C×H×W) and their soft labels ((B·K)×classes), one record's K after another's."""
    settings = work.job.local
    stream = work.budget.stream
    records = len(batch)

    def views(source: ImageSet, indices: Tensor) -> tuple[Tensor, Tensor]:
        chosen = indices.flatten().numpy()
        images = augmented(as_input(source.images[chosen], work.device), settings.augment, stream)
        labels = functional.one_hot(torch.from_numpy(source.labels[chosen]), len(source.classes)).to(images)
        return images.unflatten(0, indices.shape), labels.unflatten(0, indices.shape)

    images, labels = views(work.data, batch[:, None].expand(-1, settings.rows))
    partners = [views(work.data, batch[:, None].expand(-1, settings.mixups))] if settings.mixups else []
    if pool is not None and settings.pool_mixups:
        partners.append(views(pool, (stream.uniform(records, settings.pool_mixups) * len(pool)).long()))
    if partners:
        other_images, other_labels = (torch.cat(parts, dim=1) for parts in zip(*partners, strict=True))
        shares = mixup_shares(stream, *other_labels.shape[:2], 1).to(images)
        images[:, settings.views :].lerp_(other_images, shares[..., None, None])
        labels[:, settings.views :].lerp_(other_labels, shares)
    return images.flatten(0, 1), labels.flatten(0, 1)
