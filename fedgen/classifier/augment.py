"""Augmentation against a shortcut that synthetic images offer.

Each generator leaves a fine texture of its own. Where sites hold different classes, that texture gives
the label away, and real images do not have it. Nothing here assumes that a flip or shift keeps the class.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_MOST_NOISE = 0.1
_FEATURE_NOISE = 0.1


def roughen(images: Tensor, generator: torch.Generator) -> Tensor:
    """Blur or sharpen each image (N×C×H×W in [0, 1]) by a random amount, and add noise."""
    blur, noise = torch.rand(2, len(images), 1, 1, 1, generator=generator, device=images.device)
    smooth = functional.pad(images, (1, 1, 1, 1), mode="replicate")
    smooth = (smooth[:, :, :-2] + 2 * smooth[:, :, 1:-1] + smooth[:, :, 2:]) / 4
    smooth = (smooth[..., :-2] + 2 * smooth[..., 1:-1] + smooth[..., 2:]) / 4
    grain = torch.empty_like(images).normal_(generator=generator)
    return (images.lerp(smooth, 2 * blur - 1) + _MOST_NOISE * noise * grain).clamp(0, 1)


def jitter(features: Tensor, generator: torch.Generator, noise: float = _FEATURE_NOISE) -> Tensor:
    return features + torch.empty_like(features).normal_(std=noise, generator=generator)


def mix_up(
    images: Tensor, labels: Tensor, alpha: float, random: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Blend each image of a shuffled batch, and its one-hot label (N×classes), with another."""
    share = torch.from_numpy(random.beta(alpha, alpha, len(images))).to(images)
    each = share.view(-1, *[1] * (images.ndim - 1))
    return images.lerp(images.flip(0), each), labels.lerp(labels.flip(0), share[:, None])
