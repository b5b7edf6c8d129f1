"""A run's folder. One process uses it at a time, and a finished file is never written again."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from filelock import AcquireReturnProxy, FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedgen import files
from fedgen.config.loading import flat, load_stored, to_yaml
from fedgen.config.settings import Settings
from fedgen.data.sources import Evaluation
from fedgen.errors import FedgenError
from fedgen.runs.result import Result, Status

FORMAT = 1
_LOCK = ".lock"
_HARMLESS = {_LOCK, ".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}

Stored = TypeVar("Stored", bound=BaseModel)


class State(BaseModel):
    """run.json. `sites` is set once no more releases are awaited; all later files follow from those.

    In a later `round`, `dropped` has the sites that are out, and `sent` the others' bytes so far.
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


def identity(settings: Settings) -> dict[str, Any]:
    """The settings that make a run what it is. Where it computes and how it waits may change."""
    # Folders are named by a hash of this, and those of the first revision by one without it.
    where = ("engine", "device", "ray", "server", *["revision"] * (settings.revision == 1))
    return {key: value for key, value in flat(settings).items() if key.partition(".")[0] not in where}


class RunFolder:
    def __init__(self, path: Path, settings: Settings, state: State) -> None:
        self.path, self.settings, self.state = path, settings, state
        self.synthetic = path / "synthetic.npz"
        self.picture = path / "samples.png"
        self.classifier = path / "classifier.safetensors"
        self.onnx = path / "classifier.onnx"
        self.gallery = path / "gallery.npz"
        self.report = path / "report.html"
        self.result = path / "result.json"

    def release(self, site: str) -> Path:
        """Of the current round. Only the last round's are kept."""
        last = self.state.round == self.settings.rounds
        return (
            (self.path if last else self.start(self.state.round).parent) / "releases" / f"{site}.safetensors"
        )

    def start(self, round: int) -> Path:
        return self.path / "rounds" / str(round) / "start.safetensors"

    def set_aside(self, site: str) -> Path:
        names = (self.path / "rejected" / f"{site}.{number}.safetensors" for number in count(1))
        target = next(name for name in names if not name.exists())
        with files.writing(target):
            target.parent.mkdir(exist_ok=True)
            return self.release(site).replace(target)

    def update(self, **changes: Any) -> None:
        self.state = self.state.model_copy(update=changes)
        files.write_json(self.path / "run.json", self.state.model_dump())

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
    """An existing run, for reading only."""
    path = files.user_path(path)
    if not is_run(path):
        raise FedgenError(f"{path} is not a run's folder; give the one that `fedgen run` printed.")
    return RunFolder(path, load_stored(path / "config.yaml"), _read(path / "run.json", State))


@contextmanager
def open_run(path: Path, settings: Settings, **facts: Any) -> Iterator[RunFolder]:
    """Start a run in `path`, or carry on the one there. `facts` are the first values of a new `State`."""
    state, config = path / "run.json", path / "config.yaml"
    with files.writing(path):
        if path.exists() and not state.exists() and (path.is_file() or any(map(_is_foreign, path.iterdir()))):
            raise FedgenError(f"{path} holds something other than a fedgen run; give --out a new folder.")
        held = claim(path)
    with held:
        if state.exists():
            run = RunFolder(path, settings, _read(state, State))
        else:
            run = RunFolder(path, settings, State(id=secrets.token_hex(16), **facts))
            run.update()
        if config.exists():
            _refuse_other_settings(path, load_stored(config), settings)
        elif run.state.stages:
            raise FedgenError(f"{config} is missing, so its run cannot go on; give --out a new folder.")
        else:
            files.write_bytes(config, f"# fedgen settings, format {FORMAT}\n{to_yaml(settings)}".encode())
        files.remove_partial(path)
        yield run


def claim(path: Path) -> AcquireReturnProxy:
    """Make an output folder, and hold it against other processes."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(path / _LOCK).acquire(timeout=0)
    except Timeout:
        raise FedgenError(f"Another fedgen is using {path}; wait, or give --out a new folder.") from None


def _is_foreign(entry: Path) -> bool:
    return entry.name not in _HARMLESS and entry.suffix != files.PARTIAL


def _refuse_other_settings(path: Path, stored: Settings, given: Settings) -> None:
    before, now = (identity(one) | {"revision": one.revision} for one in (stored, given))
    # An encoder may move, as `codec.weights` identifies it.
    for key in (key for key in before | now if key != "codec.model"):
        if (value := now.get(key)) != before.get(key):
            raise FedgenError(
                f"{path} holds a run with {key}={before.get(key)}, not {value}; "
                "give --out a new folder, or repeat that run's settings."
            )


def _read(path: Path, model: type[Stored]) -> Stored:
    try:
        text = path.read_bytes()
        if (version := files.Versioned.model_validate_json(text).format) != FORMAT:
            raise FedgenError(f"{path} has format {version}; install a newer fedgen to open it.")
        return model.model_validate_json(text)
    except (OSError, ValidationError) as error:
        raise FedgenError(f"{path} is damaged; restore it, or give --out a new folder.") from error
