"""No generator and no gradients: noised moments of scattering features, and a ridge head on their sums.

A site sends each class's sum and one scatter matrix about its class means, which together give the second
moment with far less noise than the moment itself would need.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedgen.classifier.networks import make_network
from fedgen.classifier.training import outputs
from fedgen.config.settings import Job
from fedgen.diffusion import moments
from fedgen.privacy.plan import Plan, make_plan
from fedgen.release import Release, Shapes
from fedgen.strategies.base import ServerWork, SiteWork, Strategy, present
from fedgen.strategies.claims import class_weights

_SHARES = (("counts", 0.02), ("means", 0.25), ("scatter", 0.73))
# The ridge, in units of the noise's spectral radius and of the mean eigenvalue.
_RIDGE_FOR_NOISE, _RIDGE = 0.04, 0.01
# Cancels most of any image's logarithms, so that the clip norm is spent on the differences.
_OFFSET = 2.5
# The targets are 0 and 1; this spreads them enough for the softmax to look like probabilities.
_LOGIT_SCALE = 8.0


def _features(job: Job) -> Any:
    return make_network("scattering", job.size, job.channels, len(job.classes))[:-1]


def _dimensions(job: Job) -> int:
    return _features(job)[-1].features


def _plan(job: Job) -> Plan:
    return make_plan(job.privacy, _SHARES)


def _site(work: SiteWork) -> dict[str, Tensor]:
    job, counts, size = work.job, work.counts(), _dimensions(work.job)
    if not (held := work.present(counts)):
        return {"counts": counts}
    rows = outputs(_features(job), work.data.images, work.device) if len(work.data) else torch.zeros(0, size)
    rows += _OFFSET
    bound, means = 4 * math.sqrt(size), torch.zeros(len(job.classes), size)
    classes = work.by_class("means", rows)
    for label in held:
        records, count = classes[label], float(counts[label])
        radius = moments.typical_norm(records, count, bound, 0.02)
        rough = (records.sum(1.2 * radius, 0.2) / count).float()
        centred = records.map(lambda part, rough=rough: part - rough)  # type: ignore[misc]
        radius = moments.typical_norm(centred, count, bound, 0.02)
        means[label] = rough + centred.sum(1.3 * radius, 0.76) / count

    labels = torch.tensor(work.data.labels)
    used = torch.isin(labels, torch.tensor(held))
    centred = work.ledger.records("scatter", (rows - means[labels])[used])
    clip_norm = moments.typical_norm(centred, float(counts[held].sum()), bound, 0.01)
    scatter = centred.second_moment(clip_norm, 0.99)[*torch.triu_indices(size, size)]
    noise = torch.tensor([clip_norm**2 * centred.noise_multiplier(0.99) / math.sqrt(2)])
    return {"counts": counts, "means": means - _OFFSET, "scatter": scatter, "noise": noise}


def _shapes(job: Job, claimed: Shapes) -> Shapes:
    classes, size = len(job.classes), _dimensions(job)
    sent = {"means": (classes, size), "scatter": (math.comb(size + 1, 2),), "noise": (1,)}
    return {"counts": (classes,)} | (sent if "means" in claimed else {})


def _fit(work: ServerWork, model: nn.Module) -> None:
    """Ridge regression onto one-hot labels, with an intercept."""

    def usable(release: Release) -> list[int]:
        return (
            present(release.tensor("counts"), _plan(release.metadata.job))
            if "means" in release.shapes
            else []
        )

    head: Any = list(model.children())[-1]
    weights, size = torch.from_numpy(class_weights(work, usable)), head.in_features
    upper, sums = torch.triu_indices(size, size), torch.zeros(weights.shape[1], size, dtype=torch.float64)
    within, variance = torch.zeros(size, size, dtype=torch.float64), 0.0
    between = torch.zeros_like(within)
    for release, counts in zip(work.releases, weights, strict=True):
        if counts.any():
            believed = float(counts.max() / release.tensor("counts").max())
            means = release.tensor("means").double()
            within[*upper] += believed * release.tensor("scatter")
            between += means.T @ (counts[:, None] * means)
            sums += counts[:, None] * means
            variance += float(believed * release.tensor("noise")) ** 2
    counts = weights.sum(0)
    centre = sums.sum(0) / counts.sum()
    values, directions = torch.linalg.eigh(within, UPLO="U")
    ridge = _RIDGE_FOR_NOISE * 2 * np.sqrt(variance * size) + _RIDGE * values.mean().abs() + 1e-6
    moment = directions * (values.clamp(min=0) + ridge) @ directions.T
    moment += between - counts.sum() * centre.outer(centre)
    slopes = torch.linalg.lstsq(moment, (sums - counts[:, None] * centre).T).solution.T
    head.weight.data.copy_(_LOGIT_SCALE * slopes)
    head.bias.data.copy_(_LOGIT_SCALE * (counts / counts.sum() - slopes @ centre))


STRATEGY = Strategy(
    plan=_plan,
    site=_site,
    shapes=_shapes,
    combine=_fit,
    card=lambda _: {"network": "scattering"},
    variant=lambda _: {"features": "scattering"},
)
