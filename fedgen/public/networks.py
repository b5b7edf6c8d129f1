"""What a bundle is made of: its manifest, and the networks that follow from that."""

import math
from typing import Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from fedgen.classifier.training import outputs
from fedgen.codecs.autoencoder import LearnedCodec
from fedgen.config.base import MAX_CLASSES, Channels, ClassName, Section, Size
from fedgen.config.codec import CodecMethod
from fedgen.data.images import resized
from fedgen.data.spool import Array
from fedgen.diffusion.denoisers import NetworkDenoiser, Prediction
from fedgen.diffusion.networks import through_unet
from fedgen.privacy.clipping.microbatches import fixed_size_parts
from fedgen.privacy.randomness import SecretStream
from fedgen.public.architectures import Autoencoder, UNet
from fedgen.public.conditions import COMPONENTS, Components
from fedgen.public.steering import Describer

KEY_SIZE = 64
_GRID = 8
_WIDTH = 256
_TEMPERATURE = 0.5
_PIXELS_AT_ONCE = 2**15


class Extractor(nn.Sequential):
    def __init__(self, shape: tuple[int, int, int]) -> None:
        channels = shape[0]
        height = min(_GRID, shape[1])
        width = min(_GRID, shape[2])
        super().__init__(
            *(nn.AdaptiveAvgPool2d((height, width)), nn.Flatten()),
            *(nn.Linear(channels * height * width, _WIDTH), nn.SiLU()),
            *(nn.Linear(_WIDTH, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, KEY_SIZE)),
        )

    def forward(self, estimates: Tensor) -> Tensor:
        return functional.normalize(super().forward(estimates))


def contrastive_loss(first: Tensor, second: Tensor) -> Tensor:
    """SimCLR's, for the keys (N×D) of two views of the same N images."""
    keys = torch.cat([first, second])
    likeness = (keys @ keys.T / _TEMPERATURE).fill_diagonal_(-torch.inf)
    return functional.cross_entropy(likeness, torch.arange(len(keys), device=keys.device).roll(len(first)))


class PublicDenoiser(NetworkDenoiser):
    """A decoder's is conditioned on `Components`, and any other on nothing."""

    def __init__(self, manifest: "Manifest") -> None:
        is_normalised = manifest.autoencoder or manifest.decodes
        super().__init__(torch.ones(manifest.timesteps), manifest.prediction, 6.0 if is_normalised else 1.0)
        self.unet: Any = manifest.denoiser.build()
        self.stride = manifest.denoiser.stride
        if manifest.decodes:
            self.unet.class_embedding = nn.Linear(COMPONENTS, self.embedding_size)
            # CPUs convolve fastest with the channels last in memory.
            self.unet.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def embedding_size(self) -> int:
        return self.unet.time_embedding.linear_2.out_features

    def forward(self, scaled: Tensor, timesteps: Tensor, condition: Tensor | None) -> Tensor:
        return through_unet(self.unet, self.stride, scaled, timesteps, condition)

    def estimate(self, clean: Tensor, noise: Tensor, share: float) -> Tensor:
        """What one step recovers of the `clean` latents, from this `share` of the way to pure noise."""
        sigma = self.sigma_at(share)
        return self.denoise(clean + sigma * noise, sigma.expand(len(clean)), None).clamp(
            -self.bound, self.bound
        )


FORMAT = 2


class Decodes(Section):
    """The features from which a decoder draws pictures, and what a data card calls its origins.

    The encoder saw the images at the size that they were `read_at`, and the base's marks are of that size.
    """

    codec: CodecMethod
    read_at: Size
    encoder: str = Field(max_length=200)
    source: str = Field(max_length=200)


class Manifest(Section):
    """Without an `autoencoder`, latents are pixels. It takes each `patch`×`patch` square as channels.

    A bundle that `decodes` is a decoder. Its keys are an encoder's features, and it has no descriptors.
    """

    format: Literal[1, 2] = 2
    decodes: Decodes | None = None
    size: Size
    channels: Channels
    entries: int = Field(ge=1, le=10_000_000)
    classes: tuple[ClassName, ...] = Field(max_length=MAX_CLASSES)
    autoencoder: Autoencoder | None
    patch: int = Field(ge=1, le=256)
    denoiser: UNet
    prediction: Prediction
    timesteps: int = Field(ge=10, le=10_000)
    key_step: float = Field(gt=0, le=1)
    descriptors: int = Field(ge=0, le=2048)

    @model_validator(mode="after")
    def _can_steer(self) -> Self:
        if not (self.descriptors or self.decodes):
            raise ValueError("only a decoder has no descriptors")
        return self

    @property
    def stride(self) -> int:
        return self.patch * (self.autoencoder.stride if self.autoencoder else 1)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of one latent."""
        height, width = (math.ceil(side / self.stride) for side in self.size)
        return self.denoiser.in_channels, height, width

    def activations(self) -> int:
        """About the most values that one layer holds for one image."""
        grid = self.shape[1:]
        coder = self.autoencoder
        unet = self.denoiser
        denoising = math.prod(side + 2 * unet.stride for side in grid) * max(unet.width, unet.in_channels)
        padded = math.prod(grid) * (coder.stride if coder else 1) ** 2
        widths = (coder.width, coder.in_channels, coder.out_channels, coder.latent_channels) if coder else ()
        return max(denoising, padded * max(self.channels * self.patch**2, *widths, 0))

    def base_shapes(self) -> dict[str, tuple[int, ...]]:
        key_size = self.decodes.codec.features if self.decodes else KEY_SIZE
        columns = {"latents": self.shape, "keys": (key_size,), "descriptors": (self.descriptors,)}
        return {name: (self.entries, *rest) for name, rest in (columns | {"labels": (), "marks": ()}).items()}


class Networks(nn.Module):
    def __init__(self, manifest: Manifest) -> None:
        super().__init__()
        coder = manifest.autoencoder.build() if manifest.autoencoder else None
        self.codec = LearnedCodec(
            coder, manifest.patch, manifest.stride, manifest.size, manifest.channels, manifest.shape
        )
        self.denoiser = PublicDenoiser(manifest)
        if manifest.decodes:
            self.components = Components(manifest.decodes.codec.features)
        else:
            self.extractor = Extractor(manifest.shape)
            self.describer = Describer(manifest.size, manifest.channels, manifest.descriptors)


def seated_outputs(
    network: nn.Module,
    images: Array,
    size: tuple[int, int],
    shape: tuple[int, ...],
    device: torch.device,
    stream: SecretStream,
) -> Tensor:
    """The outputs (N×`shape`) for private images, at the `size` that the network takes.

    Each is put at a random position in its batch, because the weights may be crafted.
    """
    found = torch.empty(len(images), *shape)
    positions = max(1, _PIXELS_AT_ONCE // math.prod(size))
    for part, taken in fixed_size_parts(torch.arange(len(images)), positions, stream):
        found[part[taken]] = outputs(network, resized(images[part.numpy()], size), device)[taken]
    return found


def network_shapes(manifest: Manifest) -> dict[str, tuple[int, ...]]:
    """Found without allocating."""
    with torch.device("meta"):
        return {name: tuple(value.shape) for name, value in Networks(manifest).state_dict().items()}
