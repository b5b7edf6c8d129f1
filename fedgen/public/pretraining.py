"""Training a bundle's networks on public images, and building its knowledge base."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedgen.codecs.autoencoder import LearnedCodec
from fedgen.codecs.base import as_input
from fedgen.config.settings import Settings
from fedgen.data.images import ImageSet, resized
from fedgen.diffusion.process import losses
from fedgen.progress import Progress, Step
from fedgen.public.bundle import Base, marks_of
from fedgen.public.networks import Manifest, Networks, PublicDenoiser, contrastive_loss
from fedgen.public.rapid import keys_of, rows_at_once
from fedgen.public.training import Fitter, Loss

# Noise on the latents, beside their spread, so that the decoder bears with a generator's errors.
_LATENT_NOISE = 0.1
# Likewise on a decoder's components: a prior's samples are not quite the features of any image.
_CONDITION_NOISE = 0.25
_AUTOENCODER_BATCH = 32
_DENOISER_BATCH = 128
_DENOISER_STEPS = 1200
_DECODER_BATCH = 64
_DECODER_STEPS = 3000
_EXTRACTOR_BATCH = 256
_IMAGES_FOR_EXTRACTOR = 8192
_IMAGES_FOR_SCALE = 4096
_VIEWS = 3


def denoiser_steps(settings: Settings) -> int:
    return settings.pretrain.denoiser_steps or (
        _DECODER_STEPS if settings.codec.is_encoder else _DENOISER_STEPS
    )


def pretrain(
    networks: Networks, manifest: Manifest, data: ImageSet, settings: Settings, fitter: Fitter
) -> Base:
    """Train, in place, the networks that were not imported. A decoder's `data` has its features."""
    recipe = settings.pretrain
    pictures = replace(data, images=resized(data.images, manifest.size))
    if manifest.autoencoder and not recipe.autoencoder:
        _fit_autoencoder(networks.codec, pictures, recipe.autoencoder_steps, fitter)
    if not recipe.denoiser:
        _normalise(networks.codec, pictures, fitter.seed)
    latents = fitter.checkpoint.once(
        "latents", lambda: {"all": _encode(networks.codec, pictures, fitter.progress)}
    )["all"]
    if data.features:
        keys = functional.normalize(torch.tensor(data.features.values).float())
        _fit_decoder(networks, latents, keys, denoiser_steps(settings), fitter)
        return Base(
            latents, keys, torch.empty(len(keys), 0), torch.tensor(data.labels), marks_of(data.images)
        )
    if not recipe.denoiser:
        loss = _denoising_loss(networks.denoiser, latents, None, _DENOISER_BATCH)
        fitter.fit("denoiser", networks.denoiser, loss, denoiser_steps(settings), 3e-3)
    _fit_extractor(networks, latents, manifest.key_step, recipe.extractor_steps, fitter)
    return knowledge_base(networks, data, latents, manifest.key_step, fitter.seed, fitter.progress)


def _some(total: int, count: int, chance: torch.Generator) -> Tensor:
    return torch.randperm(total, generator=chance)[:count]


def _noise_like(values: Tensor, chance: torch.Generator) -> Tensor:
    return torch.randn(values.shape, generator=chance).to(values)


def _fit_autoencoder(codec: LearnedCodec, data: ImageSet, steps: int, fitter: Fitter) -> None:
    def loss(chance: torch.Generator) -> Tensor:
        pixels = as_input(
            data.images[_some(len(data), _AUTOENCODER_BATCH, chance).numpy()], codec.scale.device
        )
        latents = codec(pixels)
        spread = (latents.var((0, 2, 3), keepdim=True, correction=0) + 1e-8).sqrt()
        error = codec.pixels(latents + _LATENT_NOISE * spread * _noise_like(latents, chance)) - pixels
        return (error.square() + 1e-3).sqrt().mean()

    for layer in codec.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    fitter.fit("autoencoder", codec.autoencoder, loss, steps, 4e-3)


