"""A network that cleans up rendered descriptions. It is a part of decoding, and changes no latent.

It learns from a site's images: each is described, the description is noised and rendered, and the network
restores the image from that.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgen.codecs.descriptions import ROUNDS, Descriptions
from fedgen.codecs.envelopes import ANGLES, SCALES
from fedgen.codecs.planes import mix_channels
from fedgen.privacy.randomness import SecretStream

# The noise on the lowest coefficients, for 28×28 planes in about [−1, 1].
_NOISE = 0.9
_SIDE = 28
_ENVELOPE_NOISE = 0.15
# The network's input for the level of noise, which never varies.
_LEVEL = 0.5
# The network takes the place of the last rounds of rendering.
_ROUNDS_BEFORE = 3
# Left to itself the network smooths away what tells classes apart. So it may make a pixel black or white,
# but otherwise change it by only so much.
_SATURATED = 0.95
_MOST_CHANGE = 0.1
_PIXELS_IN_CACHE = 2**15


def restorer_inputs(channels: int) -> int:
    """The rough planes, and the envelope at each scale."""
    return channels + SCALES


@dataclass(frozen=True, eq=False)
class Restorer:
    codec: Descriptions
    network: nn.Module

    def restored(self, rough: Tensor, labels: Tensor, envelopes: Tensor) -> Tensor:
        """The estimate of the clean planes (N×C×H×W), which have about these `envelopes`."""
        by_scale = envelopes[:, : SCALES * ANGLES].unflatten(1, (SCALES, ANGLES)).mean(2)
        inputs = torch.cat([rough, self.codec.envelopes.spread(by_scale)], 1)
        level = rough.new_full((len(rough),), _LEVEL)
        # Overshooting is free, so a flat black or white background is easy to learn.
        return self.codec.planes.within_range(rough + self.network(inputs, level, labels))

    def losses(self, planes: Tensor, labels: Tensor, stream: SecretStream) -> Tensor:
        """Each record's mean absolute error (N)."""
        codec = self.codec
        sigma = _NOISE * codec.weight * math.sqrt(planes.shape[2] * planes.shape[3]) / _SIDE
        spread = sigma * (1 + torch.arange(codec.coefficients).to(planes) / 30) ** -0.2
        spread = functional.pad(spread, (codec.envelope_size, 0), value=_ENVELOPE_NOISE)
        latents = codec.describe(planes) + spread * stream.normal(len(planes), len(spread)).to(planes)
        noisy, envelopes = codec.parts(latents, stream.normal)
        rough = codec.impose(noisy, envelopes, 1)
        return (self.restored(rough, labels, envelopes) - planes).abs().mean((1, 2, 3))

    @torch.no_grad()
    def render(self, latents: Tensor, generator: torch.Generator, *, label: int, share: float) -> Tensor:
        """As the codec's own, with a random `share` of the pictures taken through the network."""
        planes, envelopes = self.codec.parts(latents, partial(torch.randn, generator=generator))
        planes = self.codec.impose(planes, envelopes, _ROUNDS_BEFORE)
        chosen = torch.rand(len(latents), generator=generator) < share
        if not chosen.all():
            planes[~chosen] = self.codec.impose(planes[~chosen], envelopes[~chosen], ROUNDS - _ROUNDS_BEFORE)
        at_once = len(planes) if planes.is_cuda else max(1, _PIXELS_IN_CACHE // planes[0, 0].numel())
        for part in filter(len, chosen.nonzero().flatten().split(at_once)):
            labels = torch.full((len(part),), label, device=planes.device)
            restored = self.restored(planes[part], labels, envelopes[part])
            planes[part] = self._within_bounds(restored, planes[part])
        return planes

    def _within_bounds(self, restored: Tensor, rendered: Tensor) -> Tensor:
        colours = self.codec.planes.colours
        new = mix_channels(colours.T, restored)
        old = mix_channels(colours.T, rendered)
        bounded = new.clamp(old - _MOST_CHANGE, old + _MOST_CHANGE)
        return mix_channels(colours, torch.where(new.abs() > _SATURATED, new, bounded))
