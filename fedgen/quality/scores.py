"""Sample quality: equal, seeded draws of real and synthetic images, encoded and compared."""

from statistics import fmean
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict

from fedgen.data.images import ImageSet
from fedgen.encoders.features import features
from fedgen.encoders.model import Encoder
from fedgen.errors import FedgenError
from fedgen.progress import Progress, silent
from fedgen.quality.distances import NEIGHBOURS, coverage, frechet_distance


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
    device: torch.device | str = "cpu",
    progress: Progress = silent,
) -> Scores:
    """Compare at most `samples` images of each set."""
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
    # In float32 on every machine, so that the figures compare.
    theirs, ours = (
        features(encoder, one.images, torch.device(device), progress, precision=torch.float32).astype(float)
        for one in (real, synthetic)
    )
    if not (np.isfinite(theirs).all() and np.isfinite(ours).all()):
        raise FedgenError("The features hold NaN or infinity; use another encoder.")
    by_class = [
        frechet_distance(theirs[real.labels == label][:size], ours[synthetic.labels == label][:size])
        for label, size in enumerate(np.minimum(real.counts(), synthetic.counts()))
        if size >= 2
    ]
    return Scores(
        encoder=encoder.weights.name,
        size=encoder.resolution,
        samples=count,
        classes=len(by_class),
        frechet=frechet_distance(theirs, ours),
        class_frechet=fmean(by_class) if by_class else None,
        coverage=coverage(theirs, ours),
    )
