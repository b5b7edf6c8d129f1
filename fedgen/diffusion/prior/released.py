"""What a site releases for the prior.

The moments are of latents divided by `scale_of` the codec, which makes them half-way to white. Otherwise the
coarse directions would use up the clip norm of the fine ones.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedgen.codecs.base import VectorCodec
from fedgen.diffusion.prior import mixture, scatter
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.diffusion.prior.scatter import Scatter

Shapes = Mapping[str, tuple[int, ...]]


def scale_of(codec: VectorCodec) -> Tensor:
    return codec.spread.sqrt()


def usual_radius(codec: VectorCodec) -> float:
    """Of a set of scaled latents, about a point that may not be their mean."""
    return codec.longest if codec.separable else float(scale_of(codec).norm())


def expected_counts(counts: Tensor, noise: float | Tensor) -> Tensor:
    """Sites×classes: noised counts, drawn towards their site's mean as far as they differ only by `noise`."""
    variances, means = torch.var_mean(counts, 1, keepdim=True)
    return (means + (counts - means) * (1 - noise**2 / variances.clamp(min=1e-9)).clamp(min=0)).clamp(min=0)


@dataclass(frozen=True, eq=False)
class SiteMoments:
    """`read` gives the site's tensors under a prefix when they are needed, so many sites take little memory.

    Every site has `prior.all.centre` (d), each class's `prior.all.sums` about it (classes×d), and the
    `prior.all.noise` on those (classes). If it is large enough, it has the scatter within all its classes
    together, `prior.joint.*`, that of a class c, `prior.c.scatter*`, and that class's clusters as a finished
    mixture, `prior.c.{weights,means,factors}`.

    The sums are taken to be of so many records as the `counts` (classes) say. The ceilings are the most
    weight that the server gives to a class's mean, or to a scatter.
    """

    read: Callable[[str], dict[str, Tensor]]
    counts: Tensor
    mean_ceilings: Mapping[int | str, float] = field(default_factory=dict)
    scatter_ceilings: Mapping[int | str, float] = field(default_factory=dict)

    def means(self) -> tuple[Tensor, Tensor, Tensor]:
        """The centre (d), each class's mean about it (classes×d), and the noise on those (classes)."""
        found = self.read("prior.all.")
        counts = self.counts.double().clamp(min=1e-6)
        return found["centre"].double(), found["sums"] / counts[:, None], found["noise"].abs() / counts

    def scatter(self, of: int | str) -> Scatter | None:
        """`of` a label, or "joint"."""
        found = self.read(f"prior.{of}.")
        ceiling = self.scatter_ceilings.get(of, math.inf)
        if "scatter" not in found or not ceiling:
            return None
        return replace(Scatter.from_tensors(found), ceiling=ceiling)

    def clusters(self, label: int) -> Mixture | None:
        found = self.read(f"prior.{label}.")
        return Mixture.from_tensors(found) if "means" in found else None


def stored_shapes(claimed: Shapes, labels: Collection[int], classes: int, size: int, most: int) -> Shapes:
    """A site chooses which scatters it has for its `labels`, and up to the `most` components for each."""
    shapes = {"prior.all.centre": (size,), "prior.all.sums": (classes, size), "prior.all.noise": (classes,)}
    for part in (f"prior.{of}." for of in ("joint", *labels)):
        found = scatter.stored_shapes(size) if f"{part}scatter" in claimed else {}
        if part != "prior.joint." and (means := claimed.get(f"{part}means")):
            found |= mixture.stored_shapes(min(max(1, means[0]), most), size)
        shapes |= {part + name: shape for name, shape in found.items()}
    return shapes
