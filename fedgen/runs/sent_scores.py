"""The noised confusion matrices that sites send of the classifier, and the scores of their sum."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen import files
from fedgen.classifier.storage import weights_digest
from fedgen.config.baselines import SCORES
from fedgen.errors import FedgenError, ReleaseError
from fedgen.formatting import counted, percent
from fedgen.metrics import Z
from fedgen.privacy.accounting.events import Gaussian
from fedgen.release import Release, open_release
from fedgen.runs.folder import RunFolder

CONFUSION = "confusion"
MOST_CLASSES = 1000
_SHARES = np.linspace(0, 1, 2001)

# A share, and its interval. None if the number that it is a share of does not stand out from the noise.
Share = tuple[float, list[float]] | None


def add_score(run: RunFolder, path: Path, site: str | None = None) -> None:
    """It replaces any that its site has sent before. Over a connection, the `site` is known."""
    try:
        sender = _checked(path, run, weights_digest(run.classifier)).metadata.site
        if sender != (site or sender):
            raise ReleaseError(f"it names another site, {sender}")
    except ReleaseError as error:
        raise FedgenError(f"{'The file' if site else path} cannot be used, because {error}.") from error
    files.copy(path, run.score(sender))


def _checked(path: Path, run: RunFolder, digest: str) -> Release:
    release = open_release(path)
    stated = release.metadata
    if (
        stated.job.strategy != SCORES
        or [type(one) for one in stated.events] != [Gaussian]
        or not stated.epsilon
    ):
        raise ReleaseError("it holds no scores from `fedgen send-scores`")
    if stated.site in run.state.outliers or (run.state.sites or {}).get(stated.site) == "revoked":
        raise ReleaseError(f"the run has left out {stated.site}, whose labels cannot be relied on")
    if stated.run != digest:
        raise ReleaseError("its scores are of another classifier than the run has now")
    release.require({CONFUSION: (len(run.settings.job().classes),) * 2})
    return release


def pooled_scores(run: RunFolder) -> dict[str, Any] | None:
    """Of those for the run's present classifier. A person counts once, divided among their images."""
    if not (paths := sorted(run.score("any").parent.glob("[!.]*.safetensors"))):
        return None
    digest = weights_digest(run.classifier)
    releases = []
    for path in paths:
        with suppress(ReleaseError):
            releases.append(_checked(path, run, digest))
    if not releases:
        return None
    matrix = np.sum([one.tensor(CONFUSION).double().numpy() for one in releases], axis=0)
    variance = sum(
        1 / max(1e-12, event.mu_squared)
        for one in releases
        for event in one.metadata.events
        if isinstance(event, Gaussian)
    )
    sites = {one.metadata.site: one.metadata.epsilon for one in releases}
    return {"sites": sites} | scores_of_confusion(matrix, variance, run.settings.job().classes)


def scores_of_confusion(
    matrix: NDArray[np.float64], variance: float, classes: tuple[str, ...]
) -> dict[str, Any]:
    """Each entry has noise of this `variance`."""
    size, total = len(matrix), float(matrix.sum())
    by_class: list[dict[str, Any]] = []
    for label, name in enumerate(classes):
        found, own, called = matrix[label, label], matrix[label].sum(), matrix[:, label].sum()
        shares = {
            "sensitivity": _share(found, own - found, variance, (size - 1) * variance),
            "specificity": _share(
                total - own - called + found,
                called - found,
                (size - 1) ** 2 * variance,
                (size - 1) * variance,
            ),
        }
        by_class.append({"name": name, "units": max(0.0, float(own))} | _with_intervals(shares))
    right = float(matrix.trace())
    overall = {
        "accuracy": _share(right, total - right, size * variance, size * (size - 1) * variance),
        "balanced_accuracy": _mean(
            [(one["sensitivity"], one["intervals"]["sensitivity"]) for one in by_class]
        ),
    }
    return {"units": max(0.0, total), "confidence": 0.95} | _with_intervals(overall) | {"classes": by_class}


def _share(hits: float, misses: float, noise_on_hits: float, noise_on_misses: float) -> Share:
    """Wilson's interval with the noise's variance added: all shares that these counts do not refute."""
    total = hits + misses
    if total <= Z * math.sqrt(noise_on_hits + noise_on_misses):
        return None
    share = float(np.clip(hits / total, 0, 1))
    variances = (
        total * _SHARES * (1 - _SHARES) + noise_on_hits * (1 - _SHARES) ** 2 + noise_on_misses * _SHARES**2
    )
    possible = _SHARES[(share - _SHARES) ** 2 * total**2 <= Z**2 * variances]
    return share, [float(possible.min(initial=share)), float(possible.max(initial=share))]


def _mean(shares: list[tuple[float | None, list[float]]]) -> Share:
    """Of independent shares, by Newcombe's rule. None unless all are known."""
    known = [(share, ends) for share, ends in shares if share is not None]
    if len(known) < len(shares):
        return None
    mean = float(np.mean([share for share, _ in known]))
    below, above = (
        math.hypot(*(ends[side] - share for share, ends in known)) / len(known) for side in (0, 1)
    )
    return mean, [mean - below, mean + above]


def _with_intervals(shares: dict[str, Share]) -> dict[str, Any]:
    values = {name: one and one[0] for name, one in shares.items()}
    return values | {"intervals": {name: one and one[1] for name, one in shares.items()}}


def in_words(pooled: dict[str, Any]) -> str:
    def stated(key: str) -> str:
        if pooled[key] is None:
            return "lost in the noise"
        return "{} ({} to {})".format(*map(percent, (pooled[key], *pooled["intervals"][key])))

    sites = counted(len(pooled["sites"]), "site")
    plain, balanced = stated("accuracy"), stated("balanced_accuracy")
    return f"Over {sites}, the accuracy is {plain}, and the balanced one {balanced}."
