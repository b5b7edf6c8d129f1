"""Every setting, with its bounds, default and meaning. `make docs` writes docs/settings.md from them."""

import math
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

from fedgen.config.base import FORMAT, Augmentations, Channels, Classes, Scalar, Section, Size, Width, listed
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
from fedgen.config.public import PretrainSettings, PublicMethod, PublicSettings, is_bundle_name
from fedgen.errors import FedgenError

Network = Literal["envelopes", "cnn", "resnet", "mlp", "linear"]
Accountant = Literal["pld", "rdp"]
Name = Annotated[
    str, BeforeValidator(lambda name: str(name).lower()), Field(pattern=r"^[a-z][a-z0-9_-]{0,39}$")
]
# The case of a word is free, but not that of MODULE:NAME.
_WordOrCode = Annotated[
    str, BeforeValidator(lambda kind: kind.lower() if isinstance(kind, str) and ":" not in kind else kind)
]
DenoiserKind = Annotated[
    _WordOrCode, Field(pattern=r"^(auto|mlp|conv|unet|none|[\w.]+:\w+)$", max_length=200)
]
StrategyName = Annotated[
    _WordOrCode, Field(pattern=r"^([a-z][a-z0-9_-]{0,39}|_own|[\w.]+:\w+)$", max_length=100)
]
Scheme = Annotated[
    _WordOrCode, Field(pattern=r"^(by_client|by_class|even|classes|_own|[\w.]+:\w+)$", max_length=200)
]
_ON_PIXELS = "works on pixels, and so not with codec.kind=encoder; leave one out"
_NUMBERS = TypeAdapter(dict[Any, FiniteFloat])


class PartitionSettings(Section):
    """How a simulation divides its data among clients; see docs/data.md."""

    clients: int = Field(default=10, ge=1, le=10_000)
    """The number of simulated sites."""
    alpha: float = Field(default=0.01, ge=1e-6, le=1e6)
    """The Dirichlet concentration of the label skew. Smaller is more non-IID."""
    scheme: Scheme = "by_client"
    """Dirichlet shares `by_client` or `by_class`, `even` (IID), `classes` or `MODULE:FUNCTION`."""
    classes: int | None = Field(default=None, ge=1, le=10_000)
    """With the scheme `classes`, how many each client holds: 2."""

    @property
    def is_dirichlet(self) -> bool:
        return self.scheme in ("by_client", "by_class")

    @property
    def is_own(self) -> bool:
        return ":" in self.scheme or self.scheme == IN_MEMORY

    @property
    def clients_are_known(self) -> bool:
        """A partitioner brings its own number."""
        return not self.is_own or "clients" in self.model_fields_set

    @model_validator(mode="after")
    def _fits_its_scheme(self) -> Self:
        if self.classes and self.scheme != "classes":
            raise ValueError("partition.classes needs partition.scheme=classes")
        return self


class PrivacySettings(Section):
    """The guarantee, and how DP-SGD is sampled and accounted; see docs/privacy.md."""

    epsilon: float = Field(default=10, gt=0, allow_inf_nan=True)
    """For all that a site releases in one job: 0.01 to 500, or `inf` for no privacy."""
    delta: float = Field(default=1e-5, gt=0, lt=1)
    """At least 1e-11. Keep it well under one over the number of records."""
    unit: Literal["auto", "record", "group"] = "auto"
    """`auto` is each person that the data names, and otherwise each image. `group` needs people."""
    reproducible: bool = False
    """Draw the noise from `seed`. Every release is then marked as not private."""
    accountant: Accountant = "pld"
    """Privacy-loss distributions, or the looser Rényi bounds."""
    sampling: Literal["auto", "balanced", "poisson"] = "auto"
    """`auto` is balanced if whole epochs change the rate by at most 20% and nothing is split."""
    submodels: int = Field(default=1, ge=1, le=64)
    """Divide the hidden channels among this many submodels, of which a record trains one."""
    dropout: bool = False
    """Each record trains a secret half of the hidden channels."""

    @field_validator("epsilon")
    @classmethod
    def _epsilon_can_be_accounted(cls, epsilon: float) -> float:
        if not (0.01 <= epsilon <= 500 or epsilon == math.inf):
            raise ValueError("should lie between 0.01 and 500, or be inf to turn privacy off")
        return epsilon

    @field_validator("delta")
    @classmethod
    def _delta_can_be_accounted(cls, delta: float) -> float:
        if delta < 1e-11:
            raise ValueError("should be at least 1e-11, below which the accountant loses precision")
        return delta

    @model_validator(mode="after")
    def _splits_one_way(self) -> Self:
        if self.dropout and self.submodels > 1:
            raise ValueError("privacy.dropout and privacy.submodels both divide the channels; keep one")
        return self

    @property
    def by_person(self) -> bool:
        return self.unit != "record" and math.isfinite(self.epsilon)

    @property
    def private(self) -> bool:
        return math.isfinite(self.epsilon) and not self.reproducible


