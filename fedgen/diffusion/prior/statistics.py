"""What a site releases for the prior.

The moments are of latents divided by `scale_of` the codec, which makes them half-way to white. Otherwise the
coarse directions would use up the clip norm of the fine ones.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from torch import Tensor

from fedgen.codecs.base import VectorCodec
from fedgen.diffusion.prior import mixture, scatter
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.diffusion.prior.scatter import Scatter
from fedgen.privacy.checkpoint import unprefixed

Shapes = Mapping[str, tuple[int, ...]]


def scale_of(codec: VectorCodec) -> Tensor:
    return codec.spread.sqrt()


class Tensors(Protocol):
    """A release, or `InMemory`."""

    def tensors(self, prefix: str) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class InMemory:
    named: Mapping[str, Tensor]

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        return unprefixed(prefix, self.named)


@dataclass(frozen=True, eq=False)
class SiteStatistics:
    """Read from its `source` when asked for, so that many sites need little memory.

    Every site has `prior.all.centre` (d), each class's `prior.all.sums` about it (classes×d), and the
    `prior.all.noise` on those (classes). If it is large enough, it has the scatter within all its classes
    together, `prior.joint.*`, that of a class c, `prior.c.scatter*`, and that class's clusters as a finished
    mixture, `prior.c.{weights,means,factors}`.

    The ceilings are the most precision with which the server pools a class's mean, or a scatter.
    """

    source: Tensors
    size: int
    mean_ceilings: Mapping[int | str, float] = field(default_factory=dict)
    scatter_ceilings: Mapping[int | str, float] = field(default_factory=dict)

    def sums(self) -> tuple[Tensor, Tensor, Tensor]:
        found = self.source.tensors("prior.all.")
        return found["centre"].double(), found["sums"].double(), found["noise"].double().abs()

    def mean_ceiling(self, label: int) -> float:
        """It is never 0, because a class may have no other mean."""
        return max(1e-30, self.mean_ceilings.get(label, math.inf))

    def scatter(self, of: int | str) -> Scatter | None:
        """`of` a label, or "joint"."""
        found = self.source.tensors(f"prior.{of}.scatter")
        named = {f"scatter{name}": value for name, value in found.items()}
        ceiling = self.scatter_ceilings.get(of, math.inf)
        return replace(Scatter.from_tensors(named, self.size), ceiling=ceiling) if found and ceiling else None

    def clusters(self, label: int) -> Mixture | None:
        found = self.source.tensors(f"prior.{label}.")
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
