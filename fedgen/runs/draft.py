"""A run's next result is built in a draft, so that the present one stays whole until that is finished.

A draft is a folder in the run's, with settings, state and result files of its own. Several files cannot be
replaced in one step, so the step that counts is the writing of the draft's result.json: from then on the
draft is the run's result, and it stays whole until all of its files have taken their places.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path

from fedgen import files

CONFIG = "config.yaml"
STATE = "run.json"
RESULT = "result.json"
CLASSIFIER = "classifier.safetensors"
_ONNX = "classifier.onnx"
# Each is made from later ones, so an interrupted deletion in this order leaves none without its origin.
OF_SCORES = (RESULT, "report.html", "tensorboard")
OF_SAMPLES = (
    "classifier.html",
    "classifier.latents.safetensors",
    _ONNX,
    f"{_ONNX}.data",
    CLASSIFIER,
    "samples.png",
    "synthetic.npz",
    "gallery.npz",
    "bundle.safetensors",
)


def place(run: Path) -> Path:
    return run / ".draft"


def exists(run: Path) -> bool:
    """Its state is written last, and deleted first."""
    return (place(run) / STATE).exists()


def is_finished(run: Path) -> bool:
    return exists(run) and (place(run) / RESULT).exists()


def swap_in(run: Path) -> None:
    """It may be repeated after an interruption. While old and new files mix, there is no result.json."""
    delete(run, (*OF_SCORES, _ONNX))  # the old graph would take the new data file for its own
    mirror(place(run), run, (CONFIG, STATE, *reversed(OF_SAMPLES), *reversed(OF_SCORES)))
    discard(run)


def discard(run: Path) -> None:
    delete(place(run), [STATE])
    delete(run, [place(run).name])


def mirror(source: Path, target: Path, names: Iterable[str]) -> None:
    """Under these names, `target` gets what `source` has, and loses what that lacks."""
    for name in names:
        if (source / name).is_dir():
            mirror(source / name, target / name, [path.name for path in (source / name).iterdir()])
        elif (source / name).exists():
            files.link(source / name, target / name)
        else:
            delete(target, [name])


def delete(folder: Path, names: Iterable[str]) -> None:
    for path in (folder / name for name in names):
        with files.writing(path):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
