"""A DICOM file as one record for each frame."""

from dataclasses import dataclass
from functools import partial

from fedgen.data import filetypes
from fedgen.data.dicom import parsing
from fedgen.data.faults import Unreadable
from fedgen.data.listing import Frame
from fedgen.data.tree import File


@dataclass(frozen=True, slots=True)
class Faulty:
    """A DICOM file whose header shows that it cannot be used. Fetching it says why."""

    name: str
    cause: str
    remedy: str

    def __call__(self) -> bytes:
        raise Unreadable(self.cause, self.remedy)


Record = File | Frame | Faulty


def records(file: File, name_on_disk: str | None = None) -> list[Record]:
    """Any other image is its own record. A DICOM object without an image has none."""
    name = name_on_disk or file.name
    if not filetypes.may_be_dicom(name):
        return [file]
    if name.rpartition("/")[2].upper() == "DICOMDIR":
        return []
    try:
        if not filetypes.is_dicom(file.fetch(filetypes.HEAD_BYTES)):
            return [file]
        return _frames(file)
    except parsing.NoImage:
        return []
    except Unreadable as problem:
        return [Faulty(file.name, problem.cause, problem.remedy)]


def _frames(file: File) -> list[Record]:
    with parsing.quietly():
        dataset = parsing.parse(file.fetch(-1))
        count, form = parsing.frame_count(dataset), parsing.form(dataset)
        patient = str(dataset.get("PatientID") or "")
    names = [file.name] if count == 1 else [f"{file.name}#{number}" for number in range(1, count + 1)]
    content = partial(file.fetch, -1)
    return [Frame(name, content, index, count, form, patient) for index, name in enumerate(names)]
