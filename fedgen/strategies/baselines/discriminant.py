"""`statistics` on a pretrained encoder's features: FedDiff's moments, and their linear discriminant.

There are no pictures, no denoiser and no samples, so the moments have the whole budget.
"""

import numpy as np
import torch
from torch import Tensor, nn

from fedgen.codecs.encoder import encoder_codec_of
from fedgen.config.settings import Job
from fedgen.privacy.plan import make_plan
from fedgen.strategies.base import ServerWork, SiteWork, Strategy
from fedgen.strategies.feddiff.priors import PriorOnFeatures
from fedgen.strategies.weighting import class_weights, is_balancing, remainder, require_some

_SHARES = (("counts", 0.05), ("prior", 0.95))
# In units of the features' mean variance.
_RIDGE = 0.4
_ABSENT = -1e4


def _prior(job: Job) -> PriorOnFeatures:
    return PriorOnFeatures(job, encoder_codec_of(job, pictures=False))


def _site(work: SiteWork) -> dict[str, Tensor]:
    counts = work.counts()
    return {"counts": counts} | work.checkpoint.once("prior", lambda: _prior(work.job).measure(work, counts))


def _fit(work: ServerWork, layers: nn.Module) -> None:
    counts = class_weights(work, required=False)
    totals = require_some(counts.sum(axis=0) + remainder(work, counts))
    prior = _prior(work.settings.job()).shared(work)
    means, covariance = prior.means.double(), prior.mixture(0).covariance().double()
    covariance += _RIDGE * covariance.diagonal().mean() * torch.eye(len(covariance))
    slopes = torch.linalg.solve(covariance, (means - means.mean(0)).T).T
    sizes = np.sign(totals) if is_balancing(work.settings, totals) else totals
    weight, bias = layers.parameters()
    weight.data.copy_(slopes)
    bias.data.copy_(
        torch.from_numpy(sizes).log().clamp(min=_ABSENT) - (slopes * (means + means.mean(0))).sum(1) / 2
    )


STRATEGY = Strategy(
    plan=lambda job: make_plan(job.privacy, _SHARES),
    site=_site,
    shapes=lambda job, claimed: {"counts": (len(job.classes),), **_prior(job).shapes(claimed, [])},
    workload=lambda job: (job.codec.features**2, 0),
    combine=_fit,
    card=lambda _: {"network": "linear"},
    codec=lambda job: _prior(job).codec,
)
