"""The settings of FedDiff's prior, denoiser, sampling and filter."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fedgen.config.base import Augmentations, Section, Width, WordOrCode, listed

DenoiserKind = Annotated[WordOrCode, Field(pattern=r"^(auto|mlp|conv|unet|none|[\w.]+:\w+)$", max_length=200)]


class PriorSettings(Section):
    """The private Gaussian mixture; see docs/method.md."""

    enabled: bool = True
    """Without the prior, sampling starts from pure noise, or from a bundle's retrieval."""
    components: int = Field(default=12, ge=1, le=64)
    """The most Gaussians for one class."""
    dimensions: int = Field(default=128, ge=4, le=2048)
    """The DCT coefficients in a `dct` latent."""


class DenoiserSettings(Section):
    """The diffusion network. It is residual if it is an `mlp` or your own, beside the prior."""

    kind: DenoiserKind = "auto"
    """`mlp` beside the prior, `conv` or `unet` without it, `none` or `MODULE:FUNCTION`. `auto` is a bundle's
    U-Net if that is tuned or there is no prior, else `mlp` beside the prior, else `conv`."""
    channels: Annotated[tuple[Width, ...], BeforeValidator(listed)] = Field(
        default=(12, 12, 12), min_length=1, max_length=8
    )
    """The widths of a convolutional network, or of a U-Net's levels (multiples of 8)."""
    steps: int | None = Field(default=None, ge=1, le=1_000_000)
    """Of DP-SGD: `effort` × 50 for a residual network (× 1,500 without privacy), and 100 for any other.
    The restorer takes no more."""
    sample_rate: float | None = Field(default=None, ge=1e-6, le=1)
    """0.1 for a residual network (0.03 without privacy), else `effort` × 0.02 (× 0.01 to tune a bundle)."""
    learning_rate: float | None = Field(default=None, gt=0, le=1)
    """0.003 if residual, else 0.015; to tune `adapters`, `attention` or `all`, 0.02, 0.1 or 0.003."""
    ema: float = Field(default=0, ge=0, lt=1)
    """The decay of the weights' moving average."""
    views: int = Field(default=1, ge=1, le=256)
    """Noise multiplicity: draws of the diffusion noise for each record."""
    augment: Augmentations = ()
    """`flip` is left to right, and `shift` is by up to a fourteenth of the side."""
    share: float = Field(default=0.1, ge=0.01, le=0.99)
    """The network's part of the budget beside a prior."""

    @property
    def is_own(self) -> bool:
        return ":" in self.kind

    @model_validator(mode="after")
    def _fits_group_norm(self) -> Self:
        if self.kind == "unet" and any(width % 8 for width in self.channels):
            raise ValueError("denoiser.kind=unet needs multiples of 8, such as denoiser.channels=32,64")
        return self


class SamplingSettings(Section):
    """How the server draws samples."""

    count: int | None = Field(default=None, ge=1, le=10_000_000)
    """The number of samples: the sites' noised total (twice that for a classifier of pixels, and four times
    under `privacy.unit=group`), within 24,000 (72,000 with an encoder) to 100,000, times √`effort`."""
    steps: int | None = Field(default=None, ge=1, le=1000)
    """Reverse steps over the whole schedule: 10, or 50 without the prior and a bundle."""
    cap: float = Field(default=5, ge=1)
    """No site counts for more than this many times the next, except in moments that the others bear out."""
    unmask: bool = True
    """With shared noise, `false` does without the masked sums, as when a site is gone for good."""
    balance: bool | None = None
    """Weight all classes equally; by default, if one is over twice the size of another. `false` also leaves
    each class in the styles of the sites that mostly hold it."""
    refined: float | None = Field(default=None, ge=0, le=1)
    """The share of pictures that are restored: 0.7, less for small sites. With a tuned bundle, that of the
    prior's samples that it refines: 0, or 0.3 without retrieval."""
    retrieved: float | None = Field(default=None, ge=0, le=1)
    """The share that starts from retrieval: at most 0.5, or 0.7 with a tuned bundle."""
    neighbours: int | None = Field(default=None, ge=1, le=1024)
    """A sample starts from one of this many nearest entries: 8 with a tuned bundle, 128 with a decoder."""
    scheduler: Literal["ddim", "ddpm"] = "ddim"
    """The scheduler of diffusers."""
    pictures: int | None = Field(default=None, ge=1, le=10_000_000)
    """The most samples that are stored as pictures too: 256 MB, or an encoder's 2,000 previews, or 10,000
    from a decoder."""


class FmfSettings(Section):
    """Fourier Magnitude Filtering."""

    drop: float = Field(default=0.05, ge=0, lt=1)
    """The share of samples that is removed."""
    score: Literal["shortfall", "magnitudes", "random"] = "shortfall"
    """`magnitudes` is the paper's L2 distance, and `random` is a control. With an encoder, the other two
    both compare the logarithms of octaves."""
