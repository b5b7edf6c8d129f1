"""A run's folder. One process uses it at a time, and a release in it is never written again."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from filelock import AcquireReturnProxy, FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field

from fedgen import files
from fedgen.config import base
from fedgen.config.loading import carrying_on, flat, load_settings, to_yaml
from fedgen.config.roster import Roster
from fedgen.config.settings import Settings
from fedgen.data.sources import Evaluation
from fedgen.errors import FedgenError
from fedgen.runs import draft
from fedgen.runs.changes import changed_keys, changes_samples, is_simulated, keys_of_the_job
from fedgen.runs.result import Result, Status

FORMAT = 1
_LOCK = ".lock"
# In a draft: it is wanted even if its settings and sites are those of the present result.
_OUTDATED = "outdated"
_STAGES_OF_SCORES = ("evaluation", "site scores", "picture score")
_STAGES_OF_SAMPLES = ("sampling", "classifier")
_HARMLESS = {_LOCK, ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}


class State(BaseModel):
    """run.json. `sites` is set once no more releases are awaited; all later files follow from those.

    In a later `round`, `dropped` has the sites that are out, and `sent` the others' bytes so far. `activity`
    has what the server last saw of each site, and when. `holds_out` is true for a simulation whose sites do
    not have the held-out images, although it is now scored on others. `began_in` is the format of the
    settings that the run began with. The sites of the `rosters` have been asked, and may have paid. The
    samples and the classifier were made without the `outliers`. So many images were `skipped` as unreadable.
    """

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    id: str = Field(pattern="^[0-9a-f]{32}$")
    assumed_public: tuple[str, ...] = ()
    evaluation: Evaluation = "test"
    answered: tuple[str, ...] = ()
    sites: dict[str, Status] | None = None
    round: int = 1
    dropped: dict[str, Status] = {}
    sent: dict[str, int] = {}
    drawn: int = 0
    stages: dict[str, float] = {}
    activity: dict[str, tuple[str, str]] = {}
    holds_out: bool = False
    began_in: int = 1
    rosters: tuple[Roster, ...] = ()
    outliers: tuple[str, ...] = ()
    skipped: int = 0

    def roster_of(self, site: str) -> Roster | None:
        return next((roster for roster in self.rosters if site in roster.sites), None)

    @property
    def used_sites(self) -> tuple[str, ...]:
        return tuple(name for name, status in (self.sites or {}).items() if status == "ok")

    @property
    def pooled_sites(self) -> tuple[str, ...]:
        return tuple(name for name in self.used_sites if name not in self.outliers)


class Companions(NamedTuple):
    """What a site gets besides the classifier. The files lie beside the classifier's, under its name."""

    latents: Path
    onnx: Path
    report: Path

    @classmethod
    def of(cls, classifier: Path) -> "Companions":
        stem = classifier.name.removesuffix(".safetensors")
        return cls(*(classifier.with_name(stem + end) for end in (".latents.safetensors", ".onnx", ".html")))


