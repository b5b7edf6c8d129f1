"""The two halves of every mechanism: bound what one record adds to a sum, then add noise to the sum."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedgen.errors import PrivacyError
from fedgen.privacy.randomness import SecretStream


def clip(blocks: Sequence[Tensor], clip_norm: float) -> list[Tensor]:
    """Scale each record down to at most `clip_norm`, measured over all `blocks` (each N×...) together.

    A record with a non-finite value or norm becomes zero: it would otherwise turn the sum into NaN
    and so betray its presence. An infinite `clip_norm` (privacy off) does only that.
    """
    if not clip_norm > 0:
        raise PrivacyError(f"A clip norm must be positive, not {clip_norm}.")
    norms = torch.stack([torch.linalg.vector_norm(block.flatten(1), dim=1) for block in blocks]).norm(dim=0)
    broken = ~norms.isfinite()
    factors = (clip_norm / norms).clamp(max=1)
    clipped = [block * factors.view(-1, *[1] * (block.ndim - 1)) for block in blocks]
    for block in clipped:
        block[broken] = 0
    return clipped


def add_noise(total: Tensor, sensitivity: float, noise_multiplier: float, stream: SecretStream) -> Tensor:
    """The Gaussian mechanism, in float64, on a sum that one record moves by at most `sensitivity`."""
    if noise_multiplier == 0:
        return total.double()
    deviation = sensitivity * noise_multiplier
    if not 0 < deviation < math.inf:
        raise PrivacyError(f"Noise must have a positive, finite spread, not {deviation}.")
    return total.double() + deviation * stream.noise(*total.shape).to(total.device)
