"""The sections put together: a run's `Settings`, and the `Job` that its sites get.

`make docs` writes docs/settings.md from each setting's bounds, default and docstring.
"""

import hashlib
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    FiniteFloat,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fedgen.config.base import FORMAT, Channels, Classes, Scalar, Section, Size, WordOrCode
from fedgen.config.baselines import (
    IN_MEMORY,
    ON_FEATURES,
    TRAINED_AT_SITES,
    WITHOUT_NETWORK,
    DenseSettings,
    FedAvgSettings,
    FedCvaeSettings,
    LocalSettings,
)
from fedgen.config.codec import CodecMethod, CodecSettings
from fedgen.config.data import DataSettings, ImageSpec
from fedgen.config.feddiff import DenoiserSettings, FmfSettings, PriorSettings, SamplingSettings
from fedgen.config.partition import PartitionSettings
from fedgen.config.privacy import PrivacySettings
from fedgen.config.public import PretrainSettings, PublicMethod, PublicSettings, is_bundle_name
from fedgen.config.roster import Roster
from fedgen.config.running import ClassifierSettings, RaySettings, ReportSettings, ServerSettings
from fedgen.errors import FedgenError

Network = Literal["envelopes", "cnn", "resnet", "mlp", "linear"]
PictureKind = Literal["samples", "decoded", "previews"]
Name = Annotated[
    str, BeforeValidator(lambda name: str(name).lower()), Field(pattern=r"^[a-z][a-z0-9_-]{0,39}$")
]
StrategyName = Annotated[
    WordOrCode, Field(pattern=r"^([a-z][a-z0-9_-]{0,39}|_own|[\w.]+:\w+)$", max_length=100)
]
_ON_PIXELS = "works on pixels, and so not with codec.kind=encoder; leave one out"
# By `public.tune`. The rest of decoding is the server's, and can change after the sites have answered.
_TOLD_OF_A_DECODER: dict[str, set[str]] = {"none": set(), "moments": {"bundle", "tune"}}
_NUMBERS = TypeAdapter(dict[Any, FiniteFloat])


class Method(Section):
    """The settings that decide what a site computes."""

    format: int = Field(default=FORMAT, ge=FORMAT, le=FORMAT)
    """Of stored settings, which fedgen writes. Leave it out of your own."""
    strategy: StrategyName = "feddiff"
    """`feddiff`, a baseline, an installed plug-in or `MODULE:NAME`."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """For the partition, initial weights and the server's draws; never for the privacy noise."""
    effort: float = Field(default=1, ge=0.05, le=50)
    """Scales FedDiff's training and sampling where you have not set them. It leaves ε as it is."""
    privacy: PrivacySettings = PrivacySettings()
    codec: CodecMethod = CodecMethod()
    prior: PriorSettings = PriorSettings()
    denoiser: DenoiserSettings = DenoiserSettings()
    local: LocalSettings = LocalSettings()
    fedavg: FedAvgSettings = FedAvgSettings()
    fedcvae: FedCvaeSettings = FedCvaeSettings()
    public: PublicMethod = PublicMethod()
    options: dict[Name, Scalar] = Field(default={}, max_length=64)
    """A plug-in's own settings: numbers, or any scalars for a strategy that is `MODULE:NAME` or an object."""

    def __hash__(self) -> int:
        return hash((self.strategy, self.seed, self.privacy))

    @field_validator("options", mode="before")
    @classmethod
    def _numbers_unless_own(cls, options: Any, given: ValidationInfo) -> Any:
        """Installed plug-ins rely on getting floats."""
        strategy = given.data.get("strategy", "")
        is_own = ":" in strategy or strategy == IN_MEMORY
        return options if is_own else _NUMBERS.validate_python(options)

    @property
    def rounds(self) -> int:
        return self.fedavg.rounds if self.strategy == "fedavg" else 1

    @property
    def views(self) -> int:
        """How many images the site's network sees for each record."""
        if self.strategy in TRAINED_AT_SITES:
            return self.local.rows
        return self.denoiser.views if self.strategy == "feddiff" else 1

    @property
    def has_prior(self) -> bool:
        """With one, the server can model a class that is too small at every site."""
        is_enabled = self.prior.enabled and self.codec.kind != "pixels"
        return self.strategy == "statistics" or (self.strategy == "feddiff" and is_enabled)

    @property
    def has_public_denoiser(self) -> bool:
        is_wanted = self.public.tune != "none" or not self.has_prior
        return bool(self.public.bundle) and is_wanted and not self.has_decoder

    @property
    def has_decoder(self) -> bool:
        """Beside an encoder, a bundle draws the pictures."""
        return bool(self.public.bundle) and self.codec.is_encoder

    @property
    def has_pictures(self) -> bool:
        return self.codec.has_pictures or self.has_decoder

    @property
    def needs_pool(self) -> bool:
        return self.strategy in TRAINED_AT_SITES and self.local.uses_pool and not self.local.pool_share

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.public.bundle and self.strategy != "feddiff":
            raise ValueError(f"public.bundle is for strategy=feddiff, not {self.strategy}; leave it out")
        if self.codec.kind == "scattering" and self.strategy != "statistics":
            raise ValueError("codec.kind=scattering gives no pictures, and is for strategy=statistics")
        if self.codec.kind == "pixels" and self.strategy == "statistics":
            raise ValueError("strategy=statistics needs features, not codec.kind=pixels; use rgb")
        if self.local.pool_share and self.rounds > 1:
            raise ValueError("a site's own pool lasts for one round; use public.pool for several")
        if self.privacy.is_shared and not self.has_prior:
            raise ValueError("privacy.noise=shared is for the prior of feddiff or statistics; leave it out")
        return self


