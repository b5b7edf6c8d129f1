"""Using a finished run's classifier on new images."""

import os
from collections.abc import Container, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedgen import files, metrics
from fedgen.classifier.calibration import Probabilities
from fedgen.classifier.choice import Card, Own, Reading, codec_for_sites
from fedgen.classifier.storage import load_classifier, read_card, read_familiarity
from fedgen.classifier.training import probabilities, with_latents
from fedgen.config.data import DataSettings, ImageSpec
from fedgen.config.loading import changed, given_values
from fedgen.config.settings import Settings
from fedgen.data import readers, sources
from fedgen.data.images import ImageSet
from fedgen.data.people import HOW_TO_NAME_PEOPLE
from fedgen.data.splits import single
from fedgen.devices import choose_device, keep_freed_memory
from fedgen.encoders import cache
from fedgen.errors import FedgenError
from fedgen.formatting import counted, listing
from fedgen.progress import Notice, Progress, silent
from fedgen.runs.draft import CLASSIFIER
from fedgen.runs.folder import RunFolder, read_run
from fedgen.runs.operating import checked_thresholds, labels_under
from fedgen.runs.result import Result, with_hits
from fedgen.runs.scoring import means_by, scores_of

Trained = str | os.PathLike[str] | Result
# Up to this share of ordinary images may be flagged.
_FEW_UNFAMILIAR = 0.1


def path_of(run: Trained) -> Path:
    if not isinstance(run, str | os.PathLike | Result):
        raise FedgenError(f"The run is given as a {type(run).__name__}; give its folder or its Result first.")
    return files.user_path(run.folder if isinstance(run, Result) else run)


def run_of(run: Trained) -> RunFolder | None:
    """Also where its classifier's file is named. None for a lone classifier."""
    if (path := path_of(run)).is_file():
        path = path.resolve() if path.is_symlink() else path
        with suppress(FedgenError):  # the file is of use without its run
            return read_run(path.parent) if path.name == CLASSIFIER else None
        return None
    if path.suffix == ".safetensors":
        raise FedgenError(f"There is no classifier at {path}; check the path.")
    return read_run(path)


def classifier_file(run: Trained) -> Path:
    if (folder := run_of(run)) is None:
        return path_of(run)
    if not folder.classifier.exists():
        raise FedgenError(f"The run in {folder.path} has no classifier yet; repeat its command to finish it.")
    return folder.classifier


def card_of(run: Trained) -> Card:
    """What the first releases left out of a card is taken from its run, if it lies in one."""
    card = read_card(classifier_file(run))
    if card.reading or (folder := run_of(run)) is None:
        return card
    unlearned = folder.read_result().unlearned if folder.result.exists() else ()
    return card.model_copy(update={"reading": Reading.of(folder.settings.data), "unlearned": unlearned})


def features_for(run: Trained, progress: Progress) -> AbstractContextManager[None]:
    """A lone classifier is what a site has, and a site keeps no features. With a run's, they are cached."""
    return nullcontext() if run_of(run) else cache.kept_in(None, progress)


def load(run: Trained, *, classifier: Own | None = None) -> nn.Module:
    """The trained classifier of a run, given by its folder, its result or its `classifier.safetensors`.

    It is on the CPU and in eval mode, and maps float images N×C×H×W in [0, 1] to logits, in the order of its
    attribute `classes`. If the run trained a classifier of your own, pass the same module or function as
    `classifier`.
    """
    model, card = load_classifier(classifier_file(run), classifier)
    model.classes = card.classes  # type: ignore[assignment]
    return model


@dataclass(frozen=True, eq=False)
class Predictions:
    """`probabilities` is N×classes, and `labels` index the `classes`. Images in memory have no `files`.

    Where the rows are `people`, there are no `files` either. `unfamiliar` is None if the classifier cannot
    tell.
    """

    files: tuple[str, ...] = field(repr=False)
    classes: tuple[str, ...]
    probabilities: NDArray[np.floating]
    labels: NDArray[np.int64] = field(repr=False)
    unfamiliar: NDArray[np.bool_] | None = field(repr=False)
    people: tuple[str, ...] | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class Scores:
    """The fields of `fedgen evaluate --json`. A score that the images cannot give is None."""

    format: int = field(default=1, repr=False)
    skipped: int = field(repr=False)
    images: int
    people: int | None = None
    private: bool = field(repr=False)
    confidence: float = field(repr=False)
    accuracy: float
    balanced_accuracy: float
    auroc: float | None
    calibration_error: float
    unfamiliar: int | None
    intervals: dict[str, list[float] | None] = field(repr=False)
    classes: list[dict[str, Any]] = field(repr=False)
    confusion: list[list[int]] | None = field(repr=False)
    operating_points: list[dict[str, Any]] | None = field(repr=False)
    by_person: dict[str, Any] | None = field(repr=False)


