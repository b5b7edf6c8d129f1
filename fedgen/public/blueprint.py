"""From the public images' form, the settings and any imported models to a bundle's untrained networks."""

import math

import torch

from fedgen.config.public import KEY_STEP
from fedgen.config.settings import Settings
from fedgen.data.images import ImageSet, within
from fedgen.devices import seeded
from fedgen.errors import FedgenError
from fedgen.public.architectures import Autoencoder, TinyAutoencoder, UNet
from fedgen.public.imported import ImportedAutoencoder, ImportedDenoiser
from fedgen.public.networks import Decodes, Manifest, Networks

_TIMESTEPS = 1000
_AUTOENCODER_WIDTH = 32
# Of the grid on which the autoencoder works. Its latents have half of that.
_LONGEST_SIDE = 32
_LARGEST_PATCH = 16
_MOST_DESCRIPTORS = 256
_IMAGES_PER_DESCRIPTOR = 8


def make_blueprint(
    data: ImageSet,
    settings: Settings,
    coder: ImportedAutoencoder | None,
    denoiser: ImportedDenoiser | None,
    decodes: Decodes | None,
) -> tuple[Manifest, Networks]:
    """Without an imported autoencoder, an imported denoiser works on pixels, as does a small decoder."""
    size = within(data.size, settings.pretrain.size) if decodes else data.size
    autoencoder: Autoencoder | None = coder.architecture if coder else None
    patch = 1 if coder or denoiser else max(2, math.ceil(max(size) / _LONGEST_SIDE))
    if patch > _LARGEST_PATCH:
        raise FedgenError(
            f"A bundle's images have at most {_LARGEST_PATCH * _LONGEST_SIDE} pixels a side; lower data.size."
        )
    if patch > 1 and not (decodes and max(size) <= _LONGEST_SIDE):
        autoencoder = _own_autoencoder(data.channels * patch**2, settings.pretrain.latent_channels)
    channels = autoencoder.latent_channels if autoencoder else data.channels * patch**2
    if coder and (coder.architecture.in_channels, coder.architecture.out_channels) != (data.channels,) * 2:
        raise _misfit(settings.pretrain.autoencoder, coder.architecture.in_channels, data.channels, "")
    if denoiser and denoiser.architecture.in_channels != channels:
        remedy = "name the pretrain.autoencoder that it goes with, or "
        raise _misfit(settings.pretrain.denoiser, denoiser.architecture.in_channels, channels, remedy)
    manifest = Manifest(
        decodes=decodes,
        size=size,
        channels=1 if data.channels == 1 else 3,
        entries=len(data),
        classes=data.classes,
        autoencoder=autoencoder,
        patch=patch,
        denoiser=denoiser.architecture
        if denoiser
        else _own_unet(channels, settings.pretrain.channels, decodes),
        prediction=denoiser.prediction if denoiser else "v_prediction",
        timesteps=len(denoiser.signal) if denoiser else _TIMESTEPS,
        key_step=settings.public.key_step or KEY_STEP,
        descriptors=0 if decodes else min(_MOST_DESCRIPTORS, math.ceil(len(data) / _IMAGES_PER_DESCRIPTOR)),
    )
    with seeded(settings.seed):
        networks = Networks(manifest).requires_grad_(False).eval()
    if coder:
        networks.codec.autoencoder.load_state_dict(coder.model.state_dict())
        networks.codec.scale.fill_(1 / coder.model.config.scaling_factor)
        networks.codec.shift.fill_(coder.model.config.shift_factor or 0)
    if denoiser:
        networks.denoiser.unet.load_state_dict(denoiser.model.state_dict())
    else:
        networks.denoiser.unet.conv_out.weight.zero_()
    networks.denoiser.signal.copy_(denoiser.signal if denoiser else _cosine_schedule())
    return manifest, networks


def _misfit(name: str | None, takes: int, given: int, remedy: str) -> FedgenError:
    return FedgenError(
        f"{name} takes {takes} channels, and would get {given}; {remedy}set data.channels to fit."
    )


def _own_autoencoder(channels: int, latent_channels: int) -> TinyAutoencoder:
    return TinyAutoencoder(
        in_channels=channels,
        out_channels=channels,
        latent_channels=latent_channels,
        encoder_block_out_channels=(_AUTOENCODER_WIDTH,) * 2,
        decoder_block_out_channels=(_AUTOENCODER_WIDTH,) * 2,
        num_encoder_blocks=(0, 1),
        num_decoder_blocks=(1, 1),
    )


def _own_unet(channels: int, widths: tuple[int, ...], decodes: Decodes | None) -> UNet:
    blocks: dict[str, object] = {
        "down_block_types": ["DownBlock2D"] * len(widths),
        "up_block_types": ["UpBlock2D"] * len(widths),
    }
    if decodes:
        blocks |= {"add_attention": False, "resnet_time_scale_shift": "scale_shift"}
    return UNet.model_validate(
        {"in_channels": channels, "out_channels": channels, "block_out_channels": widths} | blocks
    )


def _cosine_schedule() -> torch.Tensor:
    from diffusers import DDPMScheduler

    return DDPMScheduler(_TIMESTEPS, beta_schedule="squaredcos_cap_v2").alphas_cumprod
