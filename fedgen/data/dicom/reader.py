"""Decoding frames, with each file parsed once."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.data.dicom import parsing
from fedgen.data.dicom.display import Pair, displayed
from fedgen.data.dicom.isolated import Worker
from fedgen.data.faults import Unreadable
from fedgen.data.listing import Frame

_END_OF_JPEG = b"\xff\xd9"


def first_frame(content: bytes) -> Frame:
    """For DICOM that was not listed as such: in a parquet file, in memory or under another suffix."""
    with parsing.quietly():
        dataset = parsing.parse(content)
        return Frame("", lambda: content, 0, parsing.frame_count(dataset), parsing.form(dataset), "")


@dataclass
class Reader:
    """Holds a file's tags only until its last frame is decoded."""

    window: Pair | None
    bounds: Pair | None
    used: bool = False
    _open: tuple[object, Any] | None = None
    _worker: Worker = field(default_factory=Worker)

    def pixels(self, frame: Frame) -> NDArray[np.uint8]:
        """H×W, or H×W×3."""
        self.used = True
        with parsing.quietly():
            if self._open is None or self._open[0] is not frame.content:
                self._open = frame.content, parsing.parse(frame.content())
            dataset = self._open[1]
            if frame.index == frame.count - 1:
                self._open = None
            stored = self._stored(dataset, frame)
            return displayed(stored, dataset, frame.index, self.window, self.bounds)

    def close(self) -> None:
        self._open = None
        self._worker.close()

    def _stored(self, dataset: Any, frame: Frame) -> NDArray[Any]:
        from pydicom.encaps import encapsulate, get_frame
        from pydicom.pixels import as_pixel_options, pixel_array

        plugin = parsing.plugin(dataset)
        if plugin != "gdcm":
            return pixel_array(dataset, index=frame.index, decoding_plugin=plugin or "")
        parsing.require("gdcm", "python-gdcm", "DICOM files in lossless JPEG or JPEG-LS")
        options = as_pixel_options(dataset, number_of_frames=1)
        offsets = options.pop("extended_offsets", None)
        code = get_frame(
            dataset.PixelData, frame.index, number_of_frames=frame.count, extended_offsets=offsets
        )
        # GDCM would make up the rest of a frame that is cut off.
        if _END_OF_JPEG not in code.rstrip(b"\0")[-8:]:
            raise Unreadable("is cut off or damaged")
        return self._worker.decode(str(dataset.file_meta.TransferSyntaxUID), encapsulate([code]), options)
