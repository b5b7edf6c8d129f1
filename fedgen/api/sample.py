"""`fedgen sample`: more synthetic images from a run's releases, which costs no further privacy."""

import math
import secrets
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedgen import strategies
from fedgen.api.trained import Trained, path_of
from fedgen.config.effects import idle_settings
from fedgen.config.loading import changed
from fedgen.devices import choose_device, keep_freed_memory
from fedgen.errors import FedgenError
from fedgen.progress import Notice, Progress, silent
from fedgen.runs.aggregate import used_releases
from fedgen.runs.folder import RunFolder, read_run
from fedgen.runs.result import PREVIEWS
from fedgen.strategies.base import ServerWork, Strategy

MOST_SAMPLES = 5_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Samples:
    """`images` are uint8 N×H×W×C, and empty with `codec.pictures=0`. Some strategies have no `latents`."""

    images: NDArray[np.uint8]
    labels: NDArray[np.int64]
    classes: tuple[str, ...]
    latents: NDArray[np.float16] | None

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Samples({len(self):,} in {len(self.classes):,} classes)"


def sample(
    run: Trained,
    count: int,
    *,
    seed: int | None = None,
    refined: float | None = None,
    strategy: Strategy | str | None = None,
    denoiser: str | None = None,
    progress: Progress = silent,
) -> Samples:
    """Exactly `count` new samples, drawn and filtered as the run's own were. A `seed` repeats a draw.

    `refined` replaces `sampling.refined`. If the run had a `strategy` or a `denoiser` of your own, give it
    again.
    """
    if not (isinstance(count, int | np.integer) and 0 < count <= MOST_SAMPLES):
        raise FedgenError(f"The count cannot be {count!r}; give a whole number from 1 to {MOST_SAMPLES:,}.")
    keep_freed_memory()
    strategies.allow(strategy, denoiser)
    changes = {"seed": secrets.randbits(32) if seed is None else seed, "device": "auto"}
    changes |= {} if refined is None else {"sampling.refined": refined}
    with strategies.in_memory(None if isinstance(strategy, str) else strategy):
        return _draw(read_run(path_of(run)), count, changes, progress)


def _draw(run: RunFolder, count: int, changes: dict[str, object], progress: Progress) -> Samples:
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
    chosen = np.random.default_rng(settings.seed).permutation(drawn)[:count]
    return Samples(
        found.images.images[chosen if settings.has_pictures else chosen[:0]],
        found.labels[chosen],
        found.images.classes,
        found.latents.values.numpy()[chosen] if found.latents else None,
    )
