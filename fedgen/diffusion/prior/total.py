"""The server's half of the prior with shared noise: a roster's total, and the moments that follow from it.

Each record was shortened to length 1, so it weighs by the inverse of its distance from its site's origin.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedgen.codecs.base import VectorCodec
from fedgen.diffusion.prior.released import SiteMoments, expected_counts
from fedgen.diffusion.prior.scatter import Scatter
from fedgen.diffusion.prior.shared import anchor_of

# Noise passes so many standard deviations less than once in 10¹⁴ times.
_DEVIATIONS = 8.0
# How far the records' weights usually lie from what their sites' radii suggest: all, and one class's.
_OF_ALL, _OF_A_CLASS = 0.5, 0.15


@dataclass(frozen=True, eq=False)
class Total:
    """The blocks of `sums` over all a roster's sites, and the `noises` on their entries.

    The sites' own noised counts are `stated` (sites×classes), with these `count_noises` (sites).
    """

    sums: Mapping[str, Tensor]
    noises: Mapping[str, float]
    stated: Tensor
    count_noises: Tensor

    @property
    def is_within_bounds(self) -> bool:
        """Whether so many rows of length 1 can have given it. Masks that do not cancel cannot."""
        counts = self.sums["counts"]
        apart = math.hypot(self.noises["counts"], self.count_noises.norm())
        most = counts + _DEVIATIONS * self.noises["counts"]

        def fits(name: str) -> Tensor:
            block = self.sums[name]
            noise = self.noises[name] * (math.sqrt(block.shape[-1]) + _DEVIATIONS)
            return (block.norm(dim=-1) <= (most if block.ndim == 2 else most.sum()) + noise).all()

        agrees = ((counts - self.stated.sum(0)).abs() <= _DEVIATIONS * apart).all() and (most >= 0).all()
        return bool(agrees and all(fits(name) for name in self.sums if name != "counts"))

    @cached_property
    def counts(self) -> Tensor:
        """Each class's size, from its shared count and the sites' own."""
        shared, own = self.noises["counts"] ** -2, float(self.count_noises.norm()) ** -2
        return (shared * self.sums["counts"] + own * self.stated.sum(0)) / (shared + own)

    @property
    def count_noise(self) -> float:
        return 1 / math.hypot(1 / self.noises["counts"], 1 / self.count_noises.norm())

    @cached_property
    def cells(self) -> Tensor:
        """Sites×classes: where the records lie. A site has the usual classes, unless it shows others."""
        sizes = expected_counts(self.counts[None], self.count_noise)[0].clamp(min=1)
        noises = self.count_noises[:, None]
        of_sites = expected_counts(self.stated.sum(1)[None], noises.T * math.sqrt(len(sizes)))[0].clamp(min=1)
        usual = of_sites[:, None] * sizes / sizes.sum()
        gaps = self.stated - usual
        trust = (1 - noises**2 / gaps.square().mean(1, keepdim=True).clamp(min=1e-9)).clamp(min=0)
        cells = (usual + trust * gaps).clamp(min=1e-3)
        return cells * sizes / cells.sum(0)


class RosterMoments:
    """The `means` (classes×d) over the `members`, which index `sites`, and the `variances` of their noise.

    The members have these `shares` (members×classes) in them. Each has released, under `prior.origin.`, the
    `points` that its classes' rows are about, its `mean` with the `noise_and_radius`, and which classes are
    `scattered`, that is, in the shared scatters.
    """

    def __init__(
        self, codec: VectorCodec, total: Total, sites: Sequence[SiteMoments], members: list[int]
    ) -> None:
        self.members = members
        self.cells = total.cells
        self.counts = self.cells.sum(0)
        self._total = total
        origins = [sites[at].read("prior.origin.") for at in members]
        self._origins = {name: torch.stack([one[name] for one in origins]).double() for name in origins[0]}
        anchor = anchor_of(codec)
        radii = self._origins["noise_and_radius"][:, 1:].abs().clamp(min=anchor)
        suggested = self.cells / radii
        self.shares = suggested / suggested.sum(0)

        sums = total.sums["sums"]
        noise = total.noises["sums"]
        self._weights = _weights(sums[:, 0] / anchor, noise / anchor, suggested.sum(0), total)
        about = torch.einsum("sc,scd->cd", self.shares, self._origins["points"])
        self.means = about + sums[:, 1:] / self._weights[:, None]
        self.variances = (noise / self._weights) ** 2
        self._scatter_ceilings: Mapping[int | str, float] = {}

    def as_site(self) -> SiteMoments:
        """To be weighed beside other rosters, and sites that have none."""
        centre = self.counts @ self.means / self.counts.sum()
        sums = self.counts[:, None] * (self.means - centre)
        means = {"centre": centre, "sums": sums, "noise": self.counts * self.variances.sqrt()}

        def read(prefix: str) -> dict[str, Tensor]:
            if (of := prefix.split(".")[1]) == "all":
                return means
            found = self.scatter(int(of) if of.isdigit() else of, self.means[None])
            return found.tensors() if found else {}

        return SiteMoments(read, self.counts)

    def limit_to(self, believed: SiteMoments) -> None:
        """Take the ceilings that it was given `as_site`."""
        for label, most in believed.mean_ceilings.items():
            self.variances[int(label)].clamp_(min=1 / max(most, 1e-30))
        self._scatter_ceilings = believed.scatter_ceilings

    def styles(self) -> tuple[Tensor, Tensor]:
        """How far each member's mean lies from what its classes explain (members×d), and how precisely."""
        sizes = self.cells.sum(1)
        gaps = self._origins["mean"] - self.cells / sizes[:, None] @ self.means
        return gaps, 1 / (self._origins["noise_and_radius"][:, 0] ** 2 + 1 / sizes)

    def scatter(self, of: int | str, means: Tensor) -> Scatter | None:
        """`of` a label, or "joint": within the members' classes, given their `means` (members×classes×d)."""
        block, labels = ("classes", slice(of, of + 1)) if isinstance(of, int) else ("joint", slice(None))
        shares = (self.shares * (self._origins["scattered"] > 0))[:, labels]
        count = float(shares.sum(0) @ self.counts[labels])
        ceiling = self._scatter_ceilings.get(of, math.inf)
        if block not in self._total.sums or count < 1 or not ceiling:
            return None
        squares = shares * (self._weights**2 / self.counts)[labels]
        rows = ((means[:, labels] - self._origins["points"][:, labels]) * squares.sqrt()[..., None]).flatten(
            0, 1
        )
        lower = self._total.sums[block][of if isinstance(of, int) else ...]
        matrix = torch.zeros(rows.shape[1], rows.shape[1], dtype=torch.float64)
        matrix[*torch.tril_indices(*matrix.shape)] = lower
        matrix = (matrix + matrix.T) / math.sqrt(2)
        matrix.diagonal().div_(math.sqrt(2))
        weight = float(squares.sum())
        noise = self._total.noises[block] / math.sqrt(2)
        return Scatter((matrix - rows.T @ rows) / weight, noise / weight, count, ceiling)


def _weights(measured: Tensor, noise: float, suggested: Tensor, total: Total) -> Tensor:
    """Each class's sum of weights, as `measured`, and as counts and radii have `suggested`."""
    trust = 1 / (1 + len(measured) * (noise / (_OF_ALL * suggested.sum())) ** 2)
    expected = suggested * (1 + trust * (measured.sum() / suggested.sum() - 1)).clamp(min=0.25)
    variances = expected**2 * (_OF_A_CLASS**2 + (total.count_noise / total.cells.sum(0)) ** 2)
    return expected.lerp(measured, variances / (variances + noise**2)).maximum(expected / 2)