class Job(Method):
    """All that the server tells a site: the method, the public facts about the images, and its `roster`."""

    classes: Classes
    size: Size
    channels: Channels
    network: Network | None = None
    roster: Roster | None = None

    __hash__ = Method.__hash__

    @field_validator("public")
    @classmethod
    def _names_no_file(cls, public: PublicMethod) -> PublicMethod:
        if public.bundle and not is_bundle_name(public.bundle):
            raise ValueError("a job names its bundle by its hash")
        return public

    @model_validator(mode="after")
    def _fits_its_encoder(self) -> Self:
        if not self.codec.is_encoder:
            return self
        if self.strategy not in ON_FEATURES:
            raise ValueError(f"codec.kind=encoder is for {', '.join(ON_FEATURES)}, not {self.strategy}")
        if self.network and (self.local.augment or self.local.uses_pool):
            raise ValueError(f"local.augment, or a pool, {_ON_PIXELS}")
        if self.network not in (None, "linear", "mlp"):
            raise ValueError(f"classifier.kind={self.network} {_ON_PIXELS}")
        return self

    @model_validator(mode="after")
    def _fits_its_roster(self) -> Self:
        if self.roster and self.privacy.honest != self.roster.honest:
            raise ValueError("a job cannot change how many sites its roster trusts")
        return self

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    def with_roster(self, roster: Roster | None) -> Self:
        """As the sites of this roster are asked. A site without one adds all its noise itself."""
        noise = {"noise": "shared" if roster else "local", "honest": roster and roster.honest}
        return self.model_copy(update={"roster": roster, "privacy": self.privacy.model_copy(update=noise)})

    def at_the_sites(self) -> Self:
        """Equal for jobs whose releases can stand in for each other. DENSE differs only at the server."""
        return self.model_copy(update={"strategy": "ensemble"}) if self.strategy == "dense" else self


class Settings(Method):
    codec: CodecSettings = CodecSettings()
    data: DataSettings = DataSettings()
    partition: PartitionSettings = PartitionSettings()
    sampling: SamplingSettings = SamplingSettings()
    fmf: FmfSettings = FmfSettings()
    classifier: ClassifierSettings = ClassifierSettings()
    dense: DenseSettings = DenseSettings()
    public: PublicSettings = PublicSettings()
    pretrain: PretrainSettings = PretrainSettings()
    report: ReportSettings = ReportSettings()
    server: ServerSettings = ServerSettings()
    engine: Literal["local", "ray"] = "local"
    """Run simulated clients one after another, or in parallel."""
    ray: RaySettings = RaySettings()
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:[1-9]?\d)?)$")
    """`auto` is CUDA where there is one; or `cpu`, `cuda`, `cuda:1`."""

    @property
    def classifier_kind(self) -> str:
        """Nothing does better than a linear head on an encoder, and DENSE needs convolutions to invert."""
        if self.classifier.kind != "envelopes":
            return self.classifier.kind
        if self.codec.is_encoder:
            return "linear"
        return "cnn" if self.strategy == "dense" else "envelopes"

    @property
    def picture_kind(self) -> PictureKind:
        if not self.codec.is_encoder:
            return "samples"
        return "decoded" if self.has_decoder else "previews"

    def job(self) -> Job:
        """The sites' part of these settings. The data's classes, size and channels must be filled in."""
        method = {name: getattr(self, name) for name in Method.model_fields}
        told = set(PublicMethod.model_fields)
        if self.has_decoder:
            told = _TOLD_OF_A_DECODER.get(self.public.tune, told)
        method["public"] = self.public.model_dump(include=told)
        method["codec"] = self.codec.method()
        if self.strategy not in WITHOUT_NETWORK:
            method["network"] = self.classifier_kind if self.classifier_kind in get_args(Network) else "cnn"
        try:
            return Job.model_validate(method | ImageSpec.of(self.data)._asdict())
        except ValidationError as error:
            raise FedgenError(f"{error.errors()[0]['msg'].removeprefix('Value error, ')}.") from error
