"""One stored image to an upright, opaque, 8-bit picture."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedgen.config.data import DataSettings, colour
from fedgen.data import spool
from fedgen.data.faults import Unreadable, decoding_errors
from fedgen.data.images import to_picture
from fedgen.data.listing import Form, Frame, Stored
from fedgen.data.pixels import dicom, dicom_display, filetypes, pillow, tones
from fedgen.data.spool import Array
from fedgen.errors import FedgenError
from fedgen.formatting import counted

_LEAST_SIDE = 512


def form_of(given: Stored) -> Form | None:
    """Reads the header and decodes no pixels. None for an unreadable image."""
    with suppress(Unreadable):
        if isinstance(stored := _fetched(given), np.ndarray):
            return tones.form_of(tones.channels_last(stored[None]))
        if isinstance(stored, Frame):
            return stored.form
        with decoding_errors():
            return pillow.form_of(stored if isinstance(stored, Image.Image) else pillow.opened(stored))
    return None


@dataclass
class Decoder:
    """Decodes each image on its own. `patient` is the last one's PatientID; its other notes are for advice.

    A JPEG may be decoded at a reduced scale, but only one that is lost in resizing it to `size`. Only if the
    last image `was_reducible` could its picture have been another at another `size`.
    """

    settings: DataSettings
    size: tuple[int, int]
    site: str = ""
    peaks: dict[str, int] = field(default_factory=dict)  # of each site's 16-bit values
    with_more_frames: int = 0
    blanked: int = 0
    patient: str = field(default="", repr=False)
    was_reducible: bool = False

    def __post_init__(self) -> None:
        self.least_side = max(_LEAST_SIDE, 4 * max(self.size))
        self._parsed = lru_cache(1)(lambda content: dicom.parse(content()))  # once for all a file's frames

    def picture(self, given: Stored) -> Image.Image:
        """The image in mode L or RGB."""
        stored = _fetched(given)
        self.patient = stored.patient if isinstance(stored, Frame) else ""
        self.was_reducible = False
        if isinstance(stored, np.ndarray):
            return self._from_samples(tones.channels_last(stored[None])[0])
        if isinstance(stored, Frame):
            if stored is not given and stored.count > 1:
                self.with_more_frames += 1
            with dicom.quietly():
                values = dicom.stored_values(dataset := self._parsed(stored.content), stored)
                shown = dicom_display.displayed(values, dataset, stored.index, self.settings)
            return Image.fromarray(self._counted(values[None], shown[None])[0])
        with decoding_errors():
            picture = stored if isinstance(stored, Image.Image) else pillow.opened(stored, self.least_side)
            self.was_reducible = picture.format in ("JPEG", "MPO") and min(picture.size) >= _LEAST_SIDE
            turn = pillow.turn(picture)
            negative = pillow.is_negative(picture)
            # A phone's photo (MPO) carries previews and depth maps that nobody thinks of as frames.
            if picture.format != "MPO" and getattr(picture, "is_animated", False):
                self.with_more_frames += 1
            if (samples := pillow.deep_samples(picture, stored)) is None:
                picture.load()
                flat = self._opaque(picture)
            else:
                flat = self._from_samples(samples)
                flat = flat.point(range(255, -1, -1)) if negative else flat
            return flat if turn is None else flat.transpose(turn)

    def block(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        """Opaque images, n×H×W×C."""
        if tones.is_sixteen_bit(values):
            self.peaks[self.site] = max(int(values.max()), ~int(values.min()), self.peaks.get(self.site, 0))
        shown = tones.eight_bit(values, self.settings.range)
        return shown if shown is values else self._counted(values, shown)

    def require_one_depth(self, what: str) -> None:
        """16-bit files often hold 12-bit values, and nothing in them says so."""
        (low, site), *_ = peaks = sorted((peak, name) for name, peak in self.peaks.items()) or [(2**16, "")]
        cause = f"The 16-bit {what} of {site} reach only {low:,}"
        white = f"data.range=0,{4 ** max(4, (low.bit_length() + 1) // 2) - 1}"
        if peaks[-1][0] > max(4 * low, 2**15 if self.settings.range else 0):
            remedy = f"convert them with 'fedgen data SOURCE {white} --export FILE.npz', and give that file"
            raise FedgenError(f"{cause}, and those of {peaks[-1][1]} {peaks[-1][0]:,}; {remedy}.")
        if low < 2**12 and not self.settings.range:
            raise FedgenError(f"{cause}; set {white} if that is white, or data.range=0,65535 if not.")

    def advice(self, images: Array, what: str) -> Iterator[str]:
        if _is_binary(images):
            remedy = "so they come out nearly black; if 1 means white, multiply them by 255"
            yield f"Warning: the {what} hold only 0 and 1 on a scale of 0 to 255, {remedy}."
        elif self.blanked:
            remedy = "set data.background=white if they are transparent, or check data.range and data.window"
            yield f"Warning: {self.blanked:,} of the {what} come out blank; {remedy}."
        if self.settings.window and not self._parsed.cache_info().currsize:
            yield f"Warning: data.window is only for DICOM files, and the {what} have none; use data.range."
        if self.with_more_frames:
            files = f"{counted(self.with_more_frames, 'file')} among the {what}"
            yield f"Warning: only the first page or frame is read from {files}; save each as a file."

    def _counted(self, before: NDArray[Any], after: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Count the images that showed something, and are now of one colour."""
        flat = [(one == one[:, :1, :1]).reshape(len(one), -1).all(axis=1) for one in (before, after)]
        self.blanked += int((flat[1] & ~flat[0]).sum())
        return after

    def _opaque(self, picture: Image.Image) -> Image.Image:
        """An 8-bit picture of any mode, in mode L or RGB."""
        if not picture.has_transparency_data:
            mode = "L" if picture.mode in ("1", "L") else "RGB"
            return picture if picture.mode == mode else picture.convert(mode)
        canvas = Image.new("RGB", picture.size, colour(self.settings.background))
        canvas.paste(layer := picture.convert("RGBA"), mask=layer)
        if canvas.getcolors(1):
            self._counted(np.asarray(layer)[None], np.asarray(canvas)[None])
        return canvas

    def _from_samples(self, samples: NDArray[Any]) -> Image.Image:
        """`samples` is H×W×C. With two or four channels the last is alpha, which has its type's range."""
        pixels = self.block(samples[None, ..., : (colours := 1 if samples.shape[2] <= 2 else 3)])[0]
        if samples.shape[2] > colours:
            pixels = np.dstack([pixels, tones.eight_bit(samples[..., colours:], None)])
        return self._opaque(to_picture(pixels))


def _is_binary(images: Array) -> bool:
    """Whether the largest value is 1."""
    peak = 0
    for part in spool.parts(images):
        if (peak := max(peak, images[part].max())) > 1:
            break
    return peak == 1


def _fetched(stored: Stored) -> bytes | Frame | Image.Image | NDArray[Any]:
    """DICOM that was not listed as such, in a parquet file or under another suffix, gives its first frame."""
    while callable(stored):
        stored = stored()
    if not (isinstance(content := stored, bytes) and filetypes.is_dicom(content)):
        return stored
    if not (frames := dicom.frames(lambda: content)):
        raise Unreadable("is a DICOM object without an image", "remove it")
    return frames[0]
