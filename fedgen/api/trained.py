"""Using a finished run: its classifier on new images, and its releases for more samples."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fedgen import files, metrics
from fedgen.classifier.choice import Own
from fedgen.classifier.storage import load_classifier, read_card
from fedgen.classifier.training import probabilities
from fedgen.config.data import DataSettings, ImageSpec
from fedgen.config.loading import changed, given_values
from fedgen.config.settings import Settings
from fedgen.data import readers, sources
from fedgen.data.images import ImageSet
from fedgen.data.splits import single
from fedgen.devices import choose_device, keep_freed_memory
from fedgen.errors import FedgenError
from fedgen.progress import Notice, Progress, silent
from fedgen.runs.aggregate import used_releases
from fedgen.runs.folder import is_run, read_run
from fedgen.runs.result import Result
from fedgen.strategies import strategy_named
from fedgen.strategies.base import ServerWork

# What decides a classifier's input is kept from its run. What describes the run's own files is not.
_KEPT = {*ImageSpec._fields, "range", "window", "background"}


Trained = str | os.PathLike[str] | Result


def _path(run: Trained) -> Path:
    return files.user_path(run.folder if isinstance(run, Result) else run)


def classifier_file(run: Trained) -> Path:
    if (path := _path(run)).is_file():
        return path
    if path.suffix == ".safetensors":
        raise FedgenError(f"There is no classifier at {path}; check the path.")
    if not (found := read_run(path).classifier).exists():
        raise FedgenError(f"The run in {path} has no classifier yet; repeat its command to finish it.")
    return found


def load(run: Trained, *, classifier: Own | None = None) -> nn.Module:
    """The trained classifier of a run, given by its folder, its result or its `classifier.safetensors`.

    It is on the CPU and in eval mode, and maps float images N×C×H×W in [0, 1] to logits, in the order of its
    attribute `classes`. If the run trained a classifier of your own, pass the same module or function as
    `classifier`.
    """
    model, card = load_classifier(classifier_file(run), classifier)
    model.classes = card.classes  # type: ignore[assignment]
    return model


@dataclass(frozen=True)
class Predictions:
    files: tuple[str, ...]
    classes: tuple[str, ...]
    probabilities: NDArray[np.floating]


def predict(
    run: Path, source: str, overrides: Iterable[str], classifier: Own | None, progress: Progress
) -> Predictions:
    keep_freed_memory()
    settings, model = for_source(run, source, given_values(None, overrides)), load(run, classifier=classifier)
    pictures, _ = sources.read_unlabelled(settings.data, progress)
    found = probabilities(model, pictures.images, choose_device(settings.device), progress)
    return Predictions(pictures.files or (), settings.job().classes, found)


def evaluate(
    run: Path, source: str, overrides: Iterable[str], classifier: Own | None, progress: Progress
) -> dict[str, Any]:
    keep_freed_memory()
    settings, model = for_source(run, source, given_values(None, overrides)), load(run, classifier=classifier)
    images, skipped = sources.read_for_scoring(settings.data, progress)
    found = probabilities(model, images.images, choose_device(settings.device), progress)
    scores = metrics.score(images, found)
    if _scores_training_images(run, source, settings.data):
        progress(
            Notice(
                f"Warning: {source} has no test split. If the classifier was trained on it, these scores "
                "include its training images and may be too high; score on other images."
            )
        )
    return {"format": 1, "skipped": len(skipped)} | scores


def _scores_training_images(run: Path, source: str, data: DataSettings) -> bool:
    """Whether `source` may be one that the classifier was trained on, with no other split to score."""
    if readers.is_named(source):
        return False
    if is_run(path := _path(run)):
        data = read_run(path).settings.data
        own = {files.user_path(name).resolve() for name in data.sites or [data.source]}
        if files.user_path(source).resolve() not in own:
            return False
    elif not read_card(path).is_adapted:
        return False
    try:
        with sources.opened_request(data, silent) as request:
            return not single(source, request).listings("test", "val")
    except FedgenError:  # the source has changed, and the run's settings no longer fit it
        return False


def for_source(run: Trained, source: object, changes: Mapping[str, Any] | None) -> Settings:
    """Those with which the run's classifier reads `source`."""
    known = read_card(path) if (path := _path(run)).is_file() else read_run(path).settings.data
    given = given_values(changes)
    origin = os.fspath(source) if isinstance(source, str | os.PathLike) else "the data given"
    kept = _KEPT - ({"range", "window"} if given.keys() & {"data.range", "data.window"} else set())
    data = DataSettings(source=origin, **known.model_dump(include=kept))
    settings = changed(Settings(data=data), given)
    if key := ImageSpec.of(data).first_difference(ImageSpec.of(settings.data)):
        raise FedgenError(f"The run's classifier fixes {key}; leave that setting out.")
    return settings


def sample(run: Path, count: int, seed: int, progress: Progress, refined: float | None = None) -> ImageSet:
    """Exactly `count` new images, drawn and filtered as the run's own were."""
    keep_freed_memory()
    folder = read_run(run)
    if (synthesise := strategy_named(folder.settings.strategy).synthesise) is None:
        raise FedgenError(f"{run} was made by {folder.settings.strategy}, which has no generator to sample.")
    if not folder.settings.codec.has_pictures:
        raise FedgenError(
            f"{run} was made with codec.pictures=0, so its samples have no pictures to draw; "
            f"their latents are in {folder.synthetic}."
        )
    releases = list(used_releases(folder).values())
    settings = changed(folder.settings, {"seed": seed, "device": "auto"})
    if refined is not None:
        settings = changed(settings, {"sampling.refined": refined})
    wanted = count / (1 - settings.fmf.drop)
    while True:
        # Filtering rounds within each site's class, so a draw can fall a little short.
        wanted = math.ceil(1.01 * wanted) + 10
        drawing = changed(settings, {"sampling.count": wanted, "sampling.pictures": wanted})
        work = ServerWork(drawing, releases, choose_device(settings.device), progress)
        images = synthesise(work).images
        if len(images) >= count:
            return images.subset(np.random.default_rng(seed).permutation(len(images))[:count])
        wanted *= count / len(images)