class RunFolder:
    """The releases lie under `path`. The settings, state and result are in `home`: there, or in its draft."""

    def __init__(self, path: Path, settings: Settings, state: State, home: Path | None = None) -> None:
        self.path = path
        self.settings = settings
        self.state = state
        self._move_to(home or path)

    def _move_to(self, home: Path) -> None:
        self.home = home
        self.synthetic = home / "synthetic.npz"
        self.picture = home / "samples.png"
        self.classifier = home / draft.CLASSIFIER
        self.companions = Companions.of(self.classifier)
        self.onnx = self.companions.onnx
        self.gallery = home / "gallery.npz"
        self.report = home / "report.html"
        self.tensorboard = home / "tensorboard"
        self.result = home / draft.RESULT

    @property
    def is_draft(self) -> bool:
        return self.home != self.path

    def carrying_on(self, settings: Settings) -> Settings:
        """What the words that gave `settings` mean for this run."""
        return carrying_on(settings, self.settings, self.state.began_in)

    @property
    def private(self) -> Path:
        """Where a simulation keeps what comes from private data, and so stays out of the run's folder."""
        return files.state_folder() / "simulations" / self.state.id

    def keep_trained_marks(self, marks: Iterable[bytes]) -> None:
        files.write_bytes(
            self.private / "trained", "\n".join(map(bytes.hex, marks)).encode(), owner_only=True
        )

    def trained_marks(self) -> set[bytes]:
        """The hashes of a simulation's training images, on the machine where it ran."""
        path = self.private / "trained"
        return set(map(bytes.fromhex, path.read_text().split())) if path.exists() else set()

    def release(self, site: str) -> Path:
        """Of the current round. Only the last round's are kept."""
        last = self.state.round == self.settings.rounds
        return (
            (self.path if last else self.start(self.state.round).parent) / "releases" / f"{site}.safetensors"
        )

    def score(self, site: str) -> Path:
        """The last that the site has sent of a classifier."""
        return self.path / "scores" / f"{site}.safetensors"

    def start(self, round: int) -> Path:
        return self.path / "rounds" / str(round) / "start.safetensors"

    def set_aside(self, site: str) -> Path:
        names = (self.path / "rejected" / f"{site}.{number}.safetensors" for number in count(1))
        target = next(name for name in names if not name.exists())
        files.move(self.release(site), target)
        return target

    def update(self, **changes: Any) -> None:
        self.state = self.state.model_copy(update=changes)
        files.write_bytes(self.home / draft.STATE, self.state.model_dump_json(indent=2).encode())

    def drop_result(self, *, samples: bool) -> None:
        """For other inputs than the settings show. With `samples`, the classifier may be another too."""
        self.begin_anew(samples=samples)
        if self.is_draft:
            files.write_bytes(self.home / _OUTDATED, b"")

    def set_sites(self, sites: dict[str, Status]) -> None:
        """End the collection. After a late site, what was made without it is made anew."""
        if self.state.sites not in (None, sites):
            used = {name for name, status in sites.items() if status == "ok"}
            self.begin_anew(samples=used != set(self.state.used_sites))
        self.update(sites=sites)

    def begin_anew(self, *, samples: bool) -> None:
        """Go on without the scores, or all that the server made. A run with a classifier keeps its own."""
        if not self.is_draft and self.classifier.exists():
            self._move_to(draft.place(self.path))
            _write_config(self)
        draft.delete(self.home, draft.OF_SCORES)
        redone = set(_STAGES_OF_SCORES)
        if samples:
            draft.delete(self.home, draft.OF_SAMPLES)
            redone.update(_STAGES_OF_SAMPLES)
        self.update(stages={name: time for name, time in self.state.stages.items() if name not in redone})

    def give_up_needless_draft(self) -> None:
        """The present result stands if the settings and sites have gone back to its own."""
        if not self.is_draft or (self.home / _OUTDATED).exists():
            return
        kept = _read_home(self.path, self.path)
        if kept.state.sites == self.state.sites and not changed_keys(kept.settings, self.settings):
            self._move_to(self.path)
            self.update(drawn=kept.state.drawn, outliers=kept.state.outliers, stages=kept.state.stages)
            draft.discard(self.path)

    def reuse_classifier(self, fits: Callable[[Path], bool]) -> None:
        """Give a draft the present samples and classifier, if it would make the same and that file `fits`."""
        if not self.is_draft:
            return
        kept = _read_home(self.path, self.path)
        if (
            set(kept.state.used_sites) == set(self.state.used_sites)
            and not changes_samples(changed_keys(kept.settings, self.settings))
            and fits(kept.classifier)
        ):
            draft.mirror(self.path, self.home, reversed(draft.OF_SAMPLES))
            times = {name: time for name, time in kept.state.stages.items() if name in _STAGES_OF_SAMPLES}
            self.update(
                drawn=kept.state.drawn, outliers=kept.state.outliers, stages=self.state.stages | times
            )

    def swap_in_draft(self) -> None:
        if self.is_draft:
            draft.swap_in(self.path)
            self._move_to(self.path)

    def note_activity(self, states: Mapping[str, str]) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        known = self.state.activity
        if new := {name: (one, now) for name, one in states.items() if known.get(name, ("",))[0] != one}:
            self.update(activity=known | new)

    def add_time(self, stage: str, seconds: float) -> None:
        self.update(stages=self.state.stages | {stage: round(self.state.stages.get(stage, 0) + seconds, 2)})

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.add_time(stage, time.monotonic() - start)

    def read_result(self) -> Result:
        return _read(self.result, Result).model_copy(update={"folder": self.path})


