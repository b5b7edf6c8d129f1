"""The two halves of every mechanism: bound what one record adds to a sum, then add noise to the sum."""

import math

import torch
from torch import Tensor

from fedgen.errors import PrivacyError
from fedgen.privacy.randomness import SecretStream

# Beyond this norm, a factor or a product with it could be rounded coarsely in float32.
_LARGEST_NORM = 1e15


def clip_factors(norms: Tensor, clip_norm: float) -> Tensor:
    """What scales each record, of these `norms`, down to at most `clip_norm`.

    It is 0 for a record with a non-finite or absurd norm, which the caller must then mask: it could turn the
    sum into NaN, and so betray its presence. An infinite `clip_norm` (privacy off) does only that.
    """
    if not clip_norm > 0:
        raise PrivacyError(f"A clip norm must be positive, not {clip_norm}.")
    return torch.where(norms < _LARGEST_NORM, (clip_norm / norms).clamp(max=1), 0)


def clip(rows: Tensor, clip_norm: float) -> Tensor:
    """N×D, each row within `clip_norm`."""
    factors = clip_factors(torch.linalg.vector_norm(rows, dim=1), clip_norm)[:, None]
    return (rows * factors).masked_fill_(factors == 0, 0)


def add_noise(total: Tensor, sensitivity: float, noise_multiplier: float, stream: SecretStream) -> Tensor:
    """The Gaussian mechanism, in float64, on a sum that one record moves by at most `sensitivity`."""
    if noise_multiplier == 0:
        return total.to(torch.float64, copy=True)
    deviation = sensitivity * noise_multiplier
    if not 0 < deviation < math.inf:
        raise PrivacyError(f"Noise must have a positive, finite spread, not {deviation}.")
    return stream.noise(*total.shape).to(total.device).mul_(deviation).add_(total)
