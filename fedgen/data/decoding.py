"""One stored image to an upright, opaque, 8-bit picture."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from fedgen.data import filetypes
from fedgen.data.arrays import array_form, channels_last
from fedgen.data.deep import deep_samples, is_negative, raw_mode
from fedgen.data.dicom.reader import Reader, first_frame
from fedgen.data.faults import Unreadable, limit_pixels, too_many_pixels
from fedgen.data.listing import Form, Frame, Stored
from fedgen.data.metadata import png_header, without_metadata
from fedgen.data.tones import eight_bit, is_sixteen_bit, opaque
from fedgen.errors import FedgenError

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIRST_SIDEWAYS = 5
_GREY_LEVELS = {"L;2": 3, "L;4": 15}


def form_of(stored: Stored) -> Form:
    """Reads the header and decodes no pixels."""
    if isinstance(stored, np.ndarray):
        return array_form(stored.shape, stored.dtype)
    stored = stored() if callable(stored) else stored
    if isinstance(stored, Frame):
        return stored.form
    if isinstance(stored, bytes) and filetypes.is_dicom(stored):
        return first_frame(stored).form
    # Opening a small PNG with Pillow takes nearly as long as decoding it.
    if isinstance(stored, bytes) and (header := png_header(stored)):
        limit_pixels(*header[:2])
        return Form(header[:2], header[2])
    with _pillow_errors():
        picture = stored if isinstance(stored, Image.Image) else _opener(stored)()
        width, height = picture.size
        grey = Image.getmodebase(picture.mode) == "L" or raw_mode(picture).startswith("LA")
        return Form(
            (width, height) if _orientation(picture) >= _FIRST_SIDEWAYS else (height, width), not grey
        )


@dataclass
class Decoder:
    """Decodes each image on its own. What it notes along the way serves only to advise the user.

    A JPEG may be decoded at a reduced scale that leaves at least `least_side` pixels on each side.
    """

    bounds: tuple[float, float] | None
    background: tuple[int, int, int]
    least_side: int
    dicom: Reader
    peak_of_sixteen_bit: int | None = None
    with_more_frames: int = 0

    def picture(self, stored: Stored) -> Image.Image:
        """The image in mode L or RGB."""
        if isinstance(stored, np.ndarray):
            array_form(stored.shape, stored.dtype)
            return self._from_samples(channels_last(stored[None])[0])
        stored = stored() if callable(stored) else stored
        if isinstance(stored, bytes) and filetypes.is_dicom(stored):
            stored = first_frame(stored)
            self.with_more_frames += stored.count > 1
        if isinstance(stored, Frame):
            return Image.fromarray(self.dicom.pixels(stored))
        with _pillow_errors():
            if isinstance(stored, Image.Image):
                return self._upright(stored, None)
            reopen = _opener(stored)
            picture = reopen()
            picture.draft(None, (self.least_side, self.least_side))
            _scale_transparent_grey(picture)
            return self._upright(picture, reopen)

    def levels(self, values: NDArray[Any]) -> NDArray[np.uint8]:
        if is_sixteen_bit(values):
            peak = max(int(values.max()), -int(values.min()) - 1)
            self.peak_of_sixteen_bit = max(peak, self.peak_of_sixteen_bit or 0)
        return eight_bit(values, self.bounds)

    def _upright(self, picture: Image.Image, reopen: Callable[[], Image.Image] | None) -> Image.Image:
        turn, negative = _TURNS.get(_orientation(picture)), is_negative(picture)
        # A phone's photo (MPO) carries previews and depth maps that nobody thinks of as frames.
        more_frames = picture.format != "MPO" and getattr(picture, "is_animated", False)
        samples = deep_samples(picture, reopen)
        if samples is None:
            picture.load()
            flat = opaque(picture, self.background)
        else:
            flat = self._from_samples(samples)
            flat = flat.point(range(255, -1, -1)) if negative else flat
        self.with_more_frames += more_frames
        return flat if turn is None else flat.transpose(turn)

    def _from_samples(self, samples: NDArray[Any]) -> Image.Image:
        """`samples` is H×W×C. With two or four channels the last is alpha, which has its type's range."""
        colours = 1 if samples.shape[2] <= 2 else 3
        pixels = self.levels(samples[..., :colours])
        if samples.shape[2] > colours:
            pixels = np.dstack([pixels, eight_bit(samples[..., colours:], None)])
        picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return opaque(picture, self.background)


def _opener(stored: bytes) -> Callable[[], Image.Image]:
    content = without_metadata(stored)

    def open_picture() -> Image.Image:
        try:
            picture = Image.open(io.BytesIO(content), formats=filetypes.FORMATS)
        except Image.UnidentifiedImageError as error:
            raise filetypes.unidentified(content) from error
        limit_pixels(*picture.size)
        return picture

    return open_picture


@contextmanager
def _pillow_errors() -> Iterator[None]:
    """Pillow answers damaged files with warnings, and with exceptions of nearly every type."""
    with warnings.catch_warnings(action="ignore"):
        try:
            yield
        except (Unreadable, FedgenError, MemoryError):
            raise
        except Image.DecompressionBombError as error:
            raise too_many_pixels() from error
        except Exception as error:
            raise Unreadable("is cut off or damaged") from error


def _orientation(picture: Image.Image) -> int:
    """The EXIF orientation that is still to be applied. Pillow turns a TIFF by itself."""
    if picture.format == "TIFF" or not picture.info:
        return 1
    try:
        # The PNG class's own method would decode the pixels to look for metadata behind them.
        orientation = Image.Image.getexif(picture).get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return int(orientation) if orientation in _TURNS else 1


def _scale_transparent_grey(picture: Image.Image) -> None:
    """Pillow stretches a PNG's 2-bit or 4-bit grey to 8 bits, but not the level that is transparent."""
    top, level = _GREY_LEVELS.get(raw_mode(picture)), picture.info.get("transparency")
    if top and isinstance(level, int) and level <= top:
        picture.info["transparency"] = level * 255 // top
