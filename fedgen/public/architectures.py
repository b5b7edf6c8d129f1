"""The diffusers networks that a bundle may hold. A bundle can come from anyone, so each option is bounded."""

import inspect
from collections.abc import Mapping, Sized
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, ValidationError, model_validator
from torch import nn

from fedgen.config.base import Section, Width
from fedgen.errors import FedgenError

Item = TypeVar("Item")
Levels = Annotated[tuple[Item, ...], Field(min_length=1, max_length=8)]
Depth = Annotated[int, Field(ge=0, le=4)]
Activation = Literal["silu", "swish", "relu", "gelu", "mish"]

# These change nothing that fedgen computes. Dropout is left out, as its draws would not be secret.
_IGNORED = {"sample_size", "dropout", "force_upcast", "scaling_factor", "shift_factor", "num_train_timesteps"}


def _same_levels(architecture: Item, *levels: Sized) -> Item:
    if len(set(map(len, levels))) > 1:
        raise ValueError("the ways down and up have as many levels")
    return architecture


class _Architecture(Section):
    kind: str
    in_channels: Width
    out_channels: Width

    def build(self) -> nn.Module:
        import diffusers  # takes seconds to import

        return getattr(diffusers, self.kind)(**self.model_dump(exclude={"kind"}))

    @classmethod
    def of(cls, model: Any, name: str) -> Self:
        """Of a diffusers model, whose other options must be the defaults."""
        config: Mapping[str, Any] = model.config
        for key, option in inspect.signature(type(model).__init__).parameters.items():
            if key not in {"self", *cls.model_fields, *_IGNORED} and config[key] != option.default:
                raise FedgenError(
                    f"{name} has {key}={config[key]}, which fedgen cannot use; name another model."
                )
        try:
            known = {key: config[key] for key in cls.model_fields if key != "kind"}
            return cls.model_validate(known | {"kind": type(model).__name__})
        except ValidationError as error:
            key = str(next(iter(error.errors()[0]["loc"]), "in_channels"))
            raise FedgenError(
                f"{name} has {key}={config[key]}, which fedgen cannot use; name another model."
            ) from None


class UNet(_Architecture):
    kind: Literal["UNet2DModel"] = "UNet2DModel"
    block_out_channels: Levels[Width]
    down_block_types: Levels[Literal["DownBlock2D", "AttnDownBlock2D"]]
    up_block_types: Levels[Literal["UpBlock2D", "AttnUpBlock2D"]]
    layers_per_block: Depth = 1
    norm_num_groups: Width = 8
    attention_head_dim: Width | None = 8
    add_attention: bool = True
    act_fn: Activation = "silu"
    center_input_sample: bool = False
    flip_sin_to_cos: bool = True
    freq_shift: Literal[0, 1] = 0
    downsample_padding: Literal[0, 1] = 1
    mid_block_scale_factor: float = Field(default=1, gt=0)
    norm_eps: float = Field(default=1e-5, gt=0)
    resnet_time_scale_shift: Literal["default", "scale_shift"] = "default"

    @model_validator(mode="after")
    def _keeps_the_channels(self) -> Self:
        if self.in_channels != self.out_channels:
            raise ValueError("a denoiser gives as many channels as it takes")
        return _same_levels(self, self.block_out_channels, self.down_block_types, self.up_block_types)

    @property
    def stride(self) -> int:
        return 2 ** (len(self.block_out_channels) - 1)

    @property
    def width(self) -> int:
        return max(self.block_out_channels)


class TinyAutoencoder(_Architecture):
    kind: Literal["AutoencoderTiny"] = "AutoencoderTiny"
    latent_channels: Width
    encoder_block_out_channels: Levels[Width]
    decoder_block_out_channels: Levels[Width]
    num_encoder_blocks: Levels[Depth]
    num_decoder_blocks: Levels[Depth]
    act_fn: Activation = "relu"

    @model_validator(mode="after")
    def _has_one_depth(self) -> Self:
        blocks = (self.num_encoder_blocks, self.num_decoder_blocks)
        return _same_levels(self, *blocks, self.encoder_block_out_channels, self.decoder_block_out_channels)

    @property
    def stride(self) -> int:
        return 2 ** (len(self.num_encoder_blocks) - 1)

    @property
    def width(self) -> int:
        return max(*self.encoder_block_out_channels, *self.decoder_block_out_channels)


class VariationalAutoencoder(_Architecture):
    kind: Literal["AutoencoderKL"] = "AutoencoderKL"
    latent_channels: Width
    block_out_channels: Levels[Width]
    down_block_types: Levels[Literal["DownEncoderBlock2D"]]
    up_block_types: Levels[Literal["UpDecoderBlock2D"]]
    layers_per_block: Depth
    norm_num_groups: Width
    act_fn: Activation
    use_quant_conv: bool
    use_post_quant_conv: bool
    mid_block_add_attention: bool

    @model_validator(mode="after")
    def _has_one_depth(self) -> Self:
        return _same_levels(self, self.block_out_channels, self.down_block_types, self.up_block_types)

    @property
    def stride(self) -> int:
        return 2 ** (len(self.block_out_channels) - 1)

    @property
    def width(self) -> int:
        return max(self.block_out_channels)


Autoencoder = Annotated[TinyAutoencoder | VariationalAutoencoder, Field(discriminator="kind")]
