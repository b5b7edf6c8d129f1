"""The codec `encoder`: a pretrained encoder's features, and then a small picture."""

import math
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedgen.codecs.base import Codec, VectorCodec
from fedgen.codecs.descriptions import Descriptions
from fedgen.codecs.planes import Planes
from fedgen.config.codec import CodecMethod
from fedgen.config.settings import Job
from fedgen.data.images import ImageSet
from fedgen.data.spool import Array
from fedgen.encoders.features import features
from fedgen.encoders.model import Encoder
from fedgen.errors import FedgenError
from fedgen.progress import Progress, silent

# The usual distance of a unit vector of features from the mean of its data set.
_RADIUS = 0.6
# Where the picture has half of the latent, it has so many envelopes and as many coefficients.
_ENTRIES, _FEWEST_ENTRIES = 192, 4


class Picture(Codec):
    """Of a description, the widest `entries` of the envelopes and as many coefficients, half-way to white.

    Over a usual set of images their variances add up to 1.
    """

    kept: Tensor
    scales: Tensor

    def __init__(self, planes: Planes, entries: int) -> None:
        with torch.device("cpu"):  # a stored classifier is first built without memory, where nothing sorts
            usual = Descriptions(Planes(CodecMethod(), (32, 32), planes.channels), entries)
            spread = usual.spread
            first = usual.envelope_size
        whole = Descriptions(planes, entries)
        widest = spread[:first].argsort(descending=True, stable=True)[:entries]
        kept = torch.cat([widest, torch.arange(first, min(len(spread), *whole.shape), device="cpu")])
        super().__init__(
            planes.size, planes.channels, (len(kept),), f"{len(kept)} of the {whole.fingerprint}"
        )
        self.whole = whole
        self.at_once = whole.at_once
        self.register_buffer("kept", kept, persistent=False)
        self.register_buffer("scales", (spread[kept] * spread[kept].sum()).sqrt(), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.whole(pixels)[:, self.kept] / self.scales

    def description(self, latents: Tensor) -> Tensor:
        return latents.new_zeros(len(latents), *self.whole.shape).index_copy(
            1, self.kept, latents * self.scales
        )


class EncoderCodec(VectorCodec):
    """The features are scaled to one length, at which each varies by about 1. Only the picture is decoded.

    The picture has the share `settings.pictures` of the variance. Only a call, or `encode`, needs the
    `encoder` itself: a site's images come with their features.
    """

    separable = True

    def __init__(self, settings: CodecMethod, size: tuple[int, int], channels: int) -> None:
        planes = Planes(settings, size, channels)
        odds = settings.pictures / (1 - settings.pictures)
        picture = Picture(planes, max(_FEWEST_ENTRIES, round(odds * _ENTRIES))) if odds else None
        beside = f", and {settings.pictures:g} for {picture.fingerprint}" if picture else ""
        shape = (settings.features + (picture.shape[0] if picture else 0),)
        super().__init__(size, channels, shape, settings.encoding + beside)
        self.settings = settings
        self.planes = planes
        self.picture = picture
        self.encoder: Encoder | None = None
        self._length = math.sqrt(settings.features) / _RADIUS
        self._weight = math.sqrt(odds * settings.features)
        self.longest = math.hypot(self._length, 1.5 * self._weight)

    @classmethod
    def of(cls, settings: CodecMethod, size: tuple[int, int], channels: int, coefficients: int) -> Self:
        return cls(settings, size, channels)

    def forward(self, pixels: Tensor) -> Tensor:
        return self._joined(self._encoder()(pixels), self.picture(pixels) if self.picture else None)

    def encode(self, images: Array, progress: Progress = silent) -> Tensor:
        return self.beside(features(self._encoder(), images, self.device, progress), images)

    def latents_of(self, data: ImageSet) -> Tensor:
        return self.beside(data.features.values, data.images) if data.features else self.encode(data.images)

    def beside(self, values: NDArray[np.float16], images: Array) -> Tensor:
        return self._joined(
            torch.tensor(values).float(), self.picture.encode(images) if self.picture else None
        )

    def _joined(self, values: Tensor, pictures: Tensor | None) -> Tensor:
        scaled = self._length * functional.normalize(values)
        return scaled if pictures is None else torch.cat([scaled, self._weight * pictures], dim=1)

    def features_in(self, latents: Tensor) -> Tensor:
        """Without the picture, and at the scale of unit vectors."""
        return latents[:, : self.settings.features] / self._length

    def _encoder(self) -> Encoder:
        if self.encoder is None:
            raise RuntimeError("This codec was not given its encoder.")
        return self.encoder

    def pixels(self, latents: Tensor) -> Tensor:
        return self.planes.pixels(self.as_planes(latents, self.planes))

    @property
    def picture_codec(self) -> Codec:
        return self.planes

    def render(self, latents: Tensor, generator: torch.Generator) -> Tensor:
        """From the coefficients alone. So few envelopes would only add speckle."""
        return self.as_planes(latents, self.planes)

    def as_planes(self, latents: Tensor, planes: Codec) -> Tensor:
        if self.picture is None:
            raise FedgenError("With codec.pictures=0 a latent holds no picture; raise that setting.")
        descriptions = self.picture.description(latents[:, self.settings.features :] / self._weight)
        return self.picture.whole.as_planes(descriptions, planes)


def encoder_codec_of(job: Job, *, pictures: bool = True) -> EncoderCodec:
    settings = job.codec if pictures else job.codec.model_copy(update={"pictures": 0})
    return EncoderCodec(settings, job.size, job.channels)
