"""A site's own classifier, from its real latents and the other sites' synthetic ones.

It is kernel discriminant analysis (Nyström's form): one Gaussian for each class with a shared covariance, in
the latent and its similarities to some landmarks. That has a closed form, so it is always converged and
cross-validation is cheap. A class's mean blends real and synthetic samples, so one that the site lacks
comes wholly from the federation. All classes count as equally likely.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from fedgen.classifier.calibration import Calibration, best_scale, offsets_for
from fedgen.classifier.networks import Similarities, Standardise, make_kernel_layers

# What a class's synthetic samples weigh together, over the site's mean class size.
# The samples hold a trace of the site's own images, which flatters them in validation. So the last weight is
# only for a site that lacks classes.
_WEIGHTS = (0.0, 0.1, 0.3, 1.0, 3.0)
_FULL_WEIGHT = 1.0
# Added to the covariance's diagonal, where a latent's entries vary by 1. Of equals, the first is taken.
_RIDGES = (0.01, 0.1, 1.0)
_FOLDS = 5
_LANDMARKS = 640
_KERNEL_SCALE = 2.0
_JITTER = 1e-3
# In standard errors of the difference: how far a score may be below the best, and must be above going alone.
_MARGIN = 0.5
# In cross-validation all classes count alike, except that those of about so few images count less.
_FEW_IMAGES = 10
# Of the site's mean class size.
_SCARCE = 0.2
# With light synthetic samples of its own classes, a site learns to tell real from synthetic, and misses real
# images of the others. So one that lacks nearly all gives up to this share of its score for a larger weight.
_SLACK = 0.04
_ROUNDING = 1e-4
_NEVER = -1e30  # a logit
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Examples:
    """Latents N×D with their labels. Equal `people` stay on one side of every split."""

    latents: Tensor
    labels: NDArray[np.int64]
    people: NDArray[np.int64] | None = None

    def subset(self, rows: NDArray[np.int64]) -> "Examples":
        return Examples(
            self.latents[rows], self.labels[rows], None if self.people is None else self.people[rows]
        )


@dataclass(frozen=True, eq=False)
class Adapted:
    """`layers` map latents to logits. `weight` is that of the synthetic samples in the site's own classes.

    Their scale is calibrated on held-out images of the site's, and the `calibration` adds its prevalence.
    """

    layers: nn.Sequential
    weight: float
    landmarks: int
    calibration: Calibration

    @torch.no_grad()
    def probabilities(self, latents: Tensor) -> NDArray[np.float64]:
        return (
            torch.cat([self.layers(part) for part in latents.split(_ROWS_AT_ONCE)])
            .double()
            .softmax(1)
            .numpy()
        )


@dataclass(frozen=True, eq=False)
class _Moments:
    """Each class's count (K) and sum (K×F), and the sum of all outer products (F×F)."""

    counts: Tensor
    sums: Tensor
    products: Tensor

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, classes: int) -> "_Moments":
        sums = features.new_zeros(classes, features.shape[1]).index_add(0, labels, features)
        return cls(labels.bincount(minlength=classes).float(), sums, features.T @ features)

    def plus(self, more: "_Moments") -> "_Moments":
        return _Moments(self.counts + more.counts, self.sums + more.sums, self.products + more.products)

    def without(self, part: "_Moments") -> "_Moments":
        return _Moments(self.counts - part.counts, self.sums - part.sums, self.products - part.products)

    def centred(self) -> "_Gaussians":
        means = self.sums / self.counts.clamp(min=1)[:, None]
        return _Gaussians(self.counts, means, self.products - means.T @ self.sums)


class _Gaussians(NamedTuple):
    """Each class's count and mean, and the scatter around those."""

    counts: Tensor
    means: Tensor
    scatter: Tensor

    def within(self, basis: Tensor) -> "_Gaussians":
        scatter = _projected(_projected(self.scatter, basis).T, basis)
        return _Gaussians(self.counts, _projected(self.means, basis), scatter)


def _projected(rows: Tensor, matrix: Tensor) -> Tensor:
    """The latent stays, and the entries that follow it are multiplied by `matrix`."""
    return torch.cat([rows[:, : -len(matrix)], rows[:, -len(matrix) :] @ matrix], 1)


