"""Private records that can be read only as noised sums, each paid for from an allowance of μ².

Gaussian releases compose by adding their μ², even when each is chosen after seeing the earlier ones,
so long as every record's total has a bound fixed beforehand (Smith and Thakurta, arXiv 2210.17520;
Koskela et al., arXiv 2209.15596). The allowance is that bound.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fedgen.errors import PrivacyError
from fedgen.privacy import mechanism
from fedgen.privacy.randomness import SecretStream

# Works on a batch, but row i of the result may depend only on row i and on public or released values.
RowWise = Callable[[Tensor], Tensor]

_ROWS_AT_ONCE = 4096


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


class Records:
    """One row for each private record. It has no length and no way to read a row."""

    def __init__(self, rows: Tensor, allowance: Allowance, stream: SecretStream) -> None:
        self._rows, self._allowance, self._stream = rows, allowance, stream

    def noise_multiplier(self, share: float = 1.0) -> float:
        """The noise per unit of sensitivity that `share` buys. It is public, and asking costs nothing."""
        return (share * self._allowance.mu_squared) ** -0.5

    def map(self, function: RowWise) -> "Records":
        """The same records, and the same allowance, with each row transformed."""
        return Records(self._apply(function), self._allowance, self._stream)

    def portion(self, share: float) -> "Records":
        """The same records with `share` of the allowance as their own, for a step that divides it further."""
        return Records(self._rows, Allowance(self._allowance.take(share)), self._stream)

    def split(self, part_of: RowWise, parts: int, share: float) -> list["Records"]:
        """Divide the records. Each is in at most one part, so every part can spend the whole `share`."""
        return self.split_by(self._apply(part_of), parts, share)

    def split_by(self, part: Tensor, parts: int, share: float) -> list["Records"]:
        """As `split`, where `part` (N) is a field of the records themselves, such as the label."""
        amount = self._allowance.take(share)
        return [Records(self._rows[part == index], Allowance(amount), self._stream) for index in range(parts)]

    def count(self, share: float) -> float:
        """The noised number of records; sensitivity 1."""
        return float(self._release(torch.tensor(float(len(self._rows)), dtype=torch.float64), 1.0, share))

    def sum(self, clip_norm: float, share: float) -> Tensor:
        """The noised sum (D) of the clipped rows; sensitivity `clip_norm`."""
        total = sum(rows.sum(0) for rows in self._clipped(clip_norm))
        return self._release(torch.as_tensor(total), clip_norm, share)

    def second_moment(self, clip_norm: float, share: float) -> Tensor:
        """The noised sum (D×D) of x·xᵀ over the clipped rows; sensitivity `clip_norm`², as ‖x·xᵀ‖ = ‖x‖².

        The result is made symmetric, which leaves 1/√2 of the noise off the diagonal.
        """
        total = sum(rows.T @ rows for rows in self._clipped(clip_norm))
        noised = self._release(torch.as_tensor(total), clip_norm**2, share)
        return (noised + noised.T) / 2

    def _apply(self, function: RowWise) -> Tensor:
        result = torch.cat([function(rows) for rows in self._rows.split(_ROWS_AT_ONCE)])
        if len(result) != len(self._rows):
            raise PrivacyError("A function of private records must give one result for each record.")
        return result

    def _clipped(self, clip_norm: float) -> list[Tensor]:
        bound = clip_norm if math.isfinite(self._allowance.mu_squared) else math.inf
        return [mechanism.clip(rows.double(), bound) for rows in self._rows.split(_ROWS_AT_ONCE)]

    def _release(self, total: Tensor, sensitivity: float, share: float) -> Tensor:
        return mechanism.add_noise(total, sensitivity, self._allowance.take(share) ** -0.5, self._stream)
