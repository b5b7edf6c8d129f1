"""The Gaussian mechanism on sums over a roster's sites, each of which adds a share of the noise.

The sums are blocks of one vector, whose layout follows from the job alone. A unit moves a block by at most 1,
and each block is scaled by the root of its share of μ², so a unit moves the vector by at most 1. Each site
adds noise of variance σ²/H to every entry, rounds to a public grid and masks the result. The masks leave only
the total of the honest sites to be seen, and H of those add up to the σ² that the plan charges for.

Rounding comes after the noise, and so keeps the Gaussian accounting. Of H honest sites, take the total as
known. The noise of H − 1 of them then still varies by at least σ/H in every direction. The grid is at least
4,096 times finer, so by Poisson's summation formula their rounding errors are uniform and independent of the
data, up to a term of order exp(−2π²·4096²). The last one follows from those and the total. The sum of the
rounded values can thus be simulated from the Gaussian total alone.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import Tensor

from fedgen.config.roster import Roster
from fedgen.errors import PrivacyError
from fedgen.formatting import at_most
from fedgen.privacy import masking, mechanism
from fedgen.privacy.accounting import composition
from fedgen.privacy.accounting.events import Gaussian
from fedgen.privacy.assumption import SHARED, Assumption
from fedgen.privacy.masking import MaskingKey
from fedgen.privacy.plan import Plan
from fedgen.privacy.randomness import SecretStream

_FINENESS = 4096


@dataclass(frozen=True)
class Block:
    """Sums of this `shape`, which have this `share` of the μ² of all blocks."""

    shape: tuple[int, ...]
    share: float


Layout = Mapping[str, Block]


def length_of(layout: Layout) -> int:
    return sum(math.prod(block.shape) for block in layout.values())


@dataclass(frozen=True)
class Noise:
    """So many `honest` sites together add noise of this standard `deviation`."""

    deviation: float
    honest: int

    @classmethod
    def of(cls, plan: Plan, honest: int) -> "Noise":
        """From the job's own plan. It is rounded up, since two machines differ in the last digits."""
        return cls(float(at_most(dict(plan.statistics)[SHARED] ** -0.5, 4)), honest)

    @property
    def grid(self) -> float:
        return 2.0 ** math.floor(math.log2(self.deviation / self.honest / _FINENESS))

    def variance_at(self, own: Plan) -> float:
        """What a site adds. If its `own` plan is stricter than the job's, it adds all that is missing."""
        share = self.deviation**2 / self.honest
        return share + max(0.0, 1 / dict(own.statistics)[SHARED] - self.deviation**2)

    def assumption(self, own: Plan, roster: Roster) -> Assumption:
        """If all others collude, only a site's own share of the noise protects it."""
        alone = Gaussian(name=SHARED, mu_squared=max(dict(own.statistics)[SHARED], 1 / self.variance_at(own)))
        epsilon = composition.epsilon([alone if one.name == SHARED else one for one in own.events], own.delta)
        sites = tuple(roster.sites)
        return Assumption(
            roster=roster.fingerprint, sites=sites, honest=self.honest, colluding_epsilon=epsilon
        )


@dataclass(frozen=True)
class Sender:
    """Who masks, and for what. `purpose` names the federation, the run and the job as it was sent."""

    site: str
    key: MaskingKey
    roster: Roster
    purpose: tuple[str, ...]


class Contribution:
    """One site's part of the sums. It has too little noise to be read, and so leaves only when masked."""

    def __init__(self, layout: Layout, noise: Noise, own: Plan, sender: Sender) -> None:
        if math.fsum(block.share for block in layout.values()) > 1 + 1e-12:
            raise PrivacyError("The shared sums ask for more than their budget.")
        self.layout = layout
        self._noise = noise
        self._own = own
        self._sender = sender
        self._totals: dict[str, Tensor] | None = {}

    def __reduce__(self) -> NoReturn:
        raise PrivacyError("A site's shared sums are never copied or sent without their masks.")

    def cost(self, *blocks: str) -> float:
        """The μ² that a record pays for being in these blocks. One that the layout lacks costs nothing."""
        shares = (self.layout[name].share for name in blocks if name in self.layout)
        return sum(shares) * dict(self._own.statistics)[SHARED]

    def add(self, block: str, total: Tensor) -> None:
        """For `Records` alone, which has bounded each unit's part of this exact `total` to norm 1."""
        if self._totals is None or block in self._totals or total.shape != self.layout[block].shape:
            raise PrivacyError(f"The shared sums have no room left for '{block}'.")
        self._totals[block] = total

    def masked(self, stream: SecretStream) -> Tensor:
        """int64, and only once. Every entry gets the whole share of noise, whatever was added to it."""
        words = self._rounded(stream).numpy()
        sender = self._sender
        blocks = [(name, block.shape, f"{block.share:.6g}") for name, block in self.layout.items()]
        context = json.dumps(
            [sender.roster.version, sender.purpose, self._noise.deviation, self._noise.grid, blocks]
        )
        return torch.from_numpy(
            masking.masked(words, sender.site, sender.key, sender.roster, context.encode())
        )

    def _rounded(self, stream: SecretStream) -> Tensor:
        totals, self._totals = self._totals, None
        if totals is None:
            raise PrivacyError("A site's shared sums are masked only once.")
        parts = [
            math.sqrt(block.share) * totals.get(name, torch.zeros(block.shape)).double().cpu().flatten()
            for name, block in self.layout.items()
        ]
        noised = mechanism.add_noise(torch.cat(parts), 1.0, self._noise.variance_at(self._own) ** 0.5, stream)
        return noised.div_(self._noise.grid).round_().long()


def unmasked(uploads: Iterable[Tensor], layout: Layout, noise: Noise) -> dict[str, Tensor]:
    """Each block's total, from the uploads of a whole roster. From any others, it is uniform garbage."""
    words = torch.zeros(length_of(layout), dtype=torch.int64).numpy()
    for upload in uploads:
        words += upload.numpy()
    parts = torch.from_numpy(words * noise.grid).split([math.prod(one.shape) for one in layout.values()])
    return {
        name: part.view(block.shape) / math.sqrt(block.share)
        for (name, block), part in zip(layout.items(), parts, strict=True)
    }
