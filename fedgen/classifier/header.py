"""What a classifier's file states about itself. It is read without the weights, and so without torch."""

from pathlib import Path
from typing import Literal, Self

import safetensors
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedgen.errors import FedgenError
from fedgen.privacy.assumption import Assumption

KEY = "fedgen"


class Header(BaseModel):
    """The part of a card that has the guarantee. A classifier that a site has adapted has `landmarks`."""

    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    network: str = Field(max_length=200)
    private: bool = False
    epsilon: float | None = None
    delta: float | None = None
    unit: Literal["auto", "record", "group"] | None = None
    sharing: Assumption | None = None
    landmarks: int = Field(default=0, ge=0, le=10_000)

    @property
    def is_adapted(self) -> bool:
        return self.landmarks > 0

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                return cls.model_validate_json((file.metadata() or {}).get(KEY, ""))
        except (OSError, ValidationError, safetensors.SafetensorError) as error:
            raise FedgenError(
                f"{path} is missing, damaged, no classifier or from a newer fedgen; restore it."
            ) from error
