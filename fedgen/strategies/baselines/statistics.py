"""No generator and no gradients: the moments of FedDiff's prior, and their linear discriminant.

There are no pictures, no denoiser and no samples, so the moments have the whole budget.
"""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from fedgen.classifier.discriminant import set_discriminant
from fedgen.codecs import codec_of
from fedgen.codecs.base import VectorCodec
from fedgen.config.settings import Job
from fedgen.privacy.plan import make_plan
from fedgen.strategies.base import ServerWork, SiteWork, Strategy, feature_codec
from fedgen.strategies.feddiff.priors import Prior, prior_shares
from fedgen.strategies.weighting import is_balancing, usual_strength

_COUNTS = 0.05
# In units of the latents' mean variance.
_MOST_RIDGE = 0.4


def _prior(job: Job) -> Prior:
    return Prior(job, feature_codec(job) or cast(VectorCodec, codec_of(job)), tied=True)


def _site(work: SiteWork) -> dict[str, Tensor]:
    counts = work.counts()
    return {"counts": counts} | work.checkpoint.once("prior", lambda: _prior(work.job).measure(work, counts))


def _fit(work: ServerWork, layers: nn.Module) -> None:
    prior = _prior(work.settings.job())
    counts, mixtures = prior.pooled(work)
    totals = counts.sum(axis=0)
    means = torch.stack([mixtures(0, label).mean for label in range(len(totals))]).double()
    covariance = mixtures(0, 0).covariance().double()
    # The covariance errs by its noise, and by having few records for its size.
    ridge = min(_MOST_RIDGE, len(covariance) * (2 / usual_strength(work) + 1 / totals.sum()))
    spread = prior.codec.spread
    covariance += torch.diag(ridge * spread * (covariance.diagonal() / spread).mean())
    sizes = np.sign(totals) if is_balancing(work.settings, totals) else totals
    set_discriminant(layers, means, covariance, torch.from_numpy(sizes))


STRATEGY = Strategy(
    plan=lambda job: make_plan(job.privacy, {"counts": _COUNTS} | prior_shares(job, 1 - _COUNTS)),
    shared=lambda job: _prior(job).layout,
    site=_site,
    shapes=lambda job, claimed: {"counts": (len(job.classes),), **_prior(job).shapes(claimed, [])},
    workload=lambda job: (_prior(job).codec.shape[0] ** 2, 0),
    combine=_fit,
    card=lambda _: {"network": "linear"},
    codec=lambda job: _prior(job).codec,
)
