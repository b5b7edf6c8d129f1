"""What is done to private data, stated apart from any accountant."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedgen.formatting import counted


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Gaussian(Frozen):
    """Gaussian releases whose (sensitivity / noise)² add up to `mu_squared` for any one record."""

    mechanism: Literal["gaussian"] = "gaussian"
    name: str = Field(max_length=64)
    mu_squared: float = Field(gt=0)


class PoissonSgd(Frozen):
    """DP-SGD in which every record joins each step independently, with probability `sample_rate`.

    Each time, it reaches a secret one of the disjoint `submodels`, and the parameters that they have in
    common. Those get the part `shared` of the squared clip norm.
    """

    mechanism: Literal["poisson_sgd"] = "poisson_sgd"
    name: str = Field(max_length=64)
    noise_multiplier: float = Field(gt=0)
    sample_rate: float = Field(gt=0, le=1)
    steps: int = Field(ge=1)
    submodels: int = Field(default=1, ge=1)
    shared: float = Field(default=0, ge=0, lt=1)


class BalancedSgd(Frozen):
    """DP-SGD in `participations` epochs, in each of which every record joins one secret step."""

    mechanism: Literal["balanced_sgd"] = "balanced_sgd"
    name: str = Field(max_length=64)
    noise_multiplier: float = Field(gt=0)
    participations: int = Field(ge=1)
    steps: int = Field(ge=1)

    @model_validator(mode="after")
    def _epochs_have_steps(self) -> Self:
        if self.participations > self.steps:
            raise ValueError("a record cannot join more steps than there are")
        return self

    @property
    def epoch(self) -> int:
        """The steps of the shortest epoch. A longer one hides a record better."""
        return self.steps // self.participations


Sgd = PoissonSgd | BalancedSgd
Event = Annotated[Gaussian | Sgd, Field(discriminator="mechanism")]


def mechanism_of(event: Event) -> tuple[str, str]:
    """Its name and its figures, for people."""
    if isinstance(event, Gaussian):
        return "Gaussian", f"μ² = {event.mu_squared:.3g}"
    if isinstance(event, BalancedSgd):
        sampling = f"each unit in {event.participations:,} of them"
    else:
        sampling = f"Poisson rate {event.sample_rate:g}"
        sampling += f", {event.submodels:,} submodels" if event.submodels > 1 else ""
    return (
        "DP-SGD",
        f"{counted(event.steps, 'step')}, {sampling}, noise multiplier {event.noise_multiplier:.3g}",
    )
