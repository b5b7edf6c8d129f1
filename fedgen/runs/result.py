"""What a run found: the content of result.json."""

from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field

from fedgen.config.baselines import caveat
from fedgen.config.settings import PictureKind
from fedgen.data.sources import Evaluation
from fedgen.formatting import at_most, duration, listing, measure_name, percent, protected, scored_images
from fedgen.metrics import Measure, barely_recognised, class_sizes, headline
from fedgen.privacy.assumption import Assumption

FORMAT = 1
_MOST_WEAK_CLASSES = 10
PREVIEWS = (
    "only previews; for real ones, run `fedgen pretrain PUBLIC codec.kind=encoder --out BUNDLE`, "
    "and repeat the run's command with public.bundle=BUNDLE"
)
COMPARED = ("alone", "federated", "adapted")

Status = Literal["ok", "failed", "rejected", "refused", "missing", "revoked", "outlier"]
Points = list[tuple[float, float]]


class Comparison(BaseModel):
    """A site's `federated`, `alone` and perhaps `adapted` classifiers, on its own test images or on all.

    `weight` is that of the synthetic samples. `elsewhere` has scores on each other site's test images.
    Those and the `accuracies` are in the `measure`, which was always plain accuracy before it was stored.
    """

    model_config = ConfigDict(frozen=True)

    private: Literal[False] = False
    measure: Measure = "accuracy"
    images: int
    people: int | None = None
    own_images: bool
    weight: float | None
    metrics: dict[str, dict[str, Any]]
    elsewhere: dict[str, dict[str, float]] = {}

    @property
    def accuracies(self) -> dict[str, float]:
        return {kind: found[self.measure] for kind, found in self.metrics.items()}


class Client(BaseModel):
    """`epsilon` is None with privacy off, and for a client whose release is not in the run.

    `untrained` has the networks that the job planned, and that the client was too small to train. `agreement`
    is None where it was not checked, and a site that contradicts the others has a `contradiction`.
    """

    model_config = ConfigDict(frozen=True)

    name: str
    status: Status
    epsilon: float | None = None
    delta: float | None = None
    upload_bytes: int = 0
    unmodelled: tuple[str, ...] = ()
    untrained: tuple[str, ...] = ()
    agreement: float | None = None
    contradiction: str | None = None
    scores: dict[str, float] | None = None
    comparison: Comparison | None = None


class UsedEncoder(BaseModel):
    """A pretrained encoder. The guarantee says nothing about the images that it was trained on."""

    model_config = ConfigDict(frozen=True)

    name: str
    weights: str
    resolution: int
    training_data: Literal["public"] = "public"


class Pictures(BaseModel):
    """The stored ones. `accuracy` is the picture score. Like its `metrics`, it is not private.

    Nor is `unprotected`, the number of a simulation's private images that the bundle holds too.
    """

    model_config = ConfigDict(frozen=True)

    kind: PictureKind
    count: int
    size: tuple[int, int]
    accuracy: float | None = None
    metrics: dict[str, Any] = {}
    unprotected: int = 0


class Curves(BaseModel):
    """For the report's plots, by class. `reliability` has a point for each bin, of so many `sizes` images."""

    model_config = ConfigDict(frozen=True)

    roc: dict[str, Points]
    precision_recall: dict[str, Points]
    reliability: Points
    sizes: list[int]


