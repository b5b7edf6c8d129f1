"""The one way to check, open, resume and finish a run, wherever its releases come from."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from fedgen.classifier import storage
from fedgen.classifier.choice import Card, Own, Reading, build
from fedgen.classifier.networks import HEADS
from fedgen.config.codec import ONLY_COLOURS
from fedgen.config.effects import refuse_idle
from fedgen.config.settings import Settings
from fedgen.devices import choose_device, keep_freed_memory, seeded
from fedgen.errors import FedgenError
from fedgen.formatting import counted
from fedgen.progress import Notice, Progress
from fedgen.runs.aggregate import AtServer, aggregate
from fedgen.runs.folder import RunFolder, is_run, open_run, read_run
from fedgen.runs.report.tensorboard import require_tensorboard
from fedgen.runs.result import Result
from fedgen.strategies import strategy_named
from fedgen.threads import at_most_threads

_REDOING = (
    "Redoing the server's half from the stored releases, at no cost to the sites. "
    "The present result stays until the new one is finished."
)

# Entering it leaves the run with all its releases. It is left once the run has its result.
Releases = Callable[[RunFolder], AbstractContextManager[None]]


def complete_run(
    path: Path, settings: Settings, releases: Releases, given: AtServer, progress: Progress, **facts: Any
) -> Result:
    """A run in `path` carries on under the defaults that it began with. `facts` start a new one's state."""
    if is_run(path):
        settings = read_run(path).carrying_on(settings)
    was_finished = (path / "result.json").exists()
    with open_run(path, settings, **facts) as run, releases(run):
        run.give_up_needless_draft()
        if run.result.exists():
            progress(Notice(f"The run in {path} is finished already."))
        else:
            if was_finished:
                progress(Notice(_REDOING))
            run.reuse_classifier(partial(_fits, given.classifier))
            _update_reading(run)
            with nullcontext() if settings.privacy.reproducible else at_most_threads():
                aggregate(run, given, progress)
            run.swap_in_draft()
    return run.read_result()


def _fits(own: Own | None, classifier: Path) -> bool:
    """Whether the file holds a sound classifier, which has the layers of `own` if that is given."""
    try:
        storage.load_classifier(classifier, own)
    except FedgenError:
        return False
    return True


def _update_reading(run: RunFolder) -> None:
    """A coordinator that reads its test images anew keeps its classifier."""
    data = run.settings.data
    if run.classifier.exists() and storage.read_card(run.classifier).reading not in (None, Reading.of(data)):
        storage.delete_onnx(run.onnx)  # it is exported again
        storage.set_reading(run.classifier, data)


def check_settings(settings: Settings, own_classifier: bool) -> None:
    """Refuse what the server's half could not do, before any site has spent."""
    refuse_idle(settings)
    keep_freed_memory()
    choose_device(settings.device)
    if settings.report.tensorboard:
        require_tensorboard()
    strategy = strategy_named(settings.strategy)
    for key in ("leakage", "picture_score"):
        if getattr(settings.report, key) and not strategy.synthesise:
            raise FedgenError(
                f"report.{key} tests samples, and {settings.strategy} makes none; leave it out."
            )
    if settings.report.picture_score and not settings.has_pictures:
        raise FedgenError(
            "report.picture_score tests pictures, and codec.pictures=0 makes none; give a public.bundle."
        )
    codec = settings.codec
    if (
        codec.is_encoder
        and codec.pictures <= ONLY_COLOURS
        and strategy.synthesise
        and not settings.has_decoder
    ):
        remedy = "give a public.bundle, or codec.pictures=0.2"
        lack = f"codec.pictures={codec.pictures:g} makes none that show a shape; {remedy}"
        if own_classifier or settings.classifier.kind not in HEADS:
            raise FedgenError(f"That classifier learns from pictures, and {lack}.")
        if settings.report.leakage:
            raise FedgenError(f"report.leakage tests pictures, and {lack}.")
    if strategy.card and (own_classifier or ":" in settings.classifier.kind):
        raise FedgenError(
            f"strategy={settings.strategy} builds its classifier from what the sites send; "
            "choose a built-in classifier.kind."
        )


def require_quorum(settings: Settings, sites: int) -> None:
    if settings.server.quorum > sites:
        raise FedgenError(
            f"server.quorum is {settings.server.quorum}, but the run has only {counted(sites, 'site')}; "
            "lower it, or add sites."
        )


def try_networks(settings: Settings, classifier: Own | None) -> nn.Module:
    """Build the user's own networks once, so that a fault in them shows now. Gives the classifier."""
    if settings.denoiser.is_own:
        strategy_named(settings.strategy).workload(settings.job())
    with seeded(settings.seed):
        return build(Card.of(settings), classifier)
