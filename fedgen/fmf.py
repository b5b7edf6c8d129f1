"""Fourier Magnitude Filtering: drop the samples whose spectrum is least like that of the site's images."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgen.diffusion import moments
from fedgen.privacy.records import Records

_FLOOR = 0.1


def magnitudes(latents: Tensor) -> Tensor:
    """|FFT2| of N×C×H×W, as N×D. The transform is orthonormal, so each row keeps its latent's norm."""
    if not len(latents):
        return latents.flatten(1)
    return torch.fft.fft2(latents, norm="ortho").abs().flatten(1)


def mean_magnitudes(records: Records, count: float, values: int) -> Tensor:
    """The site's half: the private mean (D) over one class's latents, each of `values` = D numbers."""
    spectra = records.map(magnitudes, values)
    radius = moments.typical_norm(spectra, count, 2 * math.sqrt(values), 0.05)
    return (spectra.sum(1.25 * radius, 0.95) / count).clamp(min=0).float()


def mirrored_mean(reference: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Opposite frequencies have one magnitude and independent noise, so their mean (D) is more exact."""
    planes = reference.view(shape)
    return (planes + planes.flip(-2, -1).roll((1, 1), (-2, -1))).flatten() / 2


def distances(latents: Tensor, reference: Tensor, *, shortfall: bool) -> Tensor:
    """The server's half: each sample's L2 distance (N) from the site's mean magnitudes for its class.

    With `shortfall` it is between logarithms, and counts only where the sample has less. Otherwise the lowest
    frequencies decide, and the large, bright and patterned samples go first, which a classifier needs.
    """
    reference = mirrored_mean(reference, latents.shape[1:])
    if shortfall:
        ratios = (magnitudes(latents) + _FLOOR) / (reference.clamp(min=0) + _FLOOR)
        return ratios.log().clamp(max=0).norm(dim=1)
    return (magnitudes(latents) - reference).norm(dim=1)


def keep(scores: NDArray[np.floating], drop: float) -> NDArray[np.bool_]:
    """Mark all but the share `drop` with the highest scores."""
    kept = np.ones(len(scores), dtype=bool)
    kept[np.argsort(-scores, kind="stable")[: min(round(drop * len(scores)), len(scores) - 1)]] = False
    return kept