class Result(BaseModel):
    """The fields of result.json, which docs/running.md describes, and the run's `folder`.

    `notices` are those of the call that returned it. They can name files and true counts, so none is stored.
    With shared noise, `rosters` has what the guarantee assumes of each.
    """

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    strategy: str
    variant: dict[str, str]
    encoder: UsedEncoder | None = None
    private: bool
    unit: str
    epsilon: float | None = None
    delta: float | None = None
    rosters: tuple[Assumption, ...] = ()
    accuracy: float | None
    evaluation: Evaluation | None
    metrics: dict[str, Any]
    curves: Curves | None = Field(default=None, repr=False)
    pooled_scores: dict[str, Any] | None = None
    noise_multiplier: float | None = None
    leakage: dict[str, Any] | None = None
    pictures: Pictures | None = None
    uneven: bool = False
    samples: int
    unlearned: tuple[str, ...] = ()
    assumed_public: tuple[str, ...]
    seconds: float
    stages: dict[str, float]
    versions: dict[str, str]
    clients: tuple[Client, ...]
    folder: Path = Field(default=Path(), exclude=True)
    notices: tuple[str, ...] = Field(default=(), exclude=True)

    def __eq__(self, other: object) -> bool:
        """A run's result is the same whichever call returned it."""
        return isinstance(other, Result) and vars(self) | {"notices": other.notices} == vars(other)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def measure(self) -> Measure:
        """The key in `metrics` of the score to lead with."""
        return headline(class_sizes(self.metrics), uneven=self.uneven or self.site_measure != "accuracy")

    @property
    def used(self) -> list[Client]:
        """The clients whose release is in the run."""
        return [client for client in self.clients if client.status == "ok"]

    @property
    def comparisons(self) -> dict[str, Comparison]:
        return {client.name: client.comparison for client in self.clients if client.comparison}

    @property
    def site_measure(self) -> Measure:
        """That of the clients' `scores`."""
        return next((one.measure for one in self.comparisons.values()), "accuracy")

    @property
    def weak_classes(self) -> list[dict[str, Any]]:
        """The scores of the classes that were learned, and yet are barely recognised. Not private."""
        return [one for one in barely_recognised(self.metrics) if one["name"] not in self.unlearned]

    @property
    def shortcomings(self) -> list[str]:
        """Sentences on sites that contradict the others, and on lost and barely recognised classes."""
        sentences = [
            f"{one.name} contradicts the other sites: {one.contradiction}. "
            + (
                "It is left out; server.outliers=keep takes it back."
                if one.status == "outlier"
                else "It was kept."
            )
            for one in self.clients
            if one.contradiction
        ]
        if self.unlearned:
            lack = "too few to stand out from the noise" if self.epsilon else "too few to learn from"
            lost = listing(self.unlearned)
            sentences.append(f"The classifier cannot recognise {lost}, of which the sites had {lack}.")
        if self.weak_classes:
            sentences.append(f"The classifier barely recognises {with_hits(self.weak_classes)}.")
        return sentences

    @property
    def agreement_line(self) -> str:
        """Empty if there is nobody to compare with."""
        judged = [one for one in self.clients if one.status in ("ok", "outlier")]
        checked = [one.agreement for one in judged if one.agreement is not None]
        if len(judged) < 2:
            return ""
        parts = [f"from {min(checked):.2f} to {max(checked):.2f}"] if checked else []
        if unchecked := [one.name for one in judged if one.agreement is None]:
            shared = {site for roster in self.rosters for site in roster.sites}
            causes = dict.fromkeys(
                "the noise is shared" if name in shared else "too few sites show the same classes clearly"
                for name in unchecked
            )
            whom = f" for {listing(unchecked, 4)}" if checked else ""
            has_means = self.strategy == "statistics" or self.variant.get("start", "noise") != "noise"
            parts.append(
                f"not checked{whom}, as {' or '.join(causes) if has_means else 'no site sent class means'}"
            )
        return "; ".join(parts)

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
        epsilon = at_most(max(client.epsilon or 0 for client in spent))
        weakest = " (the weakest; some sites chose a stricter ε)" if self.has_stricter_sites else ""
        stated = (
            f"ε={epsilon}, δ={spent[0].delta:g} for {protected(self.unit)}, over all that its site released"
        )
        assumed = [roster.sentence for roster in self.rosters]
        return ". ".join(filter(None, [stated + weakest, *assumed, caveat([self.strategy])]))

    @property
    def parts(self) -> list[str]:
        """Of the variant, in words, with how many sites trained one that only some did."""

        def where(part: str) -> str:
            sites = sum(part not in client.untrained for client in self.used)
            return f" at {sites:,} of {len(self.used):,} sites" if 0 < sites < len(self.used) else ""

        return [f"{part} {kind}{where(part)}" for part, kind in self.variant.items()]

    @property
    def method(self) -> str:
        variant = ", ".join(self.parts)
        samples = f", {self.samples:,} synthetic samples" if self.samples else ""
        return f"{self.strategy}{f' ({variant})' if variant else ''}{samples}"

    def score_line(self, written: Callable[[float], str] = percent) -> tuple[str, str]:
        """The headline measure's name, and its value with the other measure's."""
        if self.accuracy is None:
            return "Accuracy", "not measured, as there are no test images"
        kind = str(self.evaluation).replace("_", "-")
        images = scored_images(self.metrics["images"], self.metrics.get("people"), kind)
        plain = written(self.accuracy)
        balanced = written(self.metrics["balanced_accuracy"])
        if self.measure == "accuracy":
            return "Accuracy", f"{plain} on {images} (balanced: {balanced}; scores are not private)"
        return "Balanced accuracy", f"{balanced} on {images} (plain: {plain}; scores are not private)"

    @property
    def picture_line(self) -> str:
        """The picture score, and what previews are."""
        parts = []
        if self.pictures and self.pictures.accuracy is not None:
            learned = f"a fresh CNN that saw only the {self.pictures.count:,} pictures"
            parts.append(f"{percent(self.pictures.accuracy)} accuracy for {learned} (the picture score)")
        if self.pictures and self.pictures.kind == "previews":
            parts.append(PREVIEWS)
        return "; ".join(parts)

    def _summary(self) -> dict[str, str]:
        lines = {"Warning": " ".join(self.shortcomings)} if self.shortcomings else {}
        lines.update([self.score_line()])
        if self.picture_line:
            lines["Pictures"] = self.picture_line
        if means := self.site_scores:
            scores = ", ".join(f"{percent(mean)} {kind}" for kind, mean in means.items())
            lines["Mean site"] = f"{scores} ({measure_name(self.site_measure)})"
        return lines | {
            "Privacy": self.guarantee,
            "Method": self.method,
            "Clients": f"{len(self.used):,} of {len(self.clients):,}",
            "Time": duration(self.seconds),
            "Folder": str(self.folder),
        }

    def __repr__(self) -> str:
        return "\n".join(f"{name + ':':<10} {text}" for name, text in self._summary().items())

    __str__ = __repr__

    def _repr_html_(self) -> str:
        rows = (f"<tr><th>{name}</th><td>{escape(text)}</td></tr>" for name, text in self._summary().items())
        return f"<table>{''.join(rows)}</table>"


def with_hits(classes: Sequence[dict[str, Any]]) -> str:
    """Scored classes for a sentence, each with how many of its images were found."""
    shown = (
        f"{one['name']!r} (found {round(one['sensitivity'] * one['images']):,} of {one['images']:,})"
        for one in classes[:_MOST_WEAK_CLASSES]
    )
    more = len(classes) - _MOST_WEAK_CLASSES
    return ", ".join(shown) + (f" and {more:,} more" if more > 0 else "")
