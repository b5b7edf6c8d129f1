"""What a site's owner allows. It comes from the owner alone: never from a kit or from the server."""

import re
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    model_validator,
)

from fedgen.config.base import listed
from fedgen.errors import FedgenError

NO_ROSTER = "none"
Fingerprint = Annotated[str | None, AfterValidator(lambda text: text and "".join(text.split()).lower())]
Names = Annotated[
    list[str], AfterValidator(lambda names: ",".join(names).split(",")), BeforeValidator(listed)
]


class Limits(BaseModel):
    """Each field is an option of `fedgen client` and a key of a SuperNode's `--node-config`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_epsilon: StrictFloat = Field(
        title="E", description="State the total ε that this site allows over all its jobs, such as 10."
    )
    epsilon: float | None = Field(
        default=None, strict=True, title="E", description="Answer at this ε, where the job's is larger."
    )
    roster: Fingerprint = Field(
        default=None,
        title="FINGERPRINT",
        description="Share the noise with exactly these sites; see `fedgen roster`. Or `none`.",
    )
    max_delta: StrictFloat = Field(default=1e-4, title="D", description="The total δ.")
    max_parameters: StrictInt = Field(
        default=25_000_000, title="N", description="The largest model to train."
    )
    max_steps: StrictInt = Field(
        default=100_000,
        title="N",
        description="The longest training, in steps of up to a tenth of the images.",
    )
    allow_non_private: StrictBool = Field(
        default=False, description="Accept a job with privacy off or seeded noise."
    )
    require_group: StrictBool = Field(
        default=False, description="Take part only if the job and the data protect every image's person."
    )
    allow_weak_data: StrictBool = Field(
        default=False,
        description="Take part with very few people or images, nearly blank ones, or most left out.",
    )
    accept_classes: StrictBool = Field(
        default=False, description="Try another class list, after one that left out most of the data."
    )
    allow_strategy: Names = Field(
        default=[],
        title="NAME",
        description="Accept this strategy besides feddiff. MODULE:NAME is imported, and sees your images.",
    )
    allow_denoiser: str | None = Field(
        default=None,
        title="MODULE:FUNCTION",
        description="Import and train this denoiser, if the job names it.",
    )

    @model_validator(mode="after")
    def _within_bounds(self) -> Self:
        if not self.max_epsilon > 0:
            raise FedgenError(f"--max-epsilon cannot be {self.max_epsilon:g}; give a number above 0.")
        if self.epsilon is not None and not 0.01 <= self.epsilon <= 500:
            raise FedgenError(f"--epsilon cannot be {self.epsilon:g}; give a number from 0.01 to 500.")
        if self.roster is not None and not re.fullmatch(f"[0-9a-f]{{64}}|{NO_ROSTER}", self.roster):
            raise FedgenError("--roster takes all 64 digits of the fingerprint that `fedgen roster` prints.")
        if not 0 < self.max_delta < 1:
            raise FedgenError(f"--max-delta cannot be {self.max_delta:g}; give a number between 0 and 1.")
        if min(self.max_parameters, self.max_steps) < 0:
            raise FedgenError("--max-parameters and --max-steps cannot be negative; give 0 or more.")
        return self