class PriorSettings(Section):
    """The private Gaussian mixture; see docs/method.md."""

    enabled: bool = True
    """Without the prior, sampling starts from pure noise."""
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
    """Of DP-SGD: `effort` × 150 for a residual network (× 1,500 without privacy), and 100 for any other."""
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

    @property
    def is_residual(self) -> bool:
        """Whether the network corrects the prior's closed form, where there is a prior."""
        return self.kind in ("auto", "mlp") or self.is_own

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
    """Reverse steps: 10, or 50 from pure noise."""
    cap: float = Field(default=5, ge=1)
    """No site counts for more than this many times the next, except in moments that the others bear out."""
    balance: bool | None = None
    """Weight all classes equally; by default, if one is over twice the size of another."""
    refined: float | None = Field(default=None, ge=0, le=1)
    """The share of pictures that are restored: 0.7, less for small sites; 0.3 with a tuned bundle."""
    retrieved: float | None = Field(default=None, ge=0, le=1)
    """The share that starts from retrieval: at most 0.5, or 0.7 with a tuned bundle."""
    neighbours: int = Field(default=8, ge=1, le=1024)
    """With a tuned bundle, a sample starts from one of this many nearest entries."""
    scheduler: Literal["ddim", "ddpm"] = "ddim"
    """The scheduler of diffusers."""
    pictures: int | None = Field(default=None, ge=1, le=10_000_000)
    """The most samples that are stored as pictures too: 256 MB, and 2,000 with an encoder."""


class FmfSettings(Section):
    """Fourier Magnitude Filtering."""

    drop: float = Field(default=0.05, ge=0, lt=1)
    """The share of samples that is removed."""
    score: Literal["shortfall", "magnitudes", "random"] = "shortfall"
    """`magnitudes` is the paper's L2 distance, and `random` is a control."""


class ClassifierSettings(Section):
    """The server's classifier; see docs/running.md."""

    kind: str = Field(default="envelopes", pattern=r"^(envelopes|cnn|resnet|mlp|linear|own|[\w.]+:\w+)$")
    """`envelopes`, `cnn`, `resnet`, `mlp`, `linear` or `MODULE:FUNCTION`."""
    epochs: int | None = Field(default=None, ge=1, le=10_000)
    """6 on latents (15 without privacy, 2 with an encoder), else 3 (10 for `envelopes`); times √`effort`."""
    batch_size: int = Field(default=128, ge=1, le=65_536)
    """Samples in a step."""
    learning_rate: float = Field(default=0.003, gt=0, le=1)
    """AdamW's peak rate."""


class ReportSettings(Section):
    """Optional parts of a run's report."""

    real_images: bool = False
    """Show a few real images of each class."""
    leakage: bool = False
    """In a simulation, attack the samples."""
    tensorboard: bool = False
    """Also write TensorBoard files, which needs the `tensorboard` extra."""
    site_scores: bool | None = None
    """In a simulation, score each site alone, federated and adapted; by default for 2 to 50 natural sites."""


class ServerSettings(Section):
    """How the server collects releases. These may change between attempts at one run."""

    deadline: float | None = Field(default=None, gt=0)
    """The seconds that each round waits. By default it waits for every site."""
    quorum: int = Field(default=1, ge=1)
    """The fewest usable releases to go on with."""
    max_upload: int = Field(default=2000, ge=1)
    """The largest release over gRPC, in MB."""


class RaySettings(Section):
    """Ray, for `engine=ray` and benchmarks. A share is a whole number, or a fraction below 1."""

    address: str | None = None
    """A cluster's `host:port`, or `auto`. By default a private Ray starts."""
    cpus: float = Field(default=1, gt=0)
    """For each worker; also its number of threads."""
    gpus: float | None = Field(default=None, ge=0)
    """For each worker: 1 if the cluster has a GPU and `device` is not `cpu`."""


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
    def pools_moments(self) -> bool:
        """Whether the server can model a class that is too small at every site."""
        if self.strategy == "statistics":
            return self.codec.is_encoder
        return self.strategy == "feddiff" and self.prior.enabled and self.codec.kind != "pixels"

    @property
    def needs_pool(self) -> bool:
        return self.strategy in TRAINED_AT_SITES and self.local.uses_pool and not self.local.pool_share

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.public.bundle and self.strategy != "feddiff":
            raise ValueError(f"public.bundle is for strategy=feddiff, not {self.strategy}; leave it out")
        if self.local.pool_share and self.rounds > 1:
            raise ValueError("a site's own pool lasts for one round; use public.pool for several")
        return self


class Job(Method):
    """All that the server tells a site: the method and the public facts about the images."""

    classes: Classes
    size: Size
    channels: Channels
    network: Network | None = None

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
        """Of the server's classifier. DENSE's images teach the default one next to nothing."""
        is_student = self.strategy == "dense" and self.classifier.kind == "envelopes"
        return "cnn" if is_student else self.classifier.kind

    def job(self) -> Job:
        """The sites' part of these settings. The data's classes, size and channels must be filled in."""
        method = {name: getattr(self, name) for name in Method.model_fields}
        method["public"] = self.public.model_dump(include=set(PublicMethod.model_fields))
        method["codec"] = self.codec.method()
        if self.strategy not in WITHOUT_NETWORK:
            kind = self.classifier.kind
            # Under DP-SGD, nothing does better on an encoder's features.
            kind = "linear" if self.codec.is_encoder and kind == "envelopes" else kind
            # DENSE inverts its teachers' convolutions.
            fits = kind in get_args(Network) and (self.strategy, kind) != ("dense", "envelopes")
            method["network"] = kind if fits else "cnn"
        try:
            return Job.model_validate(method | ImageSpec.of(self.data)._asdict())
        except ValidationError as error:
            raise FedgenError(f"{error.errors()[0]['msg'].removeprefix('Value error, ')}.") from error
