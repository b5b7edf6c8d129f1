"""The settings for public data: making a bundle, and using one."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fedgen.config.base import Section, Width, listed
from fedgen.config.data import Location

PREFIX = "sha256:"
KEY_STEP = 0.8


def is_bundle_name(text: str) -> bool:
    return re.fullmatch(PREFIX + "[0-9a-f]{64}", text) is not None


class PublicMethod(Section):
    """What a site is told. In a job, `bundle` is a name, and never a path."""

    bundle: Location | None = None
    """A bundle's folder or file, or the hash of one that this machine has used."""
    retrieval: bool = True
    """Start from public images: by RAPID for the bundle's U-Net, else as the prior labels them. With `false`,
    a decoder starts from noise."""
    steer: bool = True
    """Where a bundle's U-Net is the denoiser, spend 25% of the budget on steering each class's retrieval."""
    tune: Literal["none", "moments", "adapters", "attention", "all"] = "none"
    """What a site trains in the bundle's U-Net, besides a class embedding. `none` spends nothing on it.
    `moments` corrects a decoder in closed form, for 15% of the budget."""
    rank: int = Field(default=4, ge=1, le=256)
    """Of the adapters."""
    key_step: float | None = Field(default=None, gt=0, le=1)
    """RAPID's k/T, which `fedgen pretrain` fixes: 0.8."""
    value_step: float = Field(default=0.2, gt=0, lt=1)
    """RAPID's v/T, where the private steps begin."""

    @model_validator(mode="after")
    def _retrieval_goes_forward(self) -> Self:
        if self.key_step is not None and self.value_step > self.key_step:
            raise ValueError("public.value_step should not be above public.key_step; lower it")
        return self


class PublicSettings(PublicMethod):
    """Public data; see docs/pictures.md and docs/method.md."""

    pool: Location | None = None
    """Labelled public images, or a run's folder, for `local.pool_mixups` and `local.pool_epochs`."""


class PretrainSettings(Section):
    """For `fedgen pretrain`. The steps are sized for two cores."""

    labels: bool = False
    """Keep the labels, so that a class retrieves only from the public class of its name."""
    autoencoder: Location | None = None
    """Import this `AutoencoderKL` or `AutoencoderTiny`, from a folder or the hub."""
    denoiser: Location | None = None
    """Likewise an unconditional `UNet2DModel`. Without an autoencoder it works on pixels."""
    size: int = Field(default=32, ge=4, le=512)
    """With `codec.kind=encoder`, the pictures' longest side. Above 32 they go through an autoencoder."""
    latent_channels: int = Field(default=4, ge=1, le=64)
    """Of the autoencoder."""
    channels: Annotated[tuple[Width, ...], BeforeValidator(listed)] = Field(
        default=(32, 48), min_length=1, max_length=6
    )
    """Of the U-Net's levels, in multiples of 8."""
    autoencoder_steps: int = Field(default=3000, ge=1, le=10_000_000)
    """Raise it on a GPU."""
    denoiser_steps: int | None = Field(default=None, ge=1, le=10_000_000)
    """1,200, or 3,000 with `codec.kind=encoder`. Raise it on a GPU."""
    extractor_steps: int = Field(default=500, ge=1, le=10_000_000)
    """Of the network that makes retrieval keys."""

    @field_validator("channels")
    @classmethod
    def _fits_group_norm(cls, widths: tuple[int, ...]) -> tuple[int, ...]:
        if any(width % 8 for width in widths):
            raise ValueError("should be multiples of 8")
        return widths
