"""Sample quality: equal, seeded draws of real and synthetic images, encoded and compared."""

import hashlib
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from fedgen import files
from fedgen.data.images import ImageSet
from fedgen.errors import FedgenError
from fedgen.progress import Progress, silent
from fedgen.quality.distances import NEIGHBOURS, coverage, frechet_distance
from fedgen.quality.encoders import Encoder


class Scores(BaseModel):
    """`samples` images of each set were encoded at `size` pixels.

    `class_frechet` is the mean over the `classes` that have two images or more in both draws.
    """

    model_config = ConfigDict(frozen=True)

    encoder: str
    size: int
    samples: int
    classes: int
    frechet: float
    class_frechet: float | None
    coverage: float
    private: Literal[False] = False


def sample_quality(
    real: ImageSet,
    synthetic: ImageSet,
    encoder: Encoder,
    *,
    samples: int = 2000,
    cache: Path | None = None,
    progress: Progress = silent,
) -> Scores:
    """Compare at most `samples` images of each set. The folder `cache` keeps the real images' features."""
    if real.classes != synthetic.classes:
        raise FedgenError("The real and synthetic images have different classes; compare like with like.")
    count = min(samples, len(real), len(synthetic))
    if count <= NEIGHBOURS:
        raise FedgenError(
            f"Sample quality cannot use {count} images; give more than {NEIGHBOURS} of each kind."
        )
    real, synthetic = (
        images.subset(np.random.default_rng(0).permutation(len(images))[:count])
        for images in (real, synthetic)
    )
    theirs, ours = _cached(real, encoder, cache, progress), encoder.features(synthetic.images, progress)
    by_class = [
        frechet_distance(theirs[real.labels == label][:size], ours[synthetic.labels == label][:size])
        for label, size in enumerate(np.minimum(real.counts(), synthetic.counts()))
        if size >= 2
    ]
    return Scores(
        encoder=encoder.name,
        size=encoder.size,
        samples=count,
        classes=len(by_class),
        frechet=frechet_distance(theirs, ours),
        class_frechet=fmean(by_class) if by_class else None,
        coverage=coverage(theirs, ours),
    )


def _cached(
    images: ImageSet, encoder: Encoder, cache: Path | None, progress: Progress
) -> NDArray[np.float32]:
    if cache is None:
        return encoder.features(images.images, progress)
    key = hashlib.sha256(f"1 {encoder.fingerprint} {images.fingerprint()}".encode()).hexdigest()
    path = cache / f"{key[:32]}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.load(path)
    features = encoder.features(images.images, progress)
    with files.atomic(path, owner_only=True) as file:
        np.save(file, features)
    return features
