"""From a classifier's own, balanced choice to probabilities that mean what they say."""

import math

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn
from torch.nn import functional

# How real latents differ from the samples of a Gaussian fit: they spread more, and with heavier tails. The
# noisier the fit, the more of their spread towards the other classes it has missed.
_SPREAD, _TAILS, _TOWARDS_OTHERS = 1.25, 0.45, 0.5
_SAMPLES = 8000
_LOG_SCALES = (-6.0, 3.0)
# For a class that was not seen at all.
_UNSEEN = 0.5

Probabilities = NDArray[np.float64]


class Calibration(BaseModel):
    """The probabilities are the softmax of `scale` times the logits, plus each class's entry in `offsets`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    scale: float = Field(default=1, gt=0)
    offsets: tuple[float, ...] = ()

    def applied(self, balanced: Probabilities) -> Probabilities:
        """To the softmax of the logits."""
        weights = self.scale * _logarithm(balanced) + np.array(self.offsets or 0)
        weights = np.exp(weights - weights.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True)

    def evidence(self, calibrated: Probabilities) -> Probabilities:
        """Its largest entry is the classifier's own choice."""
        return _logarithm(calibrated) - np.array(self.offsets or 0)


def _logarithm(probabilities: Probabilities) -> Probabilities:
    return np.log(probabilities.clip(1e-300))


def offsets_for(sizes: NDArray[np.floating], trained_on: NDArray[np.floating]) -> tuple[float, ...]:
    """For classes of these `sizes`, where the logits are for classes of other sizes."""
    logs = np.log(np.maximum(sizes, _UNSEEN) / np.maximum(trained_on, _UNSEEN))
    return tuple(np.where(trained_on > 0, logs - logs[trained_on > 0].max(), 0).round(6).tolist())


def best_scale(logits: Tensor, labels: Tensor, offsets: Tensor | float = 0.0) -> float:
    """By the likelihood, with Platt's doubt in each label, or a faultless set would ask for certainty."""
    is_possible = logits > -1e3
    doubt = 1 / (len(labels) + 2)
    targets = (1 - doubt) * functional.one_hot(
        labels, logits.shape[1]
    ) + doubt * is_possible / is_possible.sum(1, keepdim=True).clamp(min=1)

    def loss(log_scale: float) -> float:
        return -float((targets * (math.exp(log_scale) * logits.double() + offsets).log_softmax(1)).sum())

    options = {"xatol": 0.01}
    return math.exp(
        scipy.optimize.minimize_scalar(loss, bounds=_LOG_SCALES, method="bounded", options=options).x
    )


@torch.no_grad()
def scale_from_samples(layers: nn.Module, rows: Tensor, labels: Tensor, noise: float, jitter: float) -> float:
    """For `layers` that read these standardised samples, of a fit with this much `noise`.

    The samples are easier than real images, so they are first made as varied as those, and given the `jitter`
    that the layers were trained with.
    """
    generator = torch.Generator().manual_seed(0)
    present, labels_among = labels.unique(return_inverse=True)
    means = rows.new_zeros(len(present), rows.shape[1]).index_add(0, labels_among, rows)
    means /= labels_among.bincount()[:, None]
    chosen = torch.randperm(len(rows), generator=generator)[:_SAMPLES]
    own = means[labels_among[chosen]]

    def normal(width: int) -> Tensor:
        return torch.randn(len(chosen), width, generator=generator)

    towards = normal(len(means)) @ (means - means.mean(0)) / math.sqrt(len(means))
    offsets = (
        _SPREAD * (rows[chosen] - own) + _TOWARDS_OTHERS * noise * towards + jitter * normal(rows.shape[1])
    )
    varied = own + offsets * (_TAILS * normal(1)).exp()
    return best_scale(layers(varied.to(next(layers.parameters()).device)).cpu(), labels[chosen])
