"""Several views of one record. Their gradients are averaged and clipped once, so they cost no privacy.

Every draw is secret, and no view holds anything of another record.
"""

import math
from collections.abc import Collection

import scipy
import torch
from torch import Tensor

from fedgen.privacy.randomness import SecretStream

_SIDES_PER_SHIFT = 14
_MIXUP = 0.2


def augmented(images: Tensor, kinds: Collection[str], stream: SecretStream) -> Tensor:
    """N×C×H×W, each flipped from left to right by chance, and shifted with its edges repeated."""
    if "flip" in kinds:
        flipped = (stream.uniform(len(images), 1, 1, 1) < 0.5).to(images.device)
        images = torch.where(flipped, images.flip(3), images)
    for axis in (2, 3) if "shift" in kinds else ():
        side = images.shape[axis]
        most = math.ceil(side / _SIDES_PER_SHIFT)
        offsets = (stream.uniform(len(images), 1) * (2 * most + 1)).long() - most
        source = (torch.arange(side) + offsets).clamp(0, side - 1).to(images.device)
        images = images.gather(axis, source[:, None, :, None].movedim(2, axis).expand_as(images))
    return images


def mixup_shares(stream: SecretStream, *shape: int) -> Tensor:
    """Beta(0.2, 0.2), as in DP-Mix (Bao, Pittaluga, Kumar and Bindschaedler, arXiv 2311.01295)."""
    return torch.from_numpy(scipy.special.betaincinv(_MIXUP, _MIXUP, stream.uniform(*shape).numpy())).float()
