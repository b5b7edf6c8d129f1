"""The sites' statistics for the prior, read as claims, and given the weights that `belief` allows."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedgen.codecs.base import VectorCodec
from fedgen.diffusion.prior.statistics import SiteStatistics
from fedgen.strategies import belief
from fedgen.strategies.belief import Claim, Name

# A mean is at most this many times a codec's `longest`, since clipped sums are scaled back.
_LONGEST_MEAN = 1.5
# A scatter's trace is at most this many times the codec's usual one, and its norm at most the usual trace.
_TRACES = 4.0


def believed(
    sites: Sequence[SiteStatistics], counts: Tensor, codec: VectorCodec, multiplier: float, cap: float
) -> list[SiteStatistics]:
    """`counts` (sites×classes) is 0 where no mean is pooled. `multiplier` is the plan's least."""
    trace = float(codec.spread.sum())

    def means(site: int) -> dict[Name, Claim]:
        centre, sums, noises = sites[site].sums()
        claims: dict[Name, Claim] = {}
        for label in counts[site].nonzero().flatten().tolist():
            count = float(counts[site, label])
            offset = sums[label] / count
            noise = float(noises[label]) / count
            excess = belief.beyond_noise(centre + offset, noise) / (_LONGEST_MEAN * codec.longest)
            least = multiplier * belief.beyond_noise(offset, noise) / count
            claims[label] = Claim(label, centre + offset, count, noise, excess=excess, least_noise=least)
        return claims

    def scatters(site: int) -> dict[Name, Claim]:
        claims: dict[Name, Claim] = {}
        for name in ("joint", *counts[site].nonzero().flatten().tolist()):
            if one := sites[site].scatter(name):
                matrix = one.matrix.double()
                norm = belief.beyond_noise(matrix, one.noise)
                excess = (
                    max(norm, belief.beyond_noise(matrix.trace(), one.noise * len(matrix)) / _TRACES) / trace
                )
                least = multiplier * norm / (math.sqrt(2) * one.count)
                variance = (trace / len(matrix)) ** 2
                claims[name] = Claim("scatter", matrix, one.count, one.noise, variance, excess, least)
        return claims

    of_means = belief.ceilings(means, len(sites), cap)
    of_scatters = belief.ceilings(scatters, len(sites), cap)
    return [
        replace(site, mean_ceilings=of_means[at], scatter_ceilings=of_scatters[at])
        for at, site in enumerate(sites)
    ]


def remainder_weights(sites: Sequence[SiteStatistics], counts: Tensor, modelled: Tensor) -> Tensor:
    """Sites×classes: the weight of a site's sum among those that are added up, 0 where it is `modelled`."""
    lengths = []
    for site, sizes in zip(sites, counts, strict=True):
        centre, sums, noises = site.sums()
        lengths.append((sums + sizes[:, None] * centre).norm(dim=1).maximum(noises * math.sqrt(site.size)))
    of_classes = (torch.stack(lengths) * ~modelled).T
    return torch.stack([torch.from_numpy(belief.plausibility_among(one)) for one in of_classes]).T * ~modelled
