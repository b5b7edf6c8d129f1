"""Classifier networks. Each maps float images N×C×H×W in [0, 1] to logits N×classes.

BatchNorm is only for sites that train without privacy: synthetic images would give it wrong statistics.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from fedgen.classifier.features import Features
from fedgen.codecs.base import Codec
from fedgen.codecs.encoder import EncoderCodec
from fedgen.codecs.scattering import Scattering, shrinking

# From the height and width after shrinking, the channels and the number of classes.
Layers = Callable[[tuple[int, int], int, int], list[nn.Module]]


class Centre(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return (images - 0.5) * 4


class Standardise(nn.Module):
    """Centres latents, and gives them a mean variance of 1. Whitening would amplify their noise."""

    centre: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("scale", torch.ones(()))

    def fit(self, latents: Tensor) -> None:
        variances, centre = torch.var_mean(latents.float(), 0, correction=0)
        self.centre.copy_(centre)
        self.scale.copy_(variances.mean().sqrt().clamp(min=1e-6))

    def forward(self, latents: Tensor) -> Tensor:
        return (latents - self.centre) / self.scale


class Similarities(nn.Module):
    """Standardised latents, and beside them their Gaussian kernel with each of the `landmarks`."""

    landmarks: Tensor

    def __init__(self, landmarks: Tensor) -> None:
        super().__init__()
        self.register_buffer("landmarks", landmarks)

    def kernel(self, latents: Tensor) -> Tensor:
        norms = latents.square().sum(1, keepdim=True) + self.landmarks.square().sum(1)
        return torch.exp((latents @ self.landmarks.T - norms / 2) / self.landmarks.shape[1])

    def forward(self, latents: Tensor) -> Tensor:
        return torch.cat([latents, self.kernel(latents)], dim=1)


class Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class Ensemble(nn.ModuleList):
    """The mean of the members' probabilities, weighted by `shares`. Without those, the mean of logits."""

    def __init__(self, members: Iterable[nn.Module], shares: Sequence[float] = ()) -> None:
        super().__init__(members)
        self.shares = shares

    def forward(self, images: Tensor) -> Tensor:
        logits = torch.stack([member(images) for member in self], 2)
        if not self.shares:
            return logits.mean(2)
        return (logits.log_softmax(1) + logits.new_tensor(self.shares).log()).logsumexp(2)


def _halve(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]


def _head(inputs: int, hidden: int, classes: int) -> list[nn.Module]:
    return [nn.Flatten(), nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, classes)]


def _positions(size: tuple[int, int], stride: int) -> int:
    return math.prod(math.ceil(side / stride) for side in size)


def _envelopes(size: tuple[int, int], channels: int, classes: int) -> list[nn.Module]:
    features = Features(size, channels)
    return [features, *_on_features(features.size, classes)]


def _on_features(features: int, classes: int) -> list[nn.Module]:
    return [nn.Linear(features, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, classes)]


def _cnn(size: tuple[int, int], channels: int, classes: int) -> list[nn.Module]:
    last = [nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()]
    return [*_halve(channels, 32), *_halve(32, 64), *last, *_head(64 * _positions(size, 4), 128, classes)]


def _resnet(size: tuple[int, int], channels: int, classes: int) -> list[nn.Module]:
    def block(width: int) -> nn.Module:
        first, second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        return Residual(nn.GroupNorm(8, width), first, nn.ReLU(), second)

    stages = [*_halve(channels, 48), block(48), *_halve(48, 96), block(96), *_halve(96, 192), block(192)]
    return [*stages, nn.ReLU(), *_head(192 * _positions(size, 8), 256, classes)]


def _mlp(size: tuple[int, int], channels: int, classes: int) -> list[nn.Module]:
    return [*_head(math.prod(size) * channels, 512, 256), nn.ReLU(), nn.Linear(256, classes)]


def _linear(size: tuple[int, int], channels: int, classes: int) -> list[nn.Module]:
    return [nn.Flatten(), nn.Linear(math.prod(size) * channels, classes)]


def _scattering(size: tuple[int, int], channels: int, classes: int) -> list[nn.Module]:
    return [features := Scattering(size, channels), nn.Linear(features.features, classes)]


def _normalised(layers: list[nn.Module]) -> Iterator[nn.Module]:
    for layer in layers:
        yield layer
        if isinstance(layer, nn.Conv2d):
            yield nn.BatchNorm2d(layer.out_channels)


NETWORKS: dict[str, Layers] = {
    "envelopes": _envelopes,
    "cnn": _cnn,
    "resnet": _resnet,
    "mlp": _mlp,
    "linear": _linear,
    "scattering": _scattering,
}


# The kinds that can read an encoder's latents in place of pixels.
HEADS = ("envelopes", "mlp", "linear")


def make_head(codec: Codec, classes: int, kind: str = "envelopes") -> nn.Sequential:
    """The frozen `codec`, its `Standardise`, and then the layers that read its latents."""
    size = codec.shape[0]
    layers = [nn.Linear(size, classes)] if kind == "linear" else _on_features(size, classes)
    return nn.Sequential(codec, Standardise(size), *layers)


def make_kernel_layers(size: int, landmarks: int, classes: int) -> nn.Sequential:
    """From latents to logits, in a classifier that a site has adapted."""
    similarities = Similarities(torch.zeros(landmarks, size))
    return nn.Sequential(Standardise(size), similarities, nn.Linear(size + landmarks, classes))


def layers_of(head: nn.Module) -> nn.Sequential:
    """Those of a model from `make_head` that learn."""
    return nn.Sequential(*list(head.children())[2:])


def encoder_codec_in(model: nn.Module) -> EncoderCodec | None:
    front = next(model.children(), None)
    return front if isinstance(front, EncoderCodec) else None


def make_network(
    kind: str, size: tuple[int, int], channels: int, classes: int, batch_norm: bool = False
) -> nn.Sequential:
    """The first layer averages large images down to at most 32 pixels a side."""
    shrink, working = shrinking(size)
    layers = NETWORKS[kind](working, channels, classes)
    network = nn.Sequential(shrink, Centre(), *(_normalised(layers) if batch_norm else layers))
    # CPUs convolve fastest with the channels last in memory.
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
