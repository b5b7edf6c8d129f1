"""Exact nearest neighbours, in memory that grows with neither the queries nor the keys."""

import torch
from torch import Tensor

_QUERIES_AT_ONCE = 256
_KEYS_AT_ONCE = 2**14


def nearest(queries: Tensor, keys: Tensor, count: int = 1) -> Tensor:
    """For each query (N×D), the indices (N×count) of the keys with the largest products, best first.

    A query's row depends on no other query, and one that is not finite still gets some indices.
    """
    found = []
    for part in queries.split(_QUERIES_AT_ONCE):
        scores, indices = part.new_empty(len(part), 0), part.new_empty(len(part), 0, dtype=torch.long)
        for start in range(0, len(keys), _KEYS_AT_ONCE):
            products = part @ keys[start : start + _KEYS_AT_ONCE].T
            best, places = products.topk(min(count, products.shape[1]))
            scores, indices = torch.cat([scores, best], dim=1), torch.cat([indices, places + start], dim=1)
            scores, kept = scores.topk(min(count, scores.shape[1]))
            indices = indices.gather(1, kept)
        found.append(indices)
    return torch.cat(found)
