"""What every codec offers. Diffusion, filtering and classifiers know latents only through this."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedgen.config.codec import CodecMethod
from fedgen.data.images import ImageSet
from fedgen.data.spool import Array

_PIXELS_AT_ONCE = 2**16


def as_input(images: NDArray[np.uint8], device: torch.device) -> Tensor:
    """uint8 N×H×W×C to float N×C×H×W in [0, 1], in the plain layout that any module can `view`."""
    pixels = torch.tensor(images, device=device).permute(0, 3, 1, 2)
    return pixels.clone(memory_format=torch.contiguous_format) / 255


def as_images(pixels: Tensor) -> NDArray[np.uint8]:
    """The inverse of `as_input`."""
    return (pixels.nan_to_num() * 255).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).cpu().numpy()


class Codec(nn.Module):
    """A call encodes pixels (N×C×H×W in [0, 1]) and exports to ONNX, so it can be a classifier's front.

    A latent has this `shape`. Two codecs with one `fingerprint` give the same latents. They are `separable`
    if a few records' mean tells a class from the others, as in a pretrained encoder's features.
    """

    separable = False
    # Every value of a latent lies within about plus or minus this.
    bound = math.inf

    def __init__(self, size: tuple[int, int], channels: int, shape: tuple[int, ...], fingerprint: str):
        super().__init__()
        self.size = size
        self.channels = channels
        self.shape = shape
        self.fingerprint = fingerprint
        self.register_buffer("place", torch.empty(0), persistent=False)
        self.at_once = max(1, _PIXELS_AT_ONCE // math.prod(size))

    @classmethod
    def of(cls, settings: CodecMethod, size: tuple[int, int], channels: int, coefficients: int) -> Self:
        """For a kind in `config.codec.CODECS`. `coefficients` is the setting `prior.dimensions`."""
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return self.get_buffer("place").device

    def pixels(self, latents: Tensor) -> Tensor:
        """The inverse of a call, as far as there is one."""
        raise NotImplementedError

    @torch.no_grad()
    def encode(self, images: Array) -> Tensor:
        """N×H×W×C to float32 latents on the CPU."""
        latents = torch.empty(len(images), *self.shape)
        for start in range(0, len(images), self.at_once):
            part = slice(start, start + self.at_once)
            latents[part] = self(as_input(images[part], self.device))
        return latents

    def latents_of(self, data: ImageSet) -> Tensor:
        return self.encode(data.images)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> NDArray[np.uint8]:
        images = np.empty((len(latents), *self.size, self.channels), dtype=np.uint8)
        for start in range(0, len(latents), self.at_once):
            part = slice(start, start + self.at_once)
            images[part] = as_images(self.pixels(latents[part].to(self.device, torch.float32)))
        return images

    @property
    def picture_codec(self) -> "Codec":
        """The codec of what `render` gives. Its `pixels` is quick, and leaves nothing to chance."""
        return self

    def render(self, latents: Tensor, generator: torch.Generator) -> Tensor:
        """The slow part of decoding, which makes up whatever detail the latents leave open."""
        return latents

    def as_planes(self, latents: Tensor, planes: "Codec") -> Tensor:
        """In a job's `planes`, as far as they fix those. Fourier Magnitude Filtering reads these."""
        return planes.encode(self.decode(latents))


class VectorCodec(Codec):
    """A codec whose latents are vectors that a Gaussian mixture can model and a classifier can read.

    Their entries are nearly uncorrelated, and no latent's norm is much above `longest`.
    """

    longest: float

    @property
    def groups(self) -> Tensor:
        """A number for each entry. Those with one number have about one variance."""
        return torch.zeros(self.shape, dtype=torch.long)

    @property
    def spread(self) -> Tensor:
        """Each entry's usual standard deviation over a set of images. It is public, and may be rough."""
        return torch.ones(self.shape)


def recoded(latents: Tensor, source: Codec, target: Codec, generator: torch.Generator) -> Tensor:
    """The `target`'s latents for the pictures of the `source`'s, on the device of those."""
    if source.fingerprint == target.fingerprint:
        return latents
    rendered = source.render(latents, generator)
    if source.picture_codec.fingerprint == target.fingerprint:
        return rendered
    return target.encode(source.picture_codec.decode(rendered)).to(latents.device)


# A codec's `render`, or a better one.
Render = Callable[[Tensor, torch.Generator], Tensor]


@dataclass(frozen=True, eq=False)
class Decoded:
    """Stands for an array of images, and decodes those that are asked for."""

    codec: Codec
    latents: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.latents), *self.codec.size, self.codec.channels

    def __len__(self) -> int:
        return len(self.latents)

    def __getitem__(self, indices: NDArray[np.int64] | slice) -> NDArray[np.uint8]:
        return self.codec.decode(self.latents[indices])


Images = Array | Decoded
