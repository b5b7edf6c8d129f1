"""What a run found: the content of result.json."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from fedgen.data.sources import Evaluation

FORMAT = 1

Status = Literal["ok", "failed", "rejected", "refused", "missing", "revoked"]


class Client(BaseModel):
    """`epsilon` is None with privacy off, and for a client whose release is not in the run."""

    model_config = ConfigDict(frozen=True)

    name: str
    status: Status
    epsilon: float | None = None
    delta: float | None = None
    upload_bytes: int = 0


class UsedEncoder(BaseModel):
    """A pretrained encoder. The guarantee says nothing about the images that it was trained on."""

    model_config = ConfigDict(frozen=True)

    name: str
    weights: str
    resolution: int
    training_data: Literal["public"] = "public"


class Result(BaseModel):
    """The fields of result.json, and the run's `folder`. docs/running.md describes each."""

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    strategy: str
    variant: dict[str, str]
    encoder: UsedEncoder | None = None
    private: bool
    unit: str
    epsilon: float | None = None
    delta: float | None = None
    accuracy: float | None
    evaluation: Evaluation | None
    metrics: dict[str, Any]
    noise_multiplier: float | None = None
    leakage: dict[str, Any] | None = None
    uneven: bool = False
    samples: int
    unlearned: tuple[str, ...] = ()
    assumed_public: tuple[str, ...]
    seconds: float
    stages: dict[str, float]
    versions: dict[str, str]
    clients: tuple[Client, ...]
    folder: Path = Field(default=Path(), exclude=True)

    @property
    def has_stricter_sites(self) -> bool:
        spent = [client.epsilon for client in self.clients if client.epsilon is not None]
        return bool(spent) and min(spent) < 0.999 * max(spent)
