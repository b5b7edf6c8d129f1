"""What is done to private data, stated apart from any accountant."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Gaussian(Frozen):
    """Gaussian releases whose (sensitivity / noise)² add up to `mu_squared` for any one record."""

    mechanism: Literal["gaussian"] = "gaussian"
    name: str = Field(max_length=64)
    mu_squared: float = Field(gt=0)


class PoissonSgd(Frozen):
    """DP-SGD in which every record joins each step independently, with probability `sample_rate`."""

    mechanism: Literal["poisson_sgd"] = "poisson_sgd"
    name: str = Field(max_length=64)
    noise_multiplier: float = Field(gt=0)
    sample_rate: float = Field(gt=0, le=1)
    steps: int = Field(ge=1)


Event = Annotated[Gaussian | PoissonSgd, Field(discriminator="mechanism")]
