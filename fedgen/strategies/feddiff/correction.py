"""Tuning a decoder in closed form: the public images that a class retrieves are moved to its private moments.

The moments are the class's mean picture, in the U-Net's latent, and its spread at each position. Only where
the mean differs by clearly more than its noise is anything moved, and the U-Net's steps come afterwards.
Noise that stayed in every picture of a class would be a watermark, which a classifier would learn instead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedgen.diffusion import moments
from fedgen.privacy.records import Records
from fedgen.public.bundle import Bundle
from fedgen.public.networks import seated_outputs
from fedgen.strategies.base import ServerWork, SiteWork
from fedgen.strategies.feddiff import class_means
from fedgen.strategies.sampling import Counts

NAME = "moments"
SHARE = 0.15
_NORM_SHARE = 0.05
_MEAN_SHARE = 0.75
_SPREAD_SHARE = 0.2
# In units of the typical distance of a public latent from their mean. A class that they lack may lie far out.
_CLIP = 1.1
_LARGEST_CLIP = 5.0
# A difference counts from this many times the power of its noise.
_EVIDENCE = 3.0
# The retrieved images' own mean is taken to be as uncertain as that of so many.
_ENTRIES = 60
_LARGEST_STRETCH = 2.0

# From a sample of a class's retrieved latents, what moves any of them.
Fit = Callable[[int, Tensor], Callable[[Tensor], Tensor]]


@dataclass(frozen=True)
class Correction:
    bundle: Bundle

    @property
    def width(self) -> int:
        """A row has the mean about the public one (C×H×W), and then the spread (H×W)."""
        channels, *sides = self.bundle.manifest.shape
        return (channels + 1) * math.prod(sides)

    def _public(self) -> tuple[Tensor, float]:
        variances, centre = torch.var_mean(self.bundle.base.latents, 0, correction=0)
        return centre, math.sqrt(variances.sum() + 1e-6)

    def measure(self, work: SiteWork, counts: Tensor) -> Tensor:
        """The site's half: a row for each modelled class."""
        codec = self.bundle.codec
        channels = codec.shape[0]
        centre, radius = self._public()
        latents = seated_outputs(
            codec, work.data.images, codec.size, codec.shape, work.device, work.budget.stream
        )
        classes = work.by_class(NAME, latents.sub_(centre).flatten(1))

        def row(records: Records, count: float) -> Tensor:
            typical = moments.typical_norm(records, count, _LARGEST_CLIP * radius, _NORM_SHARE)
            clip_norm = _CLIP * max(radius, typical)
            mean = records.sum(clip_norm, _MEAN_SHARE) / count
            noise = clip_norm * records.noise_multiplier(_MEAN_SHARE) / count

            def spreads(rows: Tensor) -> Tensor:
                variances = (rows - mean.float()).unflatten(1, (channels, -1)).square().mean(1)
                return (variances - noise**2).clamp(min=0).sqrt()

            spread = records.map(spreads).sum(clip_norm / math.sqrt(channels), _SPREAD_SHARE) / count
            return torch.cat([mean, spread]).float()

        return torch.stack([row(classes[label], float(counts[label])) for label in work.present(counts)])

    def pooled(self, work: ServerWork, counts: Counts) -> Fit:
        """The server's half."""
        centre, radius = self._public()
        clip_norm = _CLIP * radius / math.sqrt(_MEAN_SHARE)
        found = class_means.pooled(work, NAME, counts, clip_norm, _CLIP * _LARGEST_CLIP * radius)

        def fit(label: int, retrieved: Tensor) -> Callable[[Tensor], Tensor]:
            if label not in found:
                return lambda latents: latents
            wanted, wanted_spread = found[label].mean.view(-1, *centre.shape[1:]).tensor_split([-1])
            mean = retrieved.mean(0)
            squares = (retrieved - mean).square().mean(1)
            gap = centre + wanted - mean
            noise = found[label].noise ** 2 + squares.mean(0) / _ENTRIES
            trust = (1 - _EVIDENCE * noise / _smoothed(gap.square().mean(0)).clamp(min=1e-12)).clamp(min=0)
            stretch = _smoothed(wanted_spread[0]) / _smoothed(squares.sqrt().mean(0)).clamp(min=1e-6)
            excess = stretch.clamp(0, _LARGEST_STRETCH) - 1
            return lambda latents: latents + trust * (gap + excess * (latents - mean))

        return fit


def _smoothed(plane: Tensor) -> Tensor:
    """H×W, by a binomial filter."""
    padded = functional.pad(plane[None], (1, 1, 1, 1), mode="replicate")
    return functional.avg_pool2d(functional.avg_pool2d(padded, 2, 1), 2, 1)[0]
