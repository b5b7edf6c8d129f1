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
    retrieval: bool = True
    steer: bool = True
    tune: Literal["all", "attention", "adapters"] = "adapters"
    rank: int = Field(default=4, ge=1, le=256)
    key_step: float | None = Field(default=None, gt=0, le=1)
    value_step: float = Field(default=0.2, gt=0, lt=1)

    @model_validator(mode="after")
    def _retrieval_goes_forward(self) -> Self:
        if self.key_step is not None and self.value_step > self.key_step:
            raise ValueError("public.value_step should not be above public.key_step; lower it")
        return self

    @property
    def retrieves(self) -> bool:
        return self.bundle is not None and self.retrieval

    @property
    def steers(self) -> bool:
        return self.retrieves and self.steer


class PublicSettings(PublicMethod):
    pool: Location | None = None


class PretrainSettings(Section):
    labels: bool = False
    autoencoder: Location | None = None
    denoiser: Location | None = None
    latent_channels: int = Field(default=4, ge=1, le=64)
    channels: Annotated[tuple[Width, ...], BeforeValidator(listed)] = Field(
        default=(32, 48), min_length=1, max_length=6
    )
    autoencoder_steps: int = Field(default=3000, ge=1, le=10_000_000)
    denoiser_steps: int = Field(default=1200, ge=1, le=10_000_000)
    extractor_steps: int = Field(default=500, ge=1, le=10_000_000)

    @field_validator("channels")
    @classmethod
    def _fits_group_norm(cls, widths: tuple[int, ...]) -> tuple[int, ...]:
        if any(width % 8 for width in widths):
            raise ValueError("should be multiples of 8")
        return widths
