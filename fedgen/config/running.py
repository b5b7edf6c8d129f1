"""The settings of the server's classifier and report, and of how a run waits and computes."""

from typing import Literal

from pydantic import Field

from fedgen.config.base import Section


class ClassifierSettings(Section):
    """The server's classifier; see docs/running.md."""

    kind: str = Field(default="envelopes", pattern=r"^(envelopes|cnn|resnet|mlp|linear|own|[\w.]+:\w+)$")
    """`envelopes`, `cnn`, `resnet`, `mlp`, `linear` or `MODULE:FUNCTION`. On an encoder, `envelopes` means
    `linear`."""
    epochs: int | None = Field(default=None, ge=1, le=10_000)
    """6 on latents (15 without privacy), else 3 (10 for `envelopes`); times √`effort`. On an encoder it is 2,
    but a `linear` head stays the samples' discriminant unless you change this or the next three."""
    batch_size: int = Field(default=128, ge=1, le=65_536)
    """Samples in a step."""
    learning_rate: float = Field(default=0.003, gt=0, le=1)
    """AdamW's peak rate."""
    mixup: float = Field(default=0.2, ge=0, le=100)
    """The α of mixup's Beta(α, α); 0 turns it off."""


class ReportSettings(Section):
    """Optional parts of a run's report."""

    real_images: bool = False
    """Show a few real images of each class."""
    leakage: bool = False
    """In a simulation, attack the samples."""
    picture_score: bool | None = None
    """Train a fresh CNN on the pictures alone, and score it on the test images; by default with a bundle."""
    tensorboard: bool = False
    """Also write TensorBoard files, which needs the `tensorboard` extra."""
    site_scores: bool | None = None
    """In a simulation, score each site alone, federated and adapted; by default for 2 to 50 natural sites."""


class ServerSettings(Section):
    """How the server collects and chooses releases. These may change between attempts at one run."""

    deadline: float | None = Field(default=None, gt=0)
    """The seconds that each round waits. By default it waits for every site."""
    quorum: int = Field(default=1, ge=1)
    """The fewest usable releases to go on with."""
    max_upload: int = Field(default=2000, ge=1)
    """The largest release over gRPC, in MB."""
    outliers: Literal["drop", "keep"] = "drop"
    """Whether a site whose classes contradict a majority's is left out."""


class RaySettings(Section):
    """For `engine=ray`, `fedgen flower` and benchmarks. A share is a whole number or a fraction below 1."""

    address: str | None = None
    """A cluster's `host:port`, or `auto`. By default a private Ray starts."""
    cpus: float = Field(default=1, gt=0)
    """For each worker; also its number of threads."""
    gpus: float | None = Field(default=None, ge=0)
    """For each worker: 1 if the cluster has a GPU and `device` is not `cpu`."""