def predict(
    run: Trained,
    source: Any,
    *,
    settings: Mapping[str, Any] | None = None,
    classifier: Own | None = None,
    thresholds: Mapping[str, float] | None = None,
    by_person: bool = False,
    progress: Progress = silent,
) -> Predictions:
    """Classify every image in `source`: a path, an array or a list of images, or a data set.

    `run` and `classifier` are as for `load`, and `settings` such as `{"data.window": "40,400"}` say how to
    read the images. By default, pixels are read as the classifier's own were. A class in `thresholds` is the
    label when its probability reaches that value, and otherwise is not.
    """
    reading, model = _opened(run, source, settings, classifier, progress)
    card = card_of(run)
    limits = checked_thresholds(thresholds or {}, card.classes)
    pictures, request = sources.read_unlabelled(reading.data, progress, data=source, finds_people=by_person)
    people = None
    if by_person:
        people, owners = _by_person(pictures, dict(request.identifiers.values()))
    found, unfamiliar = _applied(run, model, pictures, reading.device, progress)
    if people:
        found = means_by(owners, found)
        unfamiliar = None if unfamiliar is None else np.bincount(owners, unfamiliar) > 0
    lost = [label for label, name in enumerate(card.classes) if limits and name in card.unlearned]
    labels = labels_under(limits, found, card.calibration.evidence(found), lost)
    return Predictions(
        () if people else pictures.files or (), card.classes, found, labels, unfamiliar, people
    )


def evaluate(
    run: Trained,
    source: Any,
    *,
    settings: Mapping[str, Any] | None = None,
    classifier: Own | None = None,
    sensitivity: float | None = None,
    progress: Progress = silent,
) -> Scores:
    """Score the classifier on `source`, or on its test split if it has one. **The scores are not private.**

    `source` is a path, `(images, labels)` or a data set. The other arguments are as for `predict`. With a
    `sensitivity`, the scores have each class's operating point for it.
    """
    if sensitivity is not None and not (isinstance(sensitivity, int | float) and 0 < sensitivity <= 1):
        raise FedgenError(
            f"The sensitivity cannot be {sensitivity!r}; give a share above 0 and up to 1, such as 0.9."
        )
    reading, model = _opened(run, source, settings, classifier, progress)
    images, skipped = sources.read_for_scoring(reading.data, progress, data=source)
    trained = (folder := run_of(run)) and folder.trained_marks()
    if trained and reading.data.copies == "drop":
        images = _untrained(images, trained, progress)
    found, unfamiliar = _applied(run, model, images, reading.device, progress)
    scores = scores_of(images, found, card_of(run).calibration, sensitivity)
    lost = card_of(run).unlearned
    if weak := [one for one in metrics.barely_recognised(scores) if one["name"] not in lost]:
        progress(Notice(f"Warning: the classifier barely recognises {with_hits(weak)}."))
    is_unchecked = not trained and isinstance(source, str | os.PathLike)
    if is_unchecked and _scores_training_images(run, str(source), reading.data):
        progress(
            Notice(
                f"Warning: {source} has no test split. If the classifier was trained on it, these scores "
                "include its training images and may be too high; score on other images."
            )
        )
    return Scores(
        skipped=len(skipped), unfamiliar=None if unfamiliar is None else int(unfamiliar.sum()), **scores
    )


