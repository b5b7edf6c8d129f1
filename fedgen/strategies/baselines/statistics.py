"""No generator and no gradients: noised moments of scattering features, and a ridge head on their sums.

A site sends each class's sum and one scatter matrix about its class means, which together give the second
moment with far less noise than the moment itself would need. `discriminant` is this strategy on a pretrained
encoder's features.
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
from fedgen.privacy.statistics import Records
from fedgen.release import Release, Shapes
from fedgen.strategies.base import ServerWork, SiteWork, Strategy, present
from fedgen.strategies.baselines import discriminant
from fedgen.strategies.belief import least_multiplier, plausibility_among
from fedgen.strategies.weighting import class_weights, is_balancing, plan_of

_SHARES = (("counts", 0.02), ("means", 0.25), ("scatter", 0.73))
# The ridge, in units of the noise's spectral radius and of the mean eigenvalue.
_RIDGE_FOR_NOISE, _RIDGE = 0.04, 0.01
# A class is weak if its count is below so many lengths of its sum's noise, and this share of the largest.
_WEAK, _RARE = 9.0, 0.25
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


def _first_mean(records: Records, count: float, bound: float) -> Tensor:
    """Spends 0.22 of the allowance."""
    radius = moments.typical_norm(records, count, bound, 0.02)
    return (records.sum(1.2 * radius, 0.2) / count).float()


def _site(work: SiteWork) -> dict[str, Tensor]:
    job, counts, size = work.job, work.counts(), _dimensions(work.job)
    if not (held := work.present(counts)):
        return {"counts": counts}
    rows = outputs(_features(job), work.data.images, work.device) if len(work.data) else torch.zeros(0, size)
    rows += _OFFSET
    bound, means = 4 * math.sqrt(size), torch.zeros(len(job.classes), size)
    labels, mean_noise = torch.tensor(work.data.labels), torch.zeros(len(job.classes))
    used, total = torch.isin(labels, torch.tensor(held)), float(counts[held].sum())
    centres, largest = torch.zeros_like(means), max(held, key=lambda label: counts[label])
    _, together = work.budget.records("means", rows).split_by(used, 2, 1.0)
    enough = _WEAK * math.sqrt(size) * together.noise_multiplier()
    # Where every class is weak, they share one first mean.
    shared = _first_mean(together, total, bound) if len(held) > 1 and counts[largest] < enough else None
    classes = together.split_by(labels[used], len(job.classes), 1.0 if shared is None else 0.78)
    for label in sorted(held, key=lambda label: label != largest):
        records, count, start = classes[label], float(counts[label]), shared
        if start is None and count < min(enough, _RARE * float(counts[largest])):
            # A first mean of its own would be further off than another class's.
            start = means[largest]
        rough, left = (_first_mean(records, count, bound), 0.76) if start is None else (start, 0.98)
        centred = records.map(lambda part, rough=rough: part - rough)  # type: ignore[misc]
        radius = moments.typical_norm(centred, count, bound, 0.02)
        reach, share = moments.sensitivity(centred, count, 1.3 * radius, 1, left)
        means[label] = rough + centred.sum(1.3 * radius, share, reach) / count
        mean_noise[label] = reach * centred.noise_multiplier(share) / count
        centres[label] = means[label] if start is None else start

    _, centred = work.budget.records("scatter", rows - centres[labels]).split_by(used, 2, 1.0)
    clip_norm = moments.typical_norm(centred, total, bound, 0.01)
    reach, share = moments.sensitivity(centred, total, clip_norm, 2, 0.99)
    scatter = centred.second_moment(clip_norm, share, reach)[*torch.triu_indices(size, size)]
    noise = torch.tensor([reach * centred.noise_multiplier(share) / math.sqrt(2)])
    return {
        "counts": counts,
        "means": means - _OFFSET,
        "mean_noise": mean_noise,
        "scatter": scatter,
        "noise": noise,
    }


def _shapes(job: Job, claimed: Shapes) -> Shapes:
    classes, size = len(job.classes), _dimensions(job)
    sent = {
        "means": (classes, size),
        "mean_noise": (classes,),
        "scatter": (math.comb(size + 1, 2),),
        "noise": (1,),
    }
    return {"counts": (classes,)} | (sent if "means" in claimed else {})


def _clip_norms(release: Release) -> tuple[float, float]:
    """About the least with which the release's plan could give its means, and its scatter."""
    plan = plan_of(release)
    counts = release.tensor("counts").double().clamp(min=1)
    means = release.tensor("means").double() + _OFFSET
    scatter = release.tensor("scatter").double()

    def implied(sums: Tensor, noise: Tensor, count: Tensor, name: str) -> float:
        entries = math.sqrt(sums.shape[-1])
        lengths = sums.norm(dim=-1).maximum(entries * noise.abs())
        return float((lengths / (count + entries * least_multiplier(plan, name))).max())

    return (
        implied(counts[:, None] * means, counts * release.tensor("mean_noise"), counts, "means"),
        implied(scatter, release.tensor("noise"), counts.sum(), "scatter"),
    )


