"""Samples of the pooled prior, from which the server learns which class a public image is like."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from fedgen.classifier.discriminant import fit_discriminant
from fedgen.strategies.base import ServerWork
from fedgen.strategies.feddiff.priors import Mixtures
from fedgen.strategies.sampling import Counts
from fedgen.strategies.weighting import apportion

_SAMPLES = 24_000
# In units of the mean variance.
_RIDGE = 0.3


@dataclass(frozen=True, eq=False)
class PriorSamples:
    """Each class has as many as the sites' counts say."""

    latents: Tensor
    labels: Tensor
    classes: int

    @classmethod
    def of(cls, work: ServerWork, counts: Counts, mixtures: Mixtures) -> Self:
        generator = torch.Generator().manual_seed(work.settings.seed)
        quotas = apportion(counts, _SAMPLES).T
        pairs = np.argwhere(quotas).tolist()
        latents = [mixtures(site, label).sample(quotas[label, site], generator) for label, site in pairs]
        labels = np.repeat(np.arange(len(quotas)), quotas.sum(axis=1))
        return cls(torch.cat(latents), torch.from_numpy(labels), len(quotas))

    def discriminant(self, features: Tensor, others: Tensor) -> Tensor:
        """The logits of `others`, by the linear discriminant of these samples' `features`."""
        layer = nn.utils.skip_init(nn.Linear, features.shape[1], self.classes).requires_grad_(False)
        ridge = _RIDGE * float(features.var(0).mean()) + 1e-12
        fit_discriminant(layer, features, self.labels, self.classes, ridge)
        return layer(others)
