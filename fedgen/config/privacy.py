"""The settings of the guarantee."""

import math
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from fedgen.config.base import Section
from fedgen.config.data import MAX_SITES

Accountant = Literal["pld", "rdp"]


class PrivacySettings(Section):
    """The guarantee, and how DP-SGD is sampled and accounted; see docs/privacy.md."""

    epsilon: float = Field(default=10, gt=0, allow_inf_nan=True)
    """For all that a site releases in one job: 0.01 to 500, or `inf` for no privacy."""
    delta: float = Field(default=1e-5, gt=0, lt=1)
    """At least 1e-11. Keep it well under one over the number of records."""
    unit: Literal["auto", "record", "group"] = "auto"
    """`auto` is each person that the data names, and otherwise each image. `group` needs people."""
    noise: Literal["local", "shared"] = "local"
    """With `shared`, a site adds a share of the noise on its sums, and [trusts the others](sharing.md)."""
    honest: int | None = Field(default=None, ge=1, le=MAX_SITES)
    """With shared noise, how many sites are trusted to keep their keys and noise secret: all but one."""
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

    @model_validator(mode="after")
    def _has_noise_to_share(self) -> Self:
        if self.is_shared and math.isinf(self.epsilon):
            raise ValueError("privacy.epsilon=inf has no noise to share; leave out privacy.noise=shared")
        if self.honest and not self.is_shared:
            raise ValueError("privacy.honest has no effect without privacy.noise=shared; leave it out")
        return self

    @property
    def is_shared(self) -> bool:
        return self.noise == "shared"

    @property
    def by_person(self) -> bool:
        return self.unit != "record" and math.isfinite(self.epsilon)

    @property
    def private(self) -> bool:
        return math.isfinite(self.epsilon) and not self.reproducible