def is_run(path: Path) -> bool:
    return (path / "run.json").is_file() and (path / "config.yaml").is_file()


def read_run(path: Path) -> RunFolder:
    """An existing run with its present result, for reading only."""
    path = files.user_path(path)
    return _read_home(path, draft.place(path) if draft.is_finished(path) else path)


def read_latest(path: Path) -> RunFolder:
    """Likewise as its last command left it, which may be with a result that is not finished."""
    path = files.user_path(path)
    return _read_home(path, draft.place(path) if draft.exists(path) else path)


def runs_of_earlier_formats(paths: Iterable[Path]) -> Iterator[RunFolder]:
    """Their folders are named by hashes that today's settings do not give."""
    for path in sorted(paths):
        with suppress(FedgenError):
            if _read(path / "run.json", State).began_in < base.FORMAT:
                yield read_run(path)


def _read_home(path: Path, home: Path) -> RunFolder:
    if not is_run(path):
        raise FedgenError(f"{path} is not a run's folder; give the one that `fedgen run` printed.")
    return RunFolder(path, load_settings(home / "config.yaml"), _read(home / "run.json", State), home)


@contextmanager
def open_run(path: Path, settings: Settings, **facts: Any) -> Iterator[RunFolder]:
    """Start a run in `path`, or carry on the one there. `facts` are the first values of a new `State`."""
    state = path / "run.json"
    with files.writing(path):
        if path.exists() and not state.exists() and (path.is_file() or any(map(_is_foreign, path.iterdir()))):
            raise FedgenError(f"{path} holds something other than a fedgen run; give --out a new folder.")
        held = claim(path)
    with held:
        if draft.is_finished(path):
            draft.swap_in(path)
        elif not draft.exists(path):
            draft.discard(path)  # what is left of one
        home = draft.place(path) if draft.exists(path) else path
        config = home / "config.yaml"
        if state.exists():
            run = RunFolder(path, settings, _read(home / "run.json", State), home)
        else:
            run = RunFolder(path, settings, State(id=secrets.token_hex(16), began_in=base.FORMAT, **facts))
            run.update()
        if config.exists():
            _take_changes(run, load_settings(config))
        elif run.state.stages:
            raise FedgenError(f"{config} is missing, so its run cannot go on; give --out a new folder.")
        else:
            _write_config(run)
        files.remove_partial(path)
        yield run


def claim(path: Path) -> AcquireReturnProxy:
    """Make an output folder, and hold it against other processes."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(path / _LOCK).acquire(timeout=0.3)  # `is_in_use` may hold it for a moment
    except Timeout:
        raise FedgenError(f"Another fedgen is using {path}; wait, or give --out a new folder.") from None


def is_in_use(path: Path) -> bool:
    try:
        with FileLock(path / _LOCK).acquire(timeout=0):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


def _is_foreign(entry: Path) -> bool:
    return entry.name not in _HARMLESS and entry.suffix != files.PARTIAL


def _take_changes(run: RunFolder, stored: Settings) -> None:
    """Keep the releases, and make anew what the server made of them under other settings."""
    for key in keys_of_the_job(stored, run.settings, is_simulated(run.settings)):
        before, now = (flat(one).get(key) for one in (stored, run.settings))
        raise FedgenError(
            f"{run.path} holds a run with {key}={before}, not {now}; repeat that run's settings, or give "
            "--out a new folder, which is a new job that every site would pay for again."
        )
    if keys := changed_keys(stored, run.settings):
        run.begin_anew(samples=changes_samples(keys))
        _write_config(run)


def _write_config(run: RunFolder) -> None:
    files.write_bytes(run.home / "config.yaml", to_yaml(run.settings).encode())


def _read(path: Path, model: type[files.Stored]) -> files.Stored:
    return files.read_json(path, model, "restore it, or give --out a new folder", FORMAT)
