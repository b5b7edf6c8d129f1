"""Taking a batch in parts, so that memory does not grow with it."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# Per-record gradients and activations are held for so many values at a time.
_VALUES_AT_ONCE = 2**26
ROWS_AT_ONCE = 128
# On a CPU, the largest activation of a part should fit the cache.
_VALUES_IN_CACHE = 2**21
_ROWS_PER_VECTOR = 8


def fitting_rows(held: float, largest: float, on_cpu: bool) -> int:
    """For rows that each need `held` values in all, and `largest` in one layer."""
    rows = _VALUES_AT_ONCE / max(1, held)
    return max(1, int(min(rows, ROWS_AT_ONCE, _VALUES_IN_CACHE / max(1, largest)) if on_cpu else rows))


def even_parts(batch: Tensor, rows: Callable[[], int], views: int) -> Iterator[tuple[Tensor, int]]:
    """Each part with its length. They are of equal size, so that the last is not tiny."""
    while len(batch):
        most = max(1, rows() // (views * batch[0].numel()))
        part, batch = batch.tensor_split([math.ceil(len(batch) / math.ceil(len(batch) / most))])
        yield part, len(part)


def fixed_rows(expected: float, weights: int, largest: int) -> int:
    """From public facts: a size of which few parts hold most batches of so many `expected` rows."""
    most, wanted = fitting_rows(weights, largest, on_cpu=True), expected + math.sqrt(expected)
    rows = wanted / math.ceil(wanted / most)
    return min(most, _ROWS_PER_VECTOR * math.ceil(rows / _ROWS_PER_VECTOR))


def fixed_parts(batch: Tensor, rows: int, views: int) -> Iterator[tuple[Tensor, int]]:
    """Each part, filled up with copies of its first record, and its length without those.

    How a product is rounded depends on its number of rows. Crafted weights can blow that difference up, and
    one more record would then change the gradients of all the others.
    """
    size = max(1, rows // (views * math.prod(batch.shape[1:])))
    for part in batch.split(size) if len(batch) else ():
        yield torch.cat([part, part[:1].expand(size - len(part), *part.shape[1:])]), len(part)
