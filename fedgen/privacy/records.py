"""Private records that can be read only as noised sums, each paid for from an allowance of μ².

Gaussian releases compose by adding their μ², even when each is chosen after seeing the earlier ones,
so long as every record's total has a bound fixed beforehand (Smith and Thakurta, arXiv 2210.17520;
Koskela et al., arXiv 2209.15596). The allowance is that bound.

Where the unit is a person, each of their n records weighs 1/n. In any set of records where they have the
weight W, they move a sum by at most √W times its sensitivity, and so pay the part W of its μ². Over all
classes and clusters W adds up to 1, which gives a person the bound that a record has otherwise.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedgen.errors import PrivacyError
from fedgen.privacy import mechanism
from fedgen.privacy.people import People
from fedgen.privacy.randomness import SecretStream
from fedgen.privacy.sharing import Contribution

# Works on a batch, but row i of the result may depend only on row i and on public or released values.
RowWise = Callable[[Tensor], Tensor]

_ROWS_AT_ONCE = 4096
_MOST_VALUES_HELD = 2**24


def _unchanged(rows: Tensor) -> Tensor:
    return rows


class Allowance:
    """An amount of μ² that is spent in shares of the whole, and never overdrawn."""

    def __init__(self, mu_squared: float) -> None:
        self.mu_squared = mu_squared
        self._left = 1.0

    def take(self, share: float) -> float:
        if not (0 < share <= self._left + 1e-9 and self._left > 0):
            raise PrivacyError(f"A release asked for {share:.1%} of a budget that has {self._left:.1%} left.")
        share = min(share, self._left)
        self._left -= share
        return share * self.mu_squared


@dataclass(frozen=True, eq=False)
class Members:
    """For each record, a number for its person and its weight."""

    people: Tensor
    weights: Tensor

    @classmethod
    def of(cls, people: People) -> "Members":
        return cls(people.owners, 1 / people.sizes[people.owners].double())

    def among(self, chosen: Tensor) -> "Members":
        return Members(self.people[chosen], self.weights[chosen])


@dataclass(frozen=True, eq=False, repr=False)
class Records:
    """One row for each private record, and perhaps a label. It has no length and no way to read either."""

    _rows: Tensor
    _allowance: Allowance
    _stream: SecretStream
    _members: Members | None = None
    _labels: Tensor | None = None
    # What is still to be applied to the `_rows`, each time that they are read.
    _pending: RowWise = _unchanged

    def __post_init__(self) -> None:
        if self._members is not None and len(self._members.people) != len(self._rows):
            raise PrivacyError("With privacy.unit=group, a mechanism needs one row for each image, in order.")

    @property
    def by_person(self) -> bool:
        return self._members is not None

    def noise_multiplier(self, share: float = 1.0) -> float:
        """The noise per unit of sensitivity that `share` buys. It is public, and asking costs nothing."""
        return (share * self._allowance.mu_squared) ** -0.5

    def map(self, function: RowWise, width: int = 0) -> "Records":
        """The same records, and the same allowance, with each row transformed.

        Where rows of a stated `width` would be too many to hold, every release computes them anew, in blocks.
        """
        if len(self._rows) * width > _MOST_VALUES_HELD:
            return replace(self, _pending=lambda rows: function(self._pending(rows)))
        return self._with_rows(self._apply(function))

    def labelled(self, labels: Tensor) -> "Records":
        """The same records, each with its own label (N)."""
        return replace(self, _labels=labels)

    def less(self, point: Tensor) -> "Records":
        """Each row less a public or released `point` (D), or less its label's (classes×D)."""
        own = point if point.ndim == 1 else point[self._own_labels()]
        rows = self._pending(self._rows)
        return self._with_rows(rows - own.to(rows))

    def portion(self, share: float) -> "Records":
        """The same records with `share` of the allowance as their own, for a step that divides it further."""
        return replace(self, _allowance=Allowance(self._allowance.take(share)))

    def share_for(self, mu_squared: float) -> float:
        """The share of the allowance that is worth so much."""
        return mu_squared / self._allowance.mu_squared

    def split(self, part_of: RowWise, parts: int, share: float) -> list["Records"]:
        """Divide the records. Each is in at most one part, so every part can spend the whole `share`."""
        return self.split_by(self._apply(part_of), parts, share)

    def by_label(self, parts: int, share: float, part_of: Tensor | None = None) -> list["Records"]:
        """Into their classes, or into the part that each class has in the public or released `part_of`."""
        labels = self._own_labels()
        return self.split_by(labels if part_of is None else part_of[labels], parts, share)

    def split_by(self, part: Tensor, parts: int, share: float) -> list["Records"]:
        """As `split`, where `part` (N) is a field of the records themselves, such as the label."""
        if len(part) != len(self._rows):
            raise PrivacyError("To divide records, each needs one part.")
        amount = self._allowance.take(share)
        ordered, order = part.cpu().long().sort(stable=True)
        starts = torch.searchsorted(ordered, torch.arange(parts + 1))
        return [
            replace(
                self,
                _rows=self._rows[chosen],
                _allowance=Allowance(amount),
                _members=self._members and self._members.among(chosen),
                _labels=None if self._labels is None else self._labels[chosen],
            )
            for chosen in order.tensor_split(starts)[1:-1]
        ]

    def count(self, share: float) -> float:
        """The noised number of records, or of people; sensitivity 1."""
        total = self._members.weights.sum() if self._members else torch.tensor(len(self._rows))
        return float(self._release(total.double(), 1.0, share))

    def sum(self, clip_norm: float, share: float, reach: float | None = None) -> Tensor:
        """The noised sum (D) of the clipped rows; sensitivity `clip_norm`, or a person's smaller `reach`."""
        total = sum(weights @ rows for rows, weights in self._weighted(clip_norm, 1, reach))
        return self._release(torch.as_tensor(total), self._sensitivity(clip_norm, reach), share)

    def second_moment(self, clip_norm: float, share: float, reach: float | None = None) -> Tensor:
        """The noised sum (D×D) of x·xᵀ over the clipped rows; sensitivity `clip_norm`², as ‖x·xᵀ‖ = ‖x‖².

        The result is made symmetric, which leaves 1/√2 of the noise off the diagonal.
        """
        total = sum((rows.T * weights) @ rows for rows, weights in self._weighted(clip_norm, 2, reach))
        noised = self._release(torch.as_tensor(total), self._sensitivity(clip_norm**2, reach), share)
        return (noised + noised.T) / 2

    def contribute(self, to: Contribution, block: str, power: int, *, by_label: bool) -> None:
        """Add the count (`power` 0), sum (1) or second moment (2) of the rows to a `block` of shared sums.

        Rows are clipped to norm 1, so a unit moves the block by at most 1, also over several labels. A second
        moment is its lower triangle, times √2 off the diagonal, which has the matrix's norm.
        """
        share = self.share_for(to.cost(block))
        shape = to.layout[block].shape
        parts = self.by_label(shape[0], share) if by_label else [self.portion(share)]
        to.add(block, torch.stack([part._unit_total(power) for part in parts]).view(shape))

    def _unit_total(self, power: int) -> Tensor:
        blocks = self._weighted(1.0, power, None)
        if power < 2:
            return torch.as_tensor(
                sum(weights @ rows if power else weights.sum() for rows, weights in blocks)
            )
        total = torch.as_tensor(sum((rows.T * weights) @ rows for rows, weights in blocks))
        down, across = torch.tril_indices(*total.shape)
        return total[down, across] * (2 - (down == across).double()).sqrt()

    def reaches(self, clip_norm: float, power: int) -> "Records":
        """Rows (1) of how far each record's person moves the sum (`power` 1) or the second moment (2).

        That is the norm of their total over √W. Where their records differ, it is well below its bound.
        """
        return self._with_rows(self._reaches(clip_norm, power)[:, None])

    def _with_rows(self, rows: Tensor) -> "Records":
        return replace(self, _rows=rows, _pending=_unchanged)

    def _own_labels(self) -> Tensor:
        if self._labels is None:
            raise PrivacyError("These records were not given their labels.")
        return self._labels

    def _reaches(self, clip_norm: float, power: int) -> Tensor:
        if self._members is None:
            raise PrivacyError("Only people have a reach.")
        found = torch.zeros(len(self._rows), dtype=torch.float64)
        for tables in People.of(self._members.people).tables():
            for table in tables.split(max(1, _ROWS_AT_ONCE // tables.shape[1])):
                rows = self._pending(self._rows[table.flatten()])
                rows = mechanism.clip(rows.double(), clip_norm).unflatten(0, table.shape)
                if power == 1:
                    total = rows.sum(1, keepdim=True)
                else:
                    total = rows @ rows.mT if table.shape[1] < rows.shape[2] else rows.mT @ rows
                norms = torch.linalg.matrix_norm(total)[:, None]
                found[table] = norms * (self._members.weights[table] / table.shape[1]).sqrt()
        return found

    def _weighted(self, clip_norm: float, power: int, reach: float | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Blocks of clipped rows, with their weights."""
        bound = clip_norm if math.isfinite(self._allowance.mu_squared) else math.inf
        weights = self._members.weights if self._members else torch.ones(len(self._rows), dtype=torch.float64)
        if self._members and reach is not None:
            weights = weights * mechanism.clip_factors(self._reaches(clip_norm, power), reach)
        for rows, part in zip(self._rows.split(_ROWS_AT_ONCE), weights.split(_ROWS_AT_ONCE), strict=True):
            yield mechanism.clip(self._pending(rows).double(), bound), part

    def _sensitivity(self, of_a_record: float, reach: float | None) -> float:
        return reach if self._members and reach is not None else of_a_record

    def _apply(self, function: RowWise) -> Tensor:
        result = torch.cat([function(self._pending(rows)) for rows in self._rows.split(_ROWS_AT_ONCE)])
        if len(result) != len(self._rows):
            raise PrivacyError("A function of private records must give one result for each record.")
        return result

    def _release(self, total: Tensor, sensitivity: float, share: float) -> Tensor:
        return mechanism.add_noise(total, sensitivity, self._allowance.take(share) ** -0.5, self._stream)
