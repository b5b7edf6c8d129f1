"""Taking a batch in parts, so that memory does not grow with it."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fedgen.privacy.randomness import SecretStream

# Per-record gradients and activations are held for so many values at a time.
_VALUES_AT_ONCE = 2**26
# About 3 GB. Smaller parts would leave a GPU waiting for its next call.
_VALUES_AT_ONCE_ON_A_GPU = 2**28
ROWS_AT_ONCE = 128
# Small rows go in larger parts, or the calls would take longer than the arithmetic.
_VALUES_WORTH_A_CALL = 2**19
# On a CPU, the largest activation of a part should fit the cache.
_VALUES_IN_CACHE = 2**21
# More records for each position in a part leave fewer positions empty.
_RECORDS_PER_POSITION = 4
_FEWEST_POSITIONS = 8

# Some records, and which of them count.
Part = tuple[Tensor, Tensor]


def fitting_rows(held: float, largest: float, on_cpu: bool) -> int:
    """For rows that each need `held` values in all, and `largest` in one layer."""
    if not on_cpu:
        return max(1, int(_VALUES_AT_ONCE_ON_A_GPU / max(1, held)))
    most = max(ROWS_AT_ONCE, _VALUES_WORTH_A_CALL / max(1, held))
    return max(1, int(min(_VALUES_AT_ONCE / max(1, held), most, _VALUES_IN_CACHE / max(1, largest))))


def even_parts(batch: Tensor, rows: Callable[[], int], views: int) -> Iterator[Part]:
    """They are of equal size, so that the last is not tiny."""
    while len(batch):
        most = max(1, rows() // (views * batch[0].numel()))
        part, batch = batch.tensor_split([math.ceil(len(batch) / math.ceil(len(batch) / most))])
        yield part, torch.ones(len(part), dtype=torch.bool)


def batch_size_for(expected: float, weights: int, largest: int) -> int:
    """From public facts: the rows of a pass, for batches of so many `expected` rows."""
    return min(
        fitting_rows(weights, largest, on_cpu=True),
        max(_FEWEST_POSITIONS, round(expected / _RECORDS_PER_POSITION)),
    )


def fixed_size_parts(batch: Tensor, positions: int, stream: SecretStream) -> Iterator[Part]:
    """Each record is put at a random position in a part of fixed size. Copies fill the other positions.

    A row's rounding errors depend on its position and on the size of its part. Crafted weights can amplify
    them, so if one more record moved the others, it would change all their gradients.
    """
    drawn = (stream.uniform(len(batch)) * positions).long()
    order = drawn.argsort(stable=True)
    queues = drawn.bincount(minlength=positions)
    for turn in range(int(queues.max())):
        taken = queues > turn
        yield batch[order[(queues.cumsum(0) - queues + turn).where(taken, 0)]], taken
