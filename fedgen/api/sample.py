"""`fedgen sample`: more synthetic images from a run's releases, which costs no further privacy."""

import math
import secrets

import numpy as np
from numpy.typing import NDArray

from fedgen import strategies
from fedgen.api.export import Samples
from fedgen.api.trained import Trained, path_of
from fedgen.config.effects import idle_settings
from fedgen.config.loading import changed
from fedgen.data.images import ImageSet
from fedgen.devices import choose_device, keep_freed_memory
from fedgen.errors import FedgenError
from fedgen.progress import Notice, Progress, silent
from fedgen.runs.aggregate import used_releases
from fedgen.runs.data_card import data_card
from fedgen.runs.folder import RunFolder, read_run
from fedgen.runs.result import PREVIEWS
from fedgen.strategies.base import ServerWork, Strategy

MOST_SAMPLES = 5_000_000


def sample(
    run: Trained,
    count: int,
    *,
    seed: int | None = None,
    refined: float | None = None,
    strategy: Strategy | str | None = None,
    denoiser: str | None = None,
    share_score: bool = False,
    progress: Progress = silent,
) -> Samples:
    """Exactly `count` new samples, drawn and filtered as the run's own were. A `seed` repeats a draw.

    `refined` replaces `sampling.refined`. If the run had a `strategy` or a `denoiser` of your own, give it
    again. With `share_score`, the data card gives the picture score even if the test images may be private.
    """
    if not (isinstance(count, int | np.integer) and 0 < count <= MOST_SAMPLES):
        raise FedgenError(f"The count cannot be {count!r}; give a whole number from 1 to {MOST_SAMPLES:,}.")
    keep_freed_memory()
    strategies.allow(strategy, denoiser)
    changes = {"seed": secrets.randbits(32) if seed is None else seed, "device": "auto"}
    changes |= {} if refined is None else {"sampling.refined": refined}
    with strategies.in_memory(None if isinstance(strategy, str) else strategy):
        return _draw(read_run(path_of(run)), count, changes, share_score, progress)


def _draw(
    run: RunFolder, count: int, changes: dict[str, object], share_score: bool, progress: Progress
) -> Samples:
    settings = changed(run.settings, changes)
    if (synthesise := strategies.strategy_named(settings.strategy).synthesise) is None:
        raise FedgenError(f"{run.path} was made by {settings.strategy}, which has no generator to sample.")
    if "sampling.refined" in changes and (cause := idle_settings(settings).get("sampling.refined")):
        progress(Notice(f"The share that is refined has no effect {cause}."))
    if settings.has_pictures and settings.picture_kind == "previews":
        progress(Notice(f"The classes are in the latents, and the pictures are {PREVIEWS}."))
    releases = list(used_releases(run).values())
    wanted = count / (1 - settings.fmf.drop)
    drawn = 0
    while drawn < count:
        # Filtering rounds within each site's class, so a draw can fall a little short.
        wanted = math.ceil(1.01 * wanted * (count / drawn if drawn else 1)) + 10
        drawing = changed(settings, {"sampling.count": wanted, "sampling.pictures": wanted})
        found = synthesise(ServerWork(drawing, releases, choose_device(settings.device), progress))
        size = len(found.images if settings.has_pictures else found.labels)
        if size <= drawn:
            raise FedgenError(f"The strategy gives {drawn:,} samples at most; let it follow sampling.count.")
        drawn = size
    chosen = _in_proportion(found.labels[:drawn], count, np.random.default_rng(settings.seed))
    images = found.images.images[chosen if settings.has_pictures else chosen[:0]]
    labels = found.labels[chosen]
    classes = found.images.classes
    card = data_card(run, ImageSet(images, labels, classes), share_score=share_score) if len(images) else ""
    return Samples(
        images, labels, classes, found.latents.values.numpy()[chosen] if found.latents else None, card
    )


def _in_proportion(labels: NDArray[np.int64], count: int, random: np.random.Generator) -> NDArray[np.intp]:
    """So many indices in a random order, among which each class keeps its share, however few they are."""
    shuffled = random.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    return random.permutation(by_class[((np.arange(count) + 0.5) * len(labels) / count).astype(int)])
