"""Canaries through the shared sums: dealt to a roster's honest sites, masked, and added up.

The other sites collude, so the attacker knows their noise and masks, and they are left out.
"""

import math
import secrets

import torch
from torch import Tensor
from torch.nn import functional

from fedgen.config.roster import Roster
from fedgen.privacy.assumption import SHARED
from fedgen.privacy.audit.canaries import CANARIES, LENGTH, evidence
from fedgen.privacy.budget import Budget
from fedgen.privacy.masking import MaskingKey
from fedgen.privacy.plan import Plan
from fedgen.privacy.randomness import SecretStream
from fedgen.privacy.sharing import Block, Contribution, Noise, Sender, unmasked

# More would take longer, and test nothing else.
_MOST_SITES = 4
_PART = 32
# In the one joint scatter, each canary has a pair of so many dimensions.
_SIDE = math.ceil((1 + math.sqrt(1 + 8 * CANARIES)) / 2)
_LAYOUT = {
    "counts": Block((CANARIES,), 0.25),
    "sums": Block((CANARIES // _PART, _PART), 0.25),
    "classes": Block((CANARIES // _PART, math.comb(_PART + 1, 2)), 0.25),
    "joint": Block((math.comb(_SIDE + 1, 2),), 0.25),
}


def through_shared_sums(
    planted: Tensor, plan: Plan, honest: int, by_person: bool, stream: SecretStream
) -> Tensor:
    """A view for each kind of block. The last two are on the diagonal and off it."""
    noise = Noise.of(plan, min(honest, _MOST_SITES))
    seed = secrets.token_bytes()
    keys = {f"site-{at}": MaskingKey.derived(seed, str(at)) for at in range(max(2, noise.honest))}
    roster = Roster(sites={name: key.public for name, key in keys.items()}, honest=noise.honest)
    pairs = torch.tril_indices(_SIDE, _SIDE, -1)[:, :CANARIES]
    uploads = []
    for at, (name, key) in enumerate(keys.items()):
        own = planted[planted % len(keys) == at]
        contribution = Contribution(_LAYOUT, noise, plan, Sender(name, key, roster, ("audit",)))
        budget = Budget(plan, stream, people=own if by_person else None)
        records = budget.records(SHARED, own[:, None])
        records.map(lambda rows: rows.double()).labelled(own).contribute(
            contribution, "counts", 0, by_label=True
        )
        rows = records.map(lambda rows: LENGTH * functional.one_hot(rows[:, 0] % _PART, _PART)).labelled(
            own // _PART
        )
        rows.contribute(contribution, "sums", 1, by_label=True)
        rows.contribute(contribution, "classes", 2, by_label=True)
        rows = records.map(lambda rows: LENGTH * functional.one_hot(pairs[:, rows[:, 0]], _SIDE).sum(0))
        rows.contribute(contribution, "joint", 2, by_label=False)
        uploads.append(contribution.masked(stream))

    total = unmasked(uploads, _LAYOUT, noise)
    spread = noise.deviation * math.sqrt(len(keys) / noise.honest / 0.25)
    diagonal = total["classes"][:, _place(*torch.arange(_PART).expand(2, -1))].flatten()
    views = [evidence(found, spread) for found in (total["counts"], total["sums"].flatten(), diagonal)]
    return torch.stack(
        [*views, evidence(math.sqrt(2) * total["joint"][_place(*pairs)], math.sqrt(2) * spread)]
    )


def _place(down: Tensor, across: Tensor) -> Tensor:
    """In a lower triangle."""
    return down * (down + 1) // 2 + across
