"""The server's half: from stored releases to a result. It is post-processing, and costs no privacy."""

import platform
from importlib.metadata import version
from typing import Any

from torch import nn

from fedgen import files, metrics
from fedgen.classifier import storage
from fedgen.classifier.networks import cnn
from fedgen.classifier.training import probabilities, train_classifier
from fedgen.data.images import ImageSet
from fedgen.data.npz import read_npz, write_npz
from fedgen.data.sheet import contact_sheet
from fedgen.devices import choose_device, seeded
from fedgen.errors import FedgenError, ReleaseError
from fedgen.progress import Progress
from fedgen.release import Release
from fedgen.runs.checks import checked_release
from fedgen.runs.folder import RunFolder
from fedgen.runs.result import Client, Result, Status
from fedgen.strategies import STRATEGIES
from fedgen.strategies.base import ServerWork

_PACKAGES = ("fedgen", "torch", "flwr", "diffusers", "opacus", "dp-accounting", "numpy")


def aggregate(run: RunFolder, test: ImageSet | None, progress: Progress) -> None:
    """Write the run's remaining files. `test` is used once, to score the finished classifier."""
    statuses = run.state.sites or {}
    releases = {name: _release(run, name) for name, status in statuses.items() if status == "ok"}
    with run.timed("sampling"):
        synthetic = _synthetic(run, list(releases.values()), progress)
    with run.timed("classifier"):
        model = _classifier(run, synthetic, progress)
    scores: dict[str, Any] = {}
    if test is not None and len(test):
        with run.timed("evaluation"):
            predicted = probabilities(model, test.images, choose_device(run.settings.device))
            scores = metrics.score(test, predicted)

    job = run.settings.job()
    result = Result(
        strategy=job.strategy,
        variant=STRATEGIES[job.strategy].variant(job),
        private=job.privacy.private,
        unit=job.privacy.unit,
        accuracy=scores.get("accuracy"),
        evaluation=run.state.evaluation if scores else None,
        metrics=scores,
        samples=len(synthetic),
        assumed_public=run.state.assumed_public,
        seconds=round(sum(run.state.stages.values()), 2),
        stages=run.state.stages,
        versions={"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
        clients=tuple(_client(name, status, releases.get(name)) for name, status in statuses.items()),
    )
    files.write_json(run.result, result.model_dump())


def _release(run: RunFolder, name: str) -> Release:
    try:
        return checked_release(run.release(name), name, run.settings.job())
    except ReleaseError as error:
        raise FedgenError(
            f"{run.release(name)} cannot be used, because {error}; restore it, or give --out a new folder."
        ) from error


def _synthetic(run: RunFolder, releases: list[Release], progress: Progress) -> ImageSet:
    if run.synthetic.exists():
        synthetic = read_npz(run.synthetic)
    else:
        work = ServerWork(run.settings, releases, choose_device(run.settings.device), progress)
        synthetic = STRATEGIES[run.settings.strategy].synthesise(work)
        write_npz(run.synthetic, synthetic)
    if not run.picture.exists():
        with files.atomic(run.picture) as file:
            contact_sheet(synthetic).save(file, "PNG")
    return synthetic


def _classifier(run: RunFolder, synthetic: ImageSet, progress: Progress) -> nn.Module:
    if run.classifier.exists():
        return storage.load_classifier(run.classifier)[0]
    settings = run.settings
    with seeded(settings.seed):
        model = cnn(synthetic.size, synthetic.channels, len(synthetic.classes))
        train_classifier(
            model, synthetic, settings.classifier, settings.seed, choose_device(settings.device), progress
        )
    card = storage.Card(
        network="cnn", classes=synthetic.classes, size=synthetic.size, channels=synthetic.channels
    )
    storage.save_classifier(run.classifier, model, card)
    return model


def _client(name: str, status: Status, release: Release | None) -> Client:
    if release is None:
        return Client(name=name, status=status)
    return Client(
        name=name,
        status=status,
        epsilon=release.metadata.epsilon,
        delta=release.metadata.delta,
        upload_bytes=release.path.stat().st_size,
    )