def _normalise(codec: LearnedCodec, data: ImageSet, seed: int) -> None:
    chosen = np.random.default_rng(seed).permutation(len(data))[:_IMAGES_FOR_SCALE]
    spread, mean = torch.std_mean(codec.encode(data.images[chosen]).to(codec.scale), (0, 2, 3), correction=0)
    codec.shift += codec.scale * mean[:, None, None]
    codec.scale *= spread.clamp(min=1e-4)[:, None, None]


def _encode(codec: LearnedCodec, data: ImageSet, progress: Progress) -> Tensor:
    parts = []
    size = 8 * codec.at_once
    for start in range(0, len(data), size):
        parts.append(codec.encode(data.images[start : start + size]))
        progress(Step("Encoding the images", min(start + size, len(data)), len(data)))
    return torch.cat(parts)


def _denoising_loss(denoiser: PublicDenoiser, latents: Tensor, conditions: Tensor | None, batch: int) -> Loss:
    def loss(chance: torch.Generator) -> Tensor:
        rows = _some(len(latents), batch, chance)
        clean = latents[rows].to(denoiser.signal)
        timesteps = torch.randint(len(denoiser.signal), (len(clean),), generator=chance).to(clean.device)
        condition = None
        if conditions is not None:
            condition = conditions[rows] + _CONDITION_NOISE * _noise_like(conditions[rows], chance)
        return losses(
            denoiser, clean, _noise_like(clean, chance), denoiser.sigmas[timesteps], condition
        ).mean()

    return loss


def _fit_decoder(networks: Networks, latents: Tensor, keys: Tensor, steps: int, fitter: Fitter) -> None:
    denoiser = networks.denoiser
    networks.components.fit(keys)
    loss = _denoising_loss(denoiser, latents, networks.components(keys.to(denoiser.signal)), _DECODER_BATCH)
    weights = denoiser.unet.named_parameters()
    hidden = [one for name, one in weights if one.ndim > 1 and not name.startswith(("conv_in", "conv_out"))]
    fitter.fit("decoder", denoiser, loss, steps, 4e-3, hidden)


def _fit_extractor(networks: Networks, latents: Tensor, key_step: float, steps: int, fitter: Fitter) -> None:
    """A view of an image is the denoiser's estimate of it from step k. A few are made once, and paired up."""
    denoiser = networks.denoiser

    def estimate() -> dict[str, Tensor]:
        chance = torch.Generator().manual_seed(fitter.seed)
        found = []
        rows = _some(len(latents), _IMAGES_FOR_EXTRACTOR, chance).repeat(_VIEWS)
        for done, part in enumerate(parts := rows.split(rows_at_once(latents.shape)), 1):
            clean = latents[part].to(denoiser.signal)
            found.append(denoiser.estimate(clean, _noise_like(clean, chance), key_step))
            fitter.progress(Step("Making the extractor's views", done, len(parts)))
        return {"all": torch.cat(found).unflatten(0, (_VIEWS, -1))}

    views = fitter.checkpoint.once("views", estimate)["all"].to(denoiser.signal)

    def loss(chance: torch.Generator) -> Tensor:
        images = _some(views.shape[1], _EXTRACTOR_BATCH, chance)
        return contrastive_loss(
            *(networks.extractor(views[view, images]) for view in _some(_VIEWS, 2, chance))
        )

    fitter.fit("extractor", networks.extractor, loss, steps, 2e-3)


def knowledge_base(
    networks: Networks, data: ImageSet, latents: Tensor, key_step: float, seed: int, progress: Progress
) -> Base:
    chance = torch.Generator().manual_seed(seed)
    keys = []
    for done, part in enumerate(parts := latents.split(rows_at_once(latents.shape))):
        progress(Step("Building the knowledge base", done, len(parts)))
        clean = part.to(networks.denoiser.signal)
        keys.append(keys_of(networks, clean, _noise_like(clean, chance), key_step).cpu())
    descriptors = networks.describer.fit(data.images)
    progress(Step("Building the knowledge base", len(parts), len(parts)))
    return Base(latents, torch.cat(keys), descriptors, torch.tensor(data.labels), marks_of(data.images))
