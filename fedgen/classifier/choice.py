"""Building the classifier that the user chose: one of fedgen's, or their own."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Self

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator
from torch import nn

from fedgen.classifier.calibration import Calibration
from fedgen.classifier.header import Header
from fedgen.classifier.networks import HEADS, NETWORKS, Ensemble, make_head, make_kernel_layers, make_network
from fedgen.codecs import make_codec
from fedgen.codecs.base import Codec, VectorCodec
from fedgen.codecs.encoder import EncoderCodec
from fedgen.config.base import Channels, Classes, Size
from fedgen.config.codec import CodecMethod
from fedgen.config.data import DataSettings, ImageSpec
from fedgen.config.feddiff import PriorSettings
from fedgen.config.migrations import upgrade_card
from fedgen.config.settings import Settings
from fedgen.encoders.model import Encoder
from fedgen.encoders.weights import Architecture, shared_name
from fedgen.errors import FedgenError, summary
from fedgen.user_code import imported

# A module; a function of (size, channels, number of classes) that gives one; or its "module:name".
Own = nn.Module | Callable[[tuple[int, int], int, int], nn.Module] | str


class Pretrained(BaseModel):
    """An encoder, whose tensors are stored with the classifier's."""

    name: str
    architecture: Architecture

    @model_validator(mode="after")
    def _names_no_folder(self) -> Self:
        self.name = shared_name(self.name, self.architecture)
        return self


class Reading(BaseModel):
    """The `data` settings that turn an image's stored values into pixels."""

    model_config = ConfigDict(frozen=True)

    range: tuple[float, float] | None
    window: tuple[float, float] | None
    background: str

    @classmethod
    def of(cls, data: DataSettings) -> Self:
        return cls(range=data.range, window=data.window, background=data.background)

    @model_validator(mode="after")
    def _are_settings(self) -> Self:
        DataSettings(**self.model_dump())
        return self


class Front(BaseModel):
    """The codec in front of a classifier that was trained on latents."""

    model_config = ConfigDict(frozen=True)

    codec: CodecMethod
    coefficients: int = Field(ge=4, le=2048)
    encoder: Pretrained | None = None

    @classmethod
    def of(cls, settings: Settings, codec: VectorCodec, encoder: Encoder | None) -> "Front":
        method = codec.settings if isinstance(codec, EncoderCodec) else settings.codec.method()
        weights = encoder.weights if encoder else None
        pretrained = Pretrained(name=weights.name, architecture=weights.architecture) if weights else None
        return cls(codec=method, coefficients=settings.prior.dimensions, encoder=pretrained)

    def build(self, size: tuple[int, int], channels: int, encoder: Encoder | None) -> VectorCodec:
        # A codec has no weights to check, and on the meta device it would import torch's compiler.
        with torch.device("cpu"):
            codec = make_codec(self.codec, size, channels, self.coefficients)
        if not isinstance(codec, VectorCodec):
            raise FedgenError(f"No classifier reads the latents of codec.kind={self.codec.kind}.")
        if isinstance(codec, EncoderCodec):
            codec.encoder = encoder
        return codec


def reads_latents(settings: Settings, codec: Codec | None) -> bool:
    """Whether the classifier is a head on the latents of the strategy's `codec`."""
    return isinstance(codec, VectorCodec) and settings.classifier.kind in (
        HEADS if codec.separable else HEADS[:1]
    )


class Card(Header):
    """What it takes to rebuild a classifier and feed it, and its guarantee.

    An ensemble has `members` and their `shares`.
    `unlearned` names the classes that it saw no example of. The first releases stored no `reading`.
    """

    classes: Classes
    size: Size
    channels: Channels
    reading: Reading | None = None
    members: int = Field(default=0, ge=0, le=10_000)
    shares: tuple[PositiveFloat, ...] = Field(default=(), max_length=10_000)
    batch_norm: bool = False
    front: Front | None = None
    unlearned: tuple[str, ...] = ()
    calibration: Calibration = Calibration()

    _upgraded = model_validator(mode="before")(upgrade_card)

    @model_validator(mode="after")
    def _calibrates_its_classes(self) -> Self:
        if len(self.calibration.offsets) not in (0, len(self.classes)):
            raise ValueError("a calibration has an offset for each class")
        return self

    @property
    def front_for_sites(self) -> Front:
        """In whose latents sites adapt it. A network that reads pixels has the default codec stand in."""
        return self.front or Front(codec=CodecMethod(), coefficients=PriorSettings().dimensions)

    @classmethod
    def of(cls, settings: Settings) -> "Card":
        job = settings.job()
        privacy = settings.privacy
        guarantee = privacy.model_dump(include={"epsilon", "delta", "unit"}) if privacy.private else {}
        facts = ImageSpec.of(job)._asdict()
        facts["reading"] = Reading.of(settings.data)
        return cls(network=settings.classifier_kind, private=privacy.private, **facts, **guarantee)


def build(card: Card, own: Own | None, encoder: Encoder | None = None) -> nn.Module:
    """An untrained classifier. Only `own` can name code to import: a card comes from a file."""
    if card.is_adapted:
        codec = card.front_for_sites.build(card.size, card.channels, encoder)
        return nn.Sequential(codec, *make_kernel_layers(codec.shape[0], card.landmarks, len(card.classes)))
    if own is not None:
        return _checked(_from_own(own, card), card)
    if card.network not in NETWORKS:
        raise FedgenError(
            f"This run uses a classifier of its owner's ({card.network}); give the same one with "
            "--classifier MODULE:FUNCTION, or classifier= in Python."
        )
    if card.front:
        return make_head(card.front.build(card.size, card.channels, encoder), len(card.classes), card.network)
    make = partial(make_network, card.network, card.size, card.channels, len(card.classes), card.batch_norm)
    return Ensemble((make() for _ in range(card.members)), card.shares) if card.members else make()


def codec_for_sites(model: nn.Module, card: Card) -> VectorCodec:
    """That of the card's `front_for_sites`, with the model's encoder."""
    first = next(model.children(), None)
    if card.front and isinstance(first, VectorCodec):
        return first
    return card.front_for_sites.build(card.size, card.channels, None)


def _from_own(own: Own, card: Card) -> object:
    if isinstance(own, nn.Module):
        return copy.deepcopy(own)
    function = imported(own, "classifier") if isinstance(own, str) else own
    try:
        return function(card.size, card.channels, len(card.classes))
    except Exception as error:
        raise FedgenError(
            f"The classifier {getattr(own, '__name__', own)} could not be built ({summary(error)}); give a "
            "function of (size, channels, classes) that returns a torch module."
        ) from error


def _checked(model: object, card: Card) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise FedgenError(f"The classifier is a {type(model).__name__}; give a torch.nn.Module.")
    wanted = (
        f"it must map images N×{card.channels}×{card.size[0]}×{card.size[1]} to logits N×{len(card.classes)}"
    )
    try:
        with torch.no_grad():
            shape = tuple(model.cpu().eval()(torch.zeros(2, card.channels, *card.size)).shape)
    except Exception as error:
        raise FedgenError(f"The classifier failed on a trial batch ({summary(error)}); {wanted}.") from error
    if shape != (2, len(card.classes)):
        raise FedgenError(f"The classifier gave the shape {shape} for two images; {wanted}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise FedgenError("The classifier has no trainable parameters; unfreeze some.")
    return model