@torch.no_grad()
def adapt(real: Examples, synthetic: Examples | None, classes: int) -> Adapted:
    """Without `synthetic` samples it is the site's classifier alone. There must be a `real` one."""
    synthetic = synthetic or Examples(real.latents[:0], real.labels[:0])
    counts = np.bincount(real.labels, minlength=classes)
    random = np.random.default_rng(0)
    is_scarce = _is_scarce(torch.tensor(counts).float()).numpy() & (
        np.bincount(synthetic.labels, minlength=classes) > 0
    )
    own = random.permutation(len(real.labels))[:_LANDMARKS]
    borrowed = random.permutation(np.flatnonzero(is_scarce[synthetic.labels]))[
        : round(_LANDMARKS * is_scarce.mean())
    ]
    landmarks = torch.cat([real.latents[own].float(), synthetic.latents[borrowed].float()])
    layers = make_kernel_layers(landmarks.shape[1], len(landmarks), classes)
    standardise, similarities, linear = cast(tuple[Standardise, Similarities, nn.Linear], tuple(layers))
    standardise.fit(landmarks)
    if len(synthetic.labels) > 1:  # the site's own images may all be alike
        standardise.scale.clamp_(min=0.1 * float(synthetic.latents[:_LANDMARKS].float().std()))
    similarities.landmarks.copy_(standardise(landmarks))
    # Whitened, the similarities are features whose products approximate the kernel.
    gram = similarities.kernel(similarities.landmarks).double() + _JITTER * torch.eye(len(landmarks))
    factor = torch.linalg.cholesky(gram).float()
    whitening = _KERNEL_SCALE * math.sqrt(landmarks.shape[1]) * factor.inverse().T

    def features(examples: Examples, chosen: NDArray[np.bool_]) -> Iterator[tuple[Tensor, Tensor]]:
        """Blocks of the `chosen` rows' indices and features. All of them would outweigh the latents."""
        for rows in torch.from_numpy(np.flatnonzero(chosen)).split(_ROWS_AT_ONCE):
            yield rows, _projected(layers[:2](examples.latents[rows].float()), whitening)

    def moments(examples: Examples, chosen: NDArray[np.bool_]) -> _Moments:
        labels = torch.tensor(examples.labels)
        blocks = (_Moments.of(block, labels[rows], classes) for rows, block in features(examples, chosen))
        return reduce(_Moments.plus, blocks)

    labels = torch.tensor(real.labels)
    folds = _folds(real)
    parts = {fold: moments(real, folds == fold) for fold in np.unique(folds)}
    whole = reduce(_Moments.plus, parts.values())
    drawn = moments(synthetic, np.ones(len(synthetic.labels), bool)).centred()
    most = math.inf if is_scarce.any() else _FULL_WEIGHT if len(synthetic.labels) else 0
    candidates = list(product([weight for weight in _WEIGHTS if weight <= most], _RIDGES))
    logits = torch.zeros(len(candidates), len(labels), classes)
    for fold in parts if folds.any() else ():
        # A held-out image must not be a landmark either, as a new image never is.
        kept = np.append(folds[own] != fold, np.ones(len(borrowed), bool))
        basis = torch.linalg.qr(factor[kept].T).Q
        rest = whole.without(parts[fold]).centred().within(basis)
        others = drawn.within(basis)
        discriminants = [_discriminant(rest, others, *candidate) for candidate in candidates]
        for rows, block in features(real, folds == fold):
            inputs = _projected(block, basis)
            for at, discriminant in enumerate(discriminants):
                logits[at, rows] = functional.linear(inputs, *discriminant)
    # Validation cannot see the classes that the site lacks, and would only learn to suppress them.
    logits[:, :, counts == 0] = _NEVER
    chosen = _choice(logits, labels, [weight for weight, _ in candidates], _SLACK * is_scarce.mean())
    weights, bias = _discriminant(whole.centred(), drawn, *candidates[chosen])
    offsets = offsets_for(counts.astype(np.float64), np.ones(classes))
    known = logits[chosen, torch.arange(len(labels)), labels] > _NEVER
    is_validated = folds.any() and known.any() and np.count_nonzero(counts) > 1
    scale = best_scale(logits[chosen, known], labels[known], torch.tensor(offsets)) if is_validated else 1
    linear.weight.copy_(scale * _projected(weights, whitening.T))
    linear.bias.copy_(scale * bias)
    return Adapted(layers.eval(), candidates[chosen][0], len(landmarks), Calibration(offsets=offsets))


def _is_scarce(counts: Tensor) -> Tensor:
    """Too few to validate on. Such a class gets synthetic landmarks, and at least the full weight."""
    return counts < min(_FEW_IMAGES, _SCARCE * float(counts.mean()))


def _folds(real: Examples) -> NDArray[np.int64]:
    """People are dealt in turn, class by class."""
    people = np.arange(len(real.labels)) if real.people is None else real.people
    _, first, person = np.unique(people, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(0).random(len(first)), real.labels[first]))
    return (order.argsort() % _FOLDS)[person]


def _discriminant(
    real: _Gaussians, synthetic: _Gaussians, weight: float, ridge: float
) -> tuple[Tensor, Tensor]:
    """A linear layer's weights and bias."""
    (counts, means, scatter) = real
    (drawn, drawn_means, drawn_scatter) = synthetic
    weights = torch.where(_is_scarce(counts), max(weight, _FULL_WEIGHT), weight)
    worth = counts.mean() * weights * (drawn > 0)
    sizes = counts + worth
    share = (worth / sizes.clamp(min=1e-9))[:, None]
    # The gaps between real and synthetic means are spread within a class, so they are not relied on.
    gaps = (drawn_means - means) * (counts[:, None] * share).sqrt()
    covariance = torch.addmm(scatter, gaps.T, gaps)
    covariance.add_(drawn_scatter, alpha=float(worth.sum() / drawn.sum().clamp(min=1)))
    covariance.div_(sizes.sum()).diagonal().mul_(1 + _ROUNDING).add_(ridge)
    means = means.lerp(drawn_means, share)
    centre = sizes @ means / sizes.sum()
    normals = torch.cholesky_solve((means - centre).T, torch.linalg.cholesky(covariance)).T
    return normals, torch.where(sizes > 0, -(normals * (means + centre)).sum(1) / 2, _NEVER)


def _choice(logits: Tensor, labels: Tensor, weights: list[float], slack: float) -> int:
    """The largest weight that does as well as the best, and no worse than none. `logits` is C×N×K."""
    shares = 1 / (labels.bincount()[labels] + _FEW_IMAGES).double()
    hits = (logits.argmax(2) == labels) * shares
    scores = hits.sum(1)
    best = scores.argmax()
    unaided = (scores * (torch.tensor(weights) == 0)).argmax()
    near_best = scores[best] - _MARGIN * (hits - hits[best]).norm(dim=1)
    above_unaided = scores[unaided] + _MARGIN * (hits - hits[unaided]).norm(dim=1)
    fit = scores >= torch.maximum(near_best, above_unaided) * (1 - 1e-9 - slack)
    ranked = [(weights[at], round(float(scores[at]), 9), -at) for at in fit.nonzero().flatten().tolist()]
    return -max(ranked)[2] if ranked else int(unaided)
