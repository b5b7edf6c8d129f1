"""A run's figures as one TensorBoard event file. It never holds a real image."""

import importlib.util
import re
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedgen import files
from fedgen.config.yaml_text import dump_yaml
from fedgen.errors import FedgenError
from fedgen.formatting import shorten
from fedgen.metrics import OVERALL
from fedgen.runs.locations import shared_settings
from fedgen.runs.report.contents import Contents
from fedgen.runs.report.guarantee import accounted

EVENTS = "events.out.tfevents.fedgen"

_MOST_PICTURED_CLASSES = 200
_PER_PICTURE = 8


def require_tensorboard() -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise FedgenError(
            "report.tensorboard=true needs TensorBoard, which is not installed; run pip install tensorboard."
        )


def write_tensorboard(folder: Path, contents: Contents) -> None:
    """Writing again replaces the file, so that a run that is carried on shows each figure once."""
    require_tensorboard()
    from torch.utils.tensorboard import SummaryWriter

    with files.writing(folder), tempfile.TemporaryDirectory() as scratch:
        with SummaryWriter(scratch) as writer:
            for tag, value in _scalars(contents):
                if value is not None:
                    writer.add_scalar(tag, value, 0)
            for tag, picture in _pictures(contents):
                writer.add_image(tag, picture, 0, dataformats="HWC")
            # TensorBoard reads text as Markdown, in which an indented block stays as it is.
            settings = dump_yaml(shared_settings(contents.settings))
            writer.add_text("settings", textwrap.indent(settings, "    "), 0)
        (written,) = Path(scratch).iterdir()
        files.write_bytes(folder / EVENTS, written.read_bytes())


def _scalars(contents: Contents) -> Iterator[tuple[str, float | None]]:
    result = contents.result
    for score in OVERALL:
        yield f"scores_not_private/{score}", result.metrics.get(score)
    for label, scores in enumerate(result.metrics.get("classes", ())):
        for score in ("sensitivity", "specificity", "auroc"):
            yield f"class_{score}_not_private/{_class_tag(contents, label)}", scores[score]
    yield "privacy/private", float(result.private)
    if result.private and (promise := accounted(result)):
        yield "privacy/epsilon", promise.epsilon
        yield "privacy/delta", promise.delta
    for stage, seconds in (*result.stages.items(), ("total", result.seconds)):
        yield f"seconds_not_private/{stage}", seconds


def _pictures(contents: Contents) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    gallery = contents.gallery
    if gallery is None:
        return
    mark = "" if contents.result.private else "_not_private"
    for label in np.unique(gallery.labels)[:_MOST_PICTURED_CLASSES].tolist():
        for kind, wanted in (("samples", ~gallery.dropped), ("dropped", gallery.dropped)):
            members = np.flatnonzero(wanted & (gallery.labels == label))
            if len(members):
                # Even steps reach all of the class's sites.
                chosen = members[:: max(1, len(members) // _PER_PICTURE)][:_PER_PICTURE]
                strip = np.concatenate(list(gallery.images[chosen]), axis=1)
                yield f"{kind}{mark}/{_class_tag(contents, label)}", strip


def _class_tag(contents: Contents, label: int) -> str:
    """The index keeps classes in order and apart. A slash in a name would start a group."""
    name = re.sub(r"[\s/]+", "_", shorten(contents.classes[label], 60))
    return f"{label:0{len(str(len(contents.classes) - 1))}}_{name}"
