"""The files that commands write outside a run's folder. They replace only what fedgen itself wrote."""

import csv
import io
import os
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from fedgen import files
from fedgen.contact_sheet import contact_sheet
from fedgen.data.images import ImageSet, to_picture
from fedgen.data.readers.files import open_zip
from fedgen.data.readers.npz import MARK
from fedgen.errors import FedgenError
from fedgen.formatting import csv_text, setting
from fedgen.runs.draft import OF_SAMPLES, OF_SCORES
from fedgen.runs.folder import is_run, read_run

if TYPE_CHECKING:  # it would bring torch
    from fedgen.api.trained import Predictions

_PROBABILITY = "p_"
_SOFTWARE = "fedgen"
_LONGEST_FOLDER_NAME = 200


def _is_npz(path: Path, kind: str) -> bool:
    with open_zip(path) as archive:
        return archive.comment == (MARK % kind).encode()


def _is_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(rf'(file|person),label,"?{_PROBABILITY}'.encode(), file.read(32)) is not None


def _is_sheet(path: Path) -> bool:
    with Image.open(path, formats=["PNG"]) as picture:
        return picture.info.get("Software") == _SOFTWARE


def _is_adapted(path: Path) -> bool:
    from fedgen.classifier.storage import read_card  # brings torch, which `fedgen data` does without

    return read_card(path).is_adapted


def _is_onnx(path: Path, adapted: bool) -> bool:
    from fedgen.classifier.storage import onnx_facts

    facts = onnx_facts(path)
    return facts.keys() >= {"format", "classes", "private"} and ("adapted" in facts) == adapted


def _is_onnx_data(path: Path) -> bool:
    from fedgen.classifier.storage import is_onnx_data

    return is_onnx_data(path)


def _is_latents(path: Path) -> bool:
    from fedgen.runs.site_latents import read_facts

    return bool(read_facts(path))


_OURS: dict[str, Callable[[Path], bool]] = {
    "classifier": lambda path: not _is_adapted(path),
    "adapted": _is_adapted,
    "onnx": lambda path: _is_onnx(path, False),
    "adapted onnx": lambda path: _is_onnx(path, True),
    "onnx data": _is_onnx_data,
    "latents": _is_latents,
    "report": lambda path: b"fedgen report for the sites, " in path.read_bytes(),
    "real": lambda path: _is_npz(path, "real"),
    "synthetic": lambda path: _is_npz(path, "synthetic"),
    "predictions": _is_predictions,
    "sheet": _is_sheet,
    "statement": lambda path: b"fedgen privacy statement, " in path.read_bytes(),
}


def _belongs_to_a_run(path: Path) -> bool:
    """Written yet or not: a run that carries on takes what it finds under these names for its own."""
    names = (*OF_SAMPLES, *OF_SCORES)
    return any(
        path in (run.path / name for name in names) or path.is_relative_to(run.release("any").parent)
        for run in map(read_run, filter(is_run, path.parents))
    )


def require_free(path: Path, kind: str, *inputs: str | Path) -> None:
    """Refuse, before any work, an input, a run's own file, and all but an earlier output of this `kind`."""
    if kind.endswith("onnx"):
        from fedgen.classifier.storage import onnx_data

        require_free(onnx_data(path), "onnx data", *inputs)
    with files.writing(path):
        if _belongs_to_a_run(Path(os.path.realpath(path))):
            raise FedgenError(
                f"{path} belongs to a run, and fedgen will not overwrite it; choose another name."
            )
        if not path.exists() or (path.is_dir() and kind == "folder" and not any(path.iterdir())):
            return
    with suppress(OSError, FedgenError):
        is_input = any(files.user_path(name).resolve() == path.resolve() for name in inputs)
        if kind in _OURS and not is_input and _OURS[kind](path):
            return
    raise FedgenError(f"{path} exists, and fedgen will not overwrite it; choose another name.")


def predictions_csv(found: "Predictions") -> bytes:
    """`unfamiliar` is empty where the classifier cannot tell."""
    text = io.StringIO()
    table = csv.writer(text)
    first = "file" if found.people is None else "person"
    table.writerow([first, "label", *(_PROBABILITY + name for name in found.classes), "unfamiliar"])
    flags = [""] * len(found.labels) if found.unfamiliar is None else map(setting, found.unfamiliar.tolist())
    for name, label, row, flag in zip(
        found.people or found.files, found.labels, found.probabilities, flags, strict=True
    ):
        table.writerow(
            [csv_text(name), csv_text(found.classes[label]), *(f"{value:.6g}" for value in row), flag]
        )
    return text.getvalue().encode(errors="backslashreplace")


def write_sheet(path: Path, images: ImageSet, *, owner_only: bool = False) -> None:
    marks = PngInfo()
    marks.add_text("Software", _SOFTWARE)
    with files.atomic(path, owner_only=owner_only) as file:
        contact_sheet(images).save(file, "PNG", pnginfo=marks)


def write_class_folders(path: Path, images: ImageSet, texts: Mapping[str, str] = {}) -> None:
    """One PNG for each image, and the `texts` by their files' names.

    The folder appears whole; a killed command's is cleared by the next.
    """
    path = path.resolve()
    partial = path.with_name(f"{path.name}.fedgen{files.PARTIAL}")
    shutil.rmtree(partial, ignore_errors=True)
    digits = len(str(len(images) - 1))
    try:
        with files.writing(path):
            for index, (image, label) in enumerate(zip(images.images, images.labels, strict=True)):
                folder = partial / folder_name(images.classes[label], label)
                folder.mkdir(parents=True, exist_ok=True)
                to_picture(image).save(folder / f"{index:0{digits}}.png")
            for name, text in texts.items():
                (partial / name).write_text(text, encoding="utf-8", errors="replace")
            partial.replace(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def folder_name(name: str, label: int) -> str:
    """A class's name as one visible folder on any system; what cannot stand there is percent-encoded."""
    unsafe = r'[\x00-\x1f\x7f/\\:*?"<>|]|%(?=[0-9a-f]{2})|^\.|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$)).'
    safe = re.sub(unsafe, lambda found: f"%{ord(found[0]):02X}", name, flags=re.IGNORECASE).encode()
    if len(safe) > _LONGEST_FOLDER_NAME:
        return f"{safe[:_LONGEST_FOLDER_NAME].decode(errors='ignore')}~{label}"
    return safe.decode()
