"""The strategies' names, and the settings of those that FedDiff is compared with."""

import difflib
from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points
from typing import Self

from pydantic import Field, model_validator

from fedgen.config.base import Augmentations, Section
from fedgen.errors import FedgenError

BUILT_IN = ("feddiff", "fedavg", "ensemble", "dense", "fedcvae", "statistics", "central")
# Their sites never see the classifier, so it is no part of their job.
WITHOUT_NETWORK = ("feddiff", "fedcvae", "statistics")
TRAINED_AT_SITES = ("fedavg", "ensemble", "dense", "central")
# Those that can work on a pretrained encoder's features.
ON_FEATURES = ("feddiff", "statistics", "fedavg", "central")
# In the settings, it stands for an object that was passed in Python. No installed plug-in can have this name.
IN_MEMORY = "_own"


def plug_in(name: str) -> EntryPoint | None:
    """The entry point of an installed strategy, or None for a built-in one or MODULE:NAME."""
    if name in BUILT_IN or ":" in name:
        return None
    installed = entry_points(group="fedgen.strategies")
    if name not in installed.names:
        known = [*BUILT_IN, *sorted(installed.names)]
        near = "".join(
            f" did you mean '{match}'? If not," for match in difflib.get_close_matches(name, known, 1)
        )
        raise FedgenError(
            f"Unknown strategy '{name}';{near} install its package, or use one of {', '.join(known)}."
        )
    return installed[name]


# What a ledger and a release call the job of scoring a classifier.
SCORES = "scores"


def caveat(strategies: Iterable[str]) -> str:
    """What must be said beside the guarantee of these strategies. It is empty for the built-in ones."""
    if others := sorted(set(strategies) - {*BUILT_IN, SCORES}):
        return f"The guarantee rests on the code of {', '.join(others)}, which fedgen cannot check."
    return ""


class LocalSettings(Section):
    """A baseline's classifier at a site. Each strategy has its own defaults; see docs/benchmarks.md."""

    epochs: float | None = Field(default=None, gt=0, le=10_000)
    """Expected passes over the site's images, in the whole job."""
    sample_rate: float | None = Field(default=None, ge=1e-4, le=1)
    """With privacy, the share of the records in a step."""
    batch_size: int = Field(default=64, ge=2, le=65_536)
    """Without privacy, the expected size of a batch."""
    learning_rate: float | None = Field(default=None, gt=0, le=100)
    """The peak, between a warm-up and a cosine decay."""
    views: int = Field(default=1, ge=1, le=256)
    """Augmentation multiplicity."""
    augment: Augmentations = ()
    """As `denoiser.augment`."""
    mixups: int = Field(default=0, ge=0, le=256)
    """DP-Mix Self: further rows, each a blend of two views."""
    pool_mixups: int = Field(default=0, ge=0, le=256)
    """DP-Mix Diff: further rows, each a blend of a view and an image of the pool."""
    pool_epochs: int = Field(default=0, ge=0, le=100)
    """Passes over the pool before private training."""
    pool_share: float | None = Field(default=None, ge=0.01, le=0.9)
    """Draw the pool from the site's own prior, which gets this part of the budget."""

    @model_validator(mode="after")
    def _has_what_it_needs(self) -> Self:
        if (self.views > 1 or self.mixups) and not self.augment:
            raise ValueError(
                "local.views and local.mixups need views that differ; add local.augment=flip,shift"
            )
        if self.pool_share and not self.uses_pool:
            raise ValueError("local.pool_share pays for a pool that nothing uses; add local.pool_mixups=2")
        return self

    @property
    def rows(self) -> int:
        """How many images the network sees for each record."""
        return self.views + self.mixups + self.pool_mixups

    @property
    def uses_pool(self) -> bool:
        return bool(self.pool_mixups or self.pool_epochs)


class FedAvgSettings(Section):
    rounds: int = Field(default=1, ge=1, le=10_000)
    """All rounds share one budget, and `local.epochs`."""


class FedCvaeSettings(Section):
    width: int = Field(default=128, ge=1, le=8192)
    """Of the hidden layers."""
    latent: int = Field(default=16, ge=1, le=1024)
    """The size of the code."""
    steps: int = Field(default=300, ge=1, le=1_000_000)
    """Of DP-SGD."""
    sample_rate: float = Field(default=0.05, ge=1e-6, le=1)
    """Of DP-SGD."""
    learning_rate: float = Field(default=0.005, gt=0, le=1)
    """Adam's peak rate."""


class DenseSettings(Section):
    rounds: int = Field(default=60, ge=1, le=100_000)
    """In each, the generator gets new noise, and then the student learns."""
    steps: int = Field(default=4, ge=1, le=10_000)
    """Of the generator, in each round."""
    batch_size: int = Field(default=32, ge=2, le=65_536)
    """Images in each step."""
    width: int = Field(default=16, ge=1, le=1024)
    """Of the generator's last layer."""
    learning_rate: float = Field(default=0.01, gt=0, le=1)
    """The generator's."""
    statistics_weight: float = Field(default=0.5, ge=0)
    """Of the BatchNorm loss."""
    boundary_weight: float = Field(default=0.5, ge=0)
    """Of the disagreement loss."""
    student_rate: float = Field(default=0.001, gt=0, le=1)
    """The student's learning rate."""
    warm_start: bool = True
    """Start the student from the largest site's teacher, if it is the same network."""
    temperature: float = Field(default=20, gt=0)
    """Of the distillation."""
