"""The strategies' names, and the settings of those that FedDiff is compared with."""

import difflib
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


def plug_in(name: str) -> EntryPoint | None:
    """The entry point of an installed strategy, or None for a built-in one."""
    if name in BUILT_IN:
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


class LocalSettings(Section):
    """A classifier's training at a site. What is left open depends on the strategy and on privacy."""

    epochs: float | None = Field(default=None, gt=0, le=10_000)
    sample_rate: float | None = Field(default=None, ge=1e-4, le=1)
    batch_size: int = Field(default=64, ge=2, le=65_536)
    learning_rate: float | None = Field(default=None, gt=0, le=100)
    views: int = Field(default=1, ge=1, le=256)
    augment: Augmentations = ()
    mixups: int = Field(default=0, ge=0, le=256)
    pool_mixups: int = Field(default=0, ge=0, le=256)
    pool_epochs: int = Field(default=0, ge=0, le=100)
    pool_share: float | None = Field(default=None, ge=0.01, le=0.9)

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


class FedCvaeSettings(Section):
    width: int = Field(default=128, ge=1, le=8192)
    latent: int = Field(default=16, ge=1, le=1024)
    steps: int = Field(default=300, ge=1, le=1_000_000)
    sample_rate: float = Field(default=0.05, ge=1e-6, le=1)
    learning_rate: float = Field(default=0.005, gt=0, le=1)


class DenseSettings(Section):
    rounds: int = Field(default=60, ge=1, le=100_000)
    steps: int = Field(default=8, ge=1, le=10_000)
    batch_size: int = Field(default=32, ge=2, le=65_536)
    width: int = Field(default=16, ge=1, le=1024)
    learning_rate: float = Field(default=0.02, gt=0, le=1)
    statistics_weight: float = Field(default=0.5, ge=0)
    boundary_weight: float = Field(default=0.5, ge=0)
    student_rate: float = Field(default=0.002, gt=0, le=1)
    temperature: float = Field(default=20, gt=0)
