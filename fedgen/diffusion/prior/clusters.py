"""Private k-means."""

import math
from functools import partial

import torch
from torch import Tensor

from fedgen.privacy.statistics import Records

_ROUNDS = 5


def k_means(points: Records, variances: Tensor, clusters: int, generator: torch.Generator) -> Tensor:
    """Centres (K×m) among `points` that have mean zero and these `variances` (m)."""
    centres = torch.randn(clusters, len(variances), generator=generator) * variances.sqrt() / 2
    clip_norm = 1.3 * math.sqrt(variances.sum()) + 1e-9
    for _ in range(_ROUNDS):
        parts = points.split(partial(nearest, centres), clusters, 1 / _ROUNDS)
        sizes = torch.tensor([part.count(0.2) for part in parts])
        sums = torch.stack([part.sum(clip_norm, 0.8) for part in parts])
        centres = sums / sizes.clamp(min=1)[:, None]
        # A nearly empty cluster starts again beside the largest, to take half of it.
        for index in (sizes < sizes.sum() / clusters / 5).nonzero().flatten():
            nudge = torch.randn(len(variances), generator=generator) * variances.sqrt() / 20
            centres[index] = centres[sizes.argmax()] + nudge
    return centres


def nearest(centres: Tensor, points: Tensor) -> Tensor:
    return ((points[:, None] - centres.float()) ** 2).sum(2).argmin(1)
