"""The settings that choose the latent."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from fedgen.config.base import Section, listed
from fedgen.config.data import Location

# Each `codec.kind` and its class. They are named as text, so that reading settings imports no torch.
CODECS = {
    "dct": "fedgen.codecs.descriptions:Descriptions",
    "rgb": "fedgen.codecs.descriptions:Descriptions",
    "pixels": "fedgen.codecs.planes:Planes",
    "scattering": "fedgen.codecs.scattering:ScatteringCodec",
    "encoder": "fedgen.codecs.encoder:EncoderCodec",
}
DEFAULT_ENCODER = "facebook/dinov2-small"
ITS_RESOLUTION = 168
# The most of the latent that pictures can have without costing accuracy.
ONLY_COLOURS = 0.02
ENCODER_SETTINGS = ("model", "weights", "resolution", "features", "layers", "pictures")

Layers = Annotated[
    tuple[Annotated[int, Field(ge=1, le=1000)], ...],
    BeforeValidator(listed),
    Field(max_length=8),
    AfterValidator(lambda layers: tuple(sorted(set(layers)))),
]


class CodecMethod(Section):
    """A job names an encoder only by the hash of its `weights`, so that it can make no site fetch one."""

    kind: Literal[*CODECS] = "dct"  # type: ignore[valid-type]
    """The latent that the diffusion runs in. `rgb` is `dct` at the images' own size and colours, and `pixels`
    has no prior. `scattering` is for `strategy=statistics`."""
    size: int = Field(default=32, ge=4, le=256)
    """The longest side of the `dct` grid."""
    weights: str | None = Field(default=None, pattern=r"^sha256:[0-9a-f]{64}$")
    """The encoder's hash, which is filled in. If you state it, any other model is refused."""
    resolution: int | None = Field(default=None, ge=8, le=1024)
    """The side that the encoder sees: 168 for the default one, else the model's own."""
    features: int = Field(default=512, ge=4, le=4096)
    """A wider encoder's features are summed in groups, since each one adds noise."""
    layers: Layers | None = None
    """The encoder's layers, counted from 1, whose centres are added to its summary. By default they are those
    at a half and three quarters of its depth; `[]` leaves the summary alone."""
    pictures: float = Field(default=ONLY_COLOURS, ge=0, le=0.9)
    """The share of an encoder's latent that is given to a small picture."""

    @property
    def is_encoder(self) -> bool:
        return self.kind == "encoder"

    @property
    def encoding(self) -> str:
        """Equal where an image has the same features."""
        layers = f", with layers {','.join(map(str, self.layers))}" if self.layers else ""
        return f"{self.features} features of {self.weights} at {self.resolution} pixels{layers}"

    @property
    def has_pictures(self) -> bool:
        return bool(self.pictures) or not self.is_encoder


class CodecSettings(CodecMethod):
    """The codec; see docs/method.md."""

    model: Location = DEFAULT_ENCODER
    """The encoder: a folder, or `owner/name[@revision]` on the Hugging Face hub."""

    def method(self) -> CodecMethod:
        return CodecMethod(**self.model_dump(exclude={"model"}))
