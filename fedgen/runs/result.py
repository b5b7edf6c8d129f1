"""What a run found: the content of result.json."""

from html import escape
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from fedgen.config.baselines import caveat
from fedgen.data.sources import Evaluation
from fedgen.formatting import at_most, duration, percent, unit_noun

FORMAT = 1

Status = Literal["ok", "failed", "rejected", "refused", "missing", "revoked"]


class Comparison(BaseModel):
    """A site's `federated`, `alone` and perhaps `adapted` classifiers, on its own test images or on all.

    `weight` is that of the synthetic samples. `elsewhere` has accuracies on each other site's test images.
    """

    model_config = ConfigDict(frozen=True)

    private: Literal[False] = False
    images: int
    own_images: bool
    weight: float | None
    metrics: dict[str, dict[str, Any]]
    elsewhere: dict[str, dict[str, float]] = {}

    @property
    def accuracies(self) -> dict[str, float]:
        return {kind: found["accuracy"] for kind, found in self.metrics.items()}


class Client(BaseModel):
    """`epsilon` is None with privacy off, and for a client whose release is not in the run."""

    model_config = ConfigDict(frozen=True)

    name: str
    status: Status
    epsilon: float | None = None
    delta: float | None = None
    upload_bytes: int = 0
    unmodelled: tuple[str, ...] = ()
    scores: dict[str, float] | None = None
    comparison: Comparison | None = None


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
    def site_scores(self) -> dict[str, float]:
        """The mean of the clients' `scores`."""
        scored = [client.scores for client in self.clients if client.scores]
        return {kind: fmean(one[kind] for one in scored) for kind in next(iter(scored), {})}

    @property
    def has_stricter_sites(self) -> bool:
        spent = [client.epsilon for client in self.clients if client.epsilon is not None]
        return bool(spent) and min(spent) < 0.999 * max(spent)

    @property
    def guarantee(self) -> str:
        spent = [client for client in self.clients if client.epsilon is not None]
        if not spent:
            return "NOT PRIVATE (privacy.epsilon=inf)"
        if not self.private:
            return "NOT PRIVATE (privacy.reproducible=true seeds the noise)"
        epsilon, unit = at_most(max(client.epsilon or 0 for client in spent)), unit_noun(self.unit)
        weakest = " (the weakest; some sites chose a stricter ε)" if self.has_stricter_sites else ""
        stated = f"ε={epsilon}, δ={spent[0].delta:g} for each {unit}, over all that its site released"
        return ". ".join(filter(None, [stated + weakest, caveat([self.strategy])]))

    @property
    def method(self) -> str:
        variant = ", ".join(f"{part} {kind}" for part, kind in self.variant.items())
        samples = f", {self.samples:,} synthetic samples" if self.samples else ""
        return f"{self.strategy}{f' ({variant})' if variant else ''}{samples}"

    def _summary(self) -> dict[str, str]:
        lines = {"Accuracy": "not measured"}
        if self.accuracy is not None:
            images, balanced = str(self.evaluation).replace("_", "-"), self.metrics["balanced_accuracy"]
            lines["Accuracy"] = f"{percent(self.accuracy)} on {images} images (balanced: {percent(balanced)})"
        if means := self.site_scores:
            lines["Mean site"] = ", ".join(f"{percent(mean)} {kind}" for kind, mean in means.items())
        used = sum(client.status == "ok" for client in self.clients)
        return lines | {
            "Privacy": self.guarantee,
            "Method": self.method,
            "Clients": f"{used:,} of {len(self.clients):,}",
            "Time": duration(self.seconds),
            "Folder": str(self.folder),
        }

    def __repr__(self) -> str:
        return "\n".join(f"{name + ':':<11}{text}" for name, text in self._summary().items())

    __str__ = __repr__

    def _repr_html_(self) -> str:
        rows = (f"<tr><th>{name}</th><td>{escape(text)}</td></tr>" for name, text in self._summary().items())
        return f"<table>{''.join(rows)}</table>"
