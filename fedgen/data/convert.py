"""Bringing images to a stated size and number of channels. No image's result depends on another image."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedgen.data.images import ImageSet
from fedgen.errors import FedgenError
from fedgen.progress import Progress, Step, silent

_IMAGES_PER_STEP = 1000


def to_picture(pixels: NDArray[np.uint8]) -> Image.Image:
    """`pixels` is H×W×C."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def fit(picture: Image.Image, size: tuple[int, int], channels: int) -> NDArray[np.uint8]:
    """One picture as H×W×C, stretched to `size` (height, width) with antialiasing."""
    height, width = size
    fitted = picture.convert("L" if channels == 1 else "RGB").resize(
        (width, height), Image.Resampling.BICUBIC
    )
    return np.asarray(fitted).reshape(height, width, channels)


def convert(
    images: ImageSet,
    size: tuple[int, int],
    channels: int,
    progress: Progress = silent,
    task: str = "Converting images",
) -> ImageSet:
    if (images.size, images.channels) == (size, channels):
        return images
    try:
        converted = np.empty((len(images), *size, channels), np.uint8)
    except MemoryError as error:
        raise FedgenError(
            f"{len(images):,} images of {size[0]}×{size[1]} pixels do not fit in memory; lower data.size."
        ) from error
    for done, pixels in enumerate(images.images, start=1):
        converted[done - 1] = fit(to_picture(pixels), size, channels)
        if done % _IMAGES_PER_STEP == 0 or done == len(images):
            progress(Step(task, done, len(images)))
    return replace(images, images=converted)