def _fit(work: ServerWork, model: nn.Module) -> None:
    """Ridge regression onto one-hot labels, with an intercept."""

    def usable(release: Release) -> list[int]:
        return present(release.tensor("counts"), plan_of(release)) if "means" in release.shapes else []

    head: Any = list(model.children())[-1]
    weights, size = torch.from_numpy(class_weights(work, usable)), head.in_features
    clip_norms = np.array([_clip_norms(one) if usable(one) else (0, 0) for one in work.releases])
    weights *= torch.from_numpy(np.min([plausibility_among(one) for one in clip_norms.T], axis=0))[:, None]
    upper, sums = torch.triu_indices(size, size), torch.zeros(weights.shape[1], size, dtype=torch.float64)
    within, variance = torch.zeros(size, size, dtype=torch.float64), 0.0
    between, sum_noise = torch.zeros_like(within), torch.zeros(len(sums), dtype=torch.float64)
    for release, counts in zip(work.releases, weights, strict=True):
        if counts.any():
            believed = float(counts.max() / release.tensor("counts").max())
            means = release.tensor("means").double()
            within[*upper] += believed * release.tensor("scatter")
            between += means.T @ (counts[:, None] * means)
            sums += counts[:, None] * means
            sum_noise += (counts * release.tensor("mean_noise")) ** 2
            variance += float(believed * release.tensor("noise")) ** 2
    counts = weights.sum(0)
    centre = sums.sum(0) / counts.sum()
    values, directions = torch.linalg.eigh(within, UPLO="U")
    ridge = _RIDGE_FOR_NOISE * 2 * np.sqrt(variance * size) + _RIDGE * values.mean().abs() + 1e-6
    if is_balancing(work.settings, counts.numpy()):
        sizes = counts.clamp(min=1e-9)[:, None]
        errors = (sum_noise[:, None] / sizes + values.clamp(min=0) / counts.sum()) / sizes
        means = centre + _shrunk((sums / sizes - centre) @ directions, errors) @ directions.T
        # As if every class that is there had the same size, and the spread that all have together.
        counts = (counts > 0) * counts.sum() / counts.count_nonzero()
        sums, between = counts[:, None] * means, means.T @ (counts[:, None] * means)
        centre = sums.sum(0) / counts.sum()
    moment = directions * (values.clamp(min=0) + ridge) @ directions.T
    moment += between - counts.sum() * centre.outer(centre)
    slopes = torch.linalg.lstsq(moment, (sums - counts[:, None] * centre).T).solution.T
    head.weight.data.copy_(_LOGIT_SCALE * slopes)
    head.bias.data.copy_(_LOGIT_SCALE * (counts / counts.sum() - slopes @ centre))


def _shrunk(offsets: Tensor, errors: Tensor) -> Tensor:
    """Class means (K×D, along directions of rising spread), less the part that is error in each octave.

    A rare class's mean is far from the others mostly by its error, and would be taken for a distant class.
    """
    octaves = torch.arange(offsets.shape[1], 0, -1).log2().long()
    power, error = (moments.group_means(one, octaves)[:, octaves] for one in (offsets**2, errors))
    return offsets * (1 - error / power.clamp(min=1e-30)).clamp(min=0)


_ON_SCATTERING = Strategy(
    plan=_plan,
    site=_site,
    shapes=_shapes,
    combine=_fit,
    card=lambda _: {"network": "scattering"},
    variant=lambda _: {"features": "scattering"},
)


def _of(job: Job) -> Any:
    return discriminant.STRATEGY if job.codec.is_encoder else _ON_SCATTERING


STRATEGY = Strategy(
    plan=lambda job: _of(job).plan(job),
    site=lambda work: _of(work.job).site(work),
    shapes=lambda job, claimed: _of(job).shapes(job, claimed),
    workload=lambda job: _of(job).workload(job),
    combine=lambda work, model: _of(work.settings.job()).combine(work, model),
    card=lambda work: _of(work.settings.job()).card(work),
    variant=lambda job: _of(job).variant(job),
    codec=lambda job: _of(job).codec(job),
)
