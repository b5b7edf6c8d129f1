"""Steering each private class towards the public images that resemble it.

A descriptor is an image's scattering features, whitened over the public images. A site releases only each
class's mean descriptor: the covariance that a linear discriminant also needs is public, and the identity.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fedgen.classifier.networks import make_network
from fedgen.classifier.training import outputs
from fedgen.data.spool import Array
from fedgen.diffusion import moments
from fedgen.privacy.records import Records

# In units of the mean variance of the directions that are kept.
_RIDGE = 0.002
# A class is taken to keep at least this much of the variance in every direction.
_LEAST_WITHIN = 0.3
_FEWEST_ENTRIES = 16
_IMAGES_AT_ONCE = 4096


class Describer(nn.Module):
    centre: Tensor
    axes: Tensor

    def __init__(self, size: tuple[int, int], channels: int, descriptors: int) -> None:
        super().__init__()
        network: Any = make_network("scattering", size, channels, 2)
        self.scattering = network[:-1]
        features = network[-1].in_features
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("axes", torch.zeros(features, descriptors))

    def forward(self, pixels: Tensor) -> Tensor:
        return (self.scattering(pixels) - self.centre) @ self.axes

    def fit(self, images: Array) -> Tensor:
        """Whiten over these public `images`, and give their descriptors."""
        features = outputs(self.scattering, images, self.axes.device)
        centre = features.mean(0)
        kept = self.axes.shape[1]
        scatter = sum((part - centre).T @ (part - centre) for part in features.split(_IMAGES_AT_ONCE))
        variances, directions = torch.linalg.eigh(torch.as_tensor(scatter).double() / len(features))
        variances = variances.flip(0)[:kept].clamp(min=0)
        directions = directions.flip(1)[:, :kept]
        self.axes.copy_(directions / (variances + _RIDGE * variances.mean() + 1e-6).sqrt())
        self.centre.copy_(centre)
        return torch.cat([(part - centre) @ self.axes.cpu() for part in features.split(_IMAGES_AT_ONCE)])


def longest_descriptor(size: int) -> float:
    """The most that a site takes its descriptors' typical norm to be."""
    return 8 * math.sqrt(size)


def mean_descriptor(records: Records, count: float, size: int) -> Tensor:
    """The site's half: the private mean (`size`) of one class's descriptors."""
    radius = moments.typical_norm(records, count, longest_descriptor(size), 0.03)
    return moments.mean(records, count, 1.1 * radius, 0.97, moments.half_octaves(size)).float()


def like_one_class(descriptors: Tensor, mean: Tensor, share: float) -> Tensor:
    """The `share` of the entries that lies furthest towards a `mean`. It needs no other class's."""
    count = min(len(descriptors), max(_FEWEST_ENTRIES, round(share * len(descriptors))))
    return (descriptors @ mean.to(descriptors)).topk(count).indices


def among_classes(descriptors: Tensor, means: Tensor, counts: Tensor) -> list[Tensor]:
    """For each class, of these `means` (K×D) and noised `counts` (K), the entries that it explains best."""
    means = means.double()
    centred = means - (counts / counts.sum()) @ means
    _, spreads, directions = torch.linalg.svd(
        centred * (counts / counts.sum()).sqrt()[:, None], full_matrices=False
    )
    slopes = centred @ directions.T / (1 - spreads**2).clamp(min=_LEAST_WITHIN) @ directions
    fits = descriptors @ slopes.T.to(descriptors) - (slopes * (means - centred / 2)).sum(1).to(descriptors)
    margins = fits - fits.max(1, keepdim=True).values
    return [
        margin.topk(min(len(margin), max(_FEWEST_ENTRIES, int((margin == 0).sum())))).indices
        for margin in margins.T
    ]
