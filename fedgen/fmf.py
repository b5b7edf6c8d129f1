"""Fourier Magnitude Filtering: drop the samples whose spectrum is least like that of the site's images."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedgen.config.feddiff import FmfSettings
from fedgen.diffusion import moments
from fedgen.privacy.records import Records

_FLOOR = 0.1
# The magnitude of rounding to 8 bits.
_QUANTISATION = 0.002
# The usual logarithm of brightness in the lowest octave, and how much lower those of colours are.
# All fall by about 1 an octave.
_USUAL = 1.5
_COLOUR = 1.5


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


def band_count(shape: tuple[int, ...]) -> int:
    return shape[0] * (int(_octaves(shape).max()) + 1)


def bands(found: Tensor, shape: tuple[int, ...]) -> Tensor:
    """From the `magnitudes` of planes of this `shape`, the logarithm of each plane's mean in each octave.

    They are measured from a photograph's usual ones, which is public, so that a small clip norm will do.
    """
    means = moments.group_means(found.view(len(found), shape[0], math.prod(shape[1:])), _octaves(shape))
    usual = _USUAL - torch.arange(means.shape[2]) - _COLOUR * (torch.arange(shape[0]) > 0)[:, None]
    return ((means + _QUANTISATION).log() - usual).flatten(1)


def _octaves(shape: tuple[int, ...]) -> Tensor:
    down, across = (torch.fft.fftfreq(side, 1 / side) for side in shape[1:])
    return torch.hypot(down[:, None], across).clamp(min=1).log2().long().flatten()


def verdicts(
    parts: Sequence[Tensor | None], count: int, settings: FmfSettings, generator: torch.Generator
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """The scores of so many samples, and those that are kept. If no part has scores, all are kept."""
    scores = torch.rand(count, generator=generator).double().numpy()
    found = [part for part in parts if part is not None]
    if found and settings.score != "random":
        scores = torch.cat(found).double().numpy()
    return scores, keep(scores, settings.drop if found else 0)


def keep(scores: NDArray[np.floating], drop: float) -> NDArray[np.bool_]:
    """Mark all but the share `drop` with the highest scores."""
    kept = np.ones(len(scores), dtype=bool)
    kept[np.argsort(-scores, kind="stable")[: min(round(drop * len(scores)), len(scores) - 1)]] = False
    return kept