def _applied(
    run: Trained, model: nn.Module, images: ImageSet, device: str, progress: Progress
) -> tuple[Probabilities, NDArray[np.bool_] | None]:
    """The calibrated probabilities, and which images are unfamiliar."""
    card = card_of(run)
    codec = codec_for_sites(model, card) if card.front else None
    familiarity = codec and read_familiarity(classifier_file(run), codec)
    with features_for(run, progress):
        if not (codec and familiarity):
            return card.calibration.applied(
                probabilities(model, images.images, choose_device(device), progress)
            ), None
        found, latents = with_latents(model, images.images, choose_device(device), progress)
    unfamiliar = familiarity.unfamiliar(codec, latents, images.images)
    if unfamiliar.mean() > _FEW_UNFAMILIAR:
        share = f"{unfamiliar.sum():,} of the {counted(len(images), 'image')}"
        progress(
            Notice(
                f"Warning: {share} look unlike those trained on; check the source, and how pixels are read."
            )
        )
    return card.calibration.applied(found), unfamiliar


def _by_person(images: ImageSet, identifiers: Mapping[int, str]) -> tuple[tuple[str, ...], NDArray[np.intp]]:
    """Each row's name, and each image's row. A file that names nobody is a row of its own."""
    if images.people is None or not identifiers:
        raise FedgenError(f"As they are read now, the images name no people; {HOW_TO_NAME_PEOPLE}.")
    numbers, first, owners = np.unique(images.people, return_index=True, return_inverse=True)
    files = images.files or ("",) * len(images)
    return tuple(
        identifiers.get(one) or files[at] for one, at in zip(numbers.tolist(), first, strict=True)
    ), owners


def _opened(
    run: Trained, source: object, changes: Mapping[str, Any] | None, own: Own | None, progress: Progress
) -> tuple[Settings, nn.Module]:
    keep_freed_memory()
    card = card_of(run)
    settings = for_source(card, source, changes, progress)
    if (folder := run_of(run)) and (names := folder.settings.data.rename):
        settings = changed(settings, {"data.rename": names | (settings.data.rename or {})})
    if card.unlearned:
        lost = listing(card.unlearned)
        progress(Notice(f"Warning: the classifier saw no example of {lost}, and will miss such images."))
    return settings, load(run, classifier=own)


def _untrained(images: ImageSet, trained: Container[bytes], progress: Progress) -> ImageSet:
    is_new = np.array([mark not in trained for mark in images.marks])
    remedy = "set data.copies=keep to score on them too"
    if not is_new.any():
        raise FedgenError(f"The run was trained on every one of these images; give others, or {remedy}.")
    if not is_new.all():
        share = f"{np.count_nonzero(~is_new):,} of the {counted(len(images), 'image')}"
        progress(Notice(f"Warning: leaving out {share}, as the run was trained on them; {remedy}."))
    return images.where(is_new)


def _scores_training_images(run: Trained, source: str, data: DataSettings) -> bool:
    """Whether `source` may be one that the classifier was trained on, with no other split to score."""
    if readers.is_named(source):
        return False
    if folder := run_of(run):
        data = folder.settings.data
        own = {files.user_path(name).resolve() for name in data.sites or [data.source]}
        if files.user_path(source).resolve() not in own:
            return False
    elif not card_of(run).is_adapted:
        return False
    try:
        with sources.opened_request(data, silent) as request:
            return not single(source, request).listings("test", "val")
    except FedgenError:  # the source has changed, and the run's settings no longer fit it
        return False


def for_source(card: Card, source: object, changes: Mapping[str, Any] | None, progress: Progress) -> Settings:
    """Those with which a classifier reads `source`. A stated range or window replaces both of its own."""
    given = given_values(changes)
    if not (card.reading or given.keys() & {f"data.{name}" for name in Reading.model_fields}):
        progress(
            Notice(
                "Warning: this classifier is from an earlier fedgen, and does not say how it reads pixels; "
                "give data.range, data.window or data.background again if it was trained with one."
            )
        )
    replaced = {"range", "window"} if given.keys() & {"data.range", "data.window"} else None
    kept = card.reading.model_dump(exclude=replaced) if card.reading else {}
    origin = os.fspath(source) if isinstance(source, str | os.PathLike) else "the data given"
    data = DataSettings(source=origin, **ImageSpec.of(card)._asdict(), **kept)
    settings = changed(Settings(data=data), given)
    if key := ImageSpec.of(data).first_difference(ImageSpec.of(settings.data)):
        raise FedgenError(f"The run's classifier fixes {key}; leave that setting out.")
    return settings
