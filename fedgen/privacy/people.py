"""Which of a site's records belong together, where the guarantee is for all of one person's."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fedgen.privacy.randomness import SecretStream

# Of one person in one step of DP-SGD, which bounds the memory.
MOST_RECORDS = 32


@dataclass(frozen=True, eq=False)
class People:
    """`owners` (N) has each record's person. Each has their `sizes` from their `starts` in `order`."""

    owners: Tensor
    order: Tensor
    starts: Tensor
    sizes: Tensor

    @classmethod
    def of(cls, numbers: Tensor) -> "People":
        """Records with equal `numbers` (N) are one person's."""
        _, owners, sizes = numbers.unique(return_inverse=True, return_counts=True)
        return cls(owners, owners.argsort(stable=True), sizes.cumsum(0) - sizes, sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def tables(self, chosen: Tensor | None = None) -> Iterator[Tensor]:
        """The records of the `chosen` people, or of all: a table (B×n) for each number n of records."""
        chosen = torch.arange(len(self)) if chosen is None else chosen
        if len(self) == len(self.order):  # everyone has one record
            yield from [self.order[chosen, None]] if len(chosen) else ()
            return
        for size in self.sizes[chosen].unique().tolist():
            yield self.order[self.starts[chosen[self.sizes[chosen] == size], None] + torch.arange(size)]


def at_most(table: Tensor, records: int, stream: SecretStream) -> Tensor:
    """A secret choice of so many `records` from each row, if it has more."""
    if table.shape[1] <= records:
        return table
    return table.gather(1, stream.uniform(*table.shape).argsort(1)[:, :records])
