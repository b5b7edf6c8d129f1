"""Opening files with Pillow, and what it would get wrong: deep colour, bands, and faulty metadata."""

import io
import sys
import zlib
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from fedgen.data.faults import AS_ARRAYS, Unreadable, limit_pixels
from fedgen.data.listing import Form
from fedgen.data.pixels import filetypes

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_PNG_OPTIONAL = (b"eXIf", b"acTL", b"fcTL", b"fdAT")
# JFIF, EXIF and XMP, and Adobe's colour transform, with the least length at which each makes sense.
_JPEG_KEPT = {0xE0: 16, 0xE1: 16, 0xEE: 14}
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM"}
_SIDEWAYS = {5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def opened(content: bytes, least_side: int = 0) -> Image.Image:
    """Unused metadata is dropped first, so that its faults cannot spoil good pixels."""
    if content.startswith((b"II", b"MM")):
        _refuse_bands(content)
    clean = _png(content) if content.startswith(_PNG) else _jpeg(content)
    try:
        picture = Image.open(io.BytesIO(clean), formats=filetypes.FORMATS)
    except Image.UnidentifiedImageError as error:
        raise filetypes.unidentified(content) from error
    limit_pixels(*picture.size)
    if least_side:
        picture.draft(None, (least_side, least_side))
    # Pillow stretches a PNG's 2-bit or 4-bit grey to 8 bits, but not the level that is transparent.
    if isinstance(level := picture.info.get("transparency"), int):
        top = {"L;2": 3, "L;4": 15}.get(_raw_mode(picture), 255)
        picture.info["transparency"] = level * 255 // top if level <= top else level
    return picture


def form_of(picture: Image.Image) -> Form:
    grey = Image.getmodebase(picture.mode) == "L" or _raw_mode(picture).startswith("LA")
    sideways = getattr(turn(picture), "name", None) in _SIDEWAYS.values()
    return Form(picture.size if sideways else (picture.height, picture.width), 1 if grey else 3)


def turn(picture: Image.Image) -> Image.Transpose | None:
    """The EXIF orientation that is still to be applied. Pillow turns a TIFF by itself."""
    if picture.format != "TIFF" and picture.info:
        # The PNG class's own method would decode the pixels to look for metadata behind them.
        with suppress(Exception):
            return Image.Transpose[(_TURNS | _SIDEWAYS)[Image.Image.getexif(picture)[Tag.Orientation]]]
    return None


def is_negative(picture: Image.Image) -> bool:
    """Whether a TIFF stores white as zero. Pillow allows for that only up to 8 bits."""
    return getattr(picture, "tag_v2", {}).get(Tag.PhotometricInterpretation) == 0


def deep_samples(picture: Image.Image, content: object) -> NDArray[Any] | None:
    """The stored values as H×W×C with any alpha last, or None for a picture of 8 bits or fewer."""
    raw = _raw_mode(picture)
    tags = getattr(picture, "tag_v2", {})
    in_planes = tags.get(Tag.PlanarConfiguration) == 2 and len(picture.getbands()) > 1
    if in_planes and tags[Tag.BitsPerSample][0] > 8:
        raise Unreadable("keeps 16-bit colour in separate planes", "save it with interleaved samples")
    if picture.mode == "F" or picture.mode.startswith("I"):
        # Pillow widens some 16-bit files to 32 bits, which would lose the range of their type.
        samples = np.asarray(picture)[..., None]
        samples = samples.astype(np.int16) if raw.startswith("I;16") and raw.endswith("S") else samples
        samples = samples.astype(np.uint16) if (picture.mode, picture.format) == ("I", "PPM") else samples
    elif isinstance(content, bytes) and raw[:-1] in ("RGB;16", "RGBX;16", "RGBA;16", "LA;16"):
        # Pillow keeps only each sample's high byte. Decoding again in the other byte order gives the low.
        twin: Any = opened(content)
        other = "RGBA" if raw.startswith("LA") else raw[:-1] + _OTHER_BYTE[raw[-1]]
        twin.tile = [t._replace(args=other if t.args == raw else (other, *t.args[1:])) for t in twin.tile]
        low = np.asarray(twin)
        high = np.asarray(picture).astype(np.uint16)
        samples = low.view(">u2") if raw.startswith("LA") else high << 8 | low
    else:
        return None
    if (key := picture.info.get("transparency")) is None or samples.dtype.itemsize != 2:
        return samples
    return np.dstack([samples, np.where((samples == key).all(axis=2), np.uint16(0), np.uint16(65535))])


def _raw_mode(picture: Image.Image) -> str:
    """Pillow's name for how the samples lie in the file. It is gone once the picture is loaded."""
    arguments = tiles[0].args if (tiles := getattr(picture, "tile", None)) else None
    first = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return first if isinstance(first, str) else ""


def _refuse_bands(content: bytes) -> None:
    """Pillow reads a TIFF's colours and alpha, but of other bands only the first, or none."""
    tags = TiffImagePlugin.ImageFileDirectory_v2(content[: 16 if content[2] == ord("+") else 8])
    (stream := io.BytesIO(content)).seek(tags.next)
    tags.load(stream)
    is_grey = tags.get(Tag.PhotometricInterpretation) in (0, 1)
    if (bands := tags.get(Tag.SamplesPerPixel, 1)) > (2 if is_grey else 4):
        raise Unreadable(f"is a multispectral TIFF of {bands} bands", f"choose one or three, and {AS_ARRAYS}")


def _png(content: bytes) -> bytes:
    """Pillow checks the checksums of metadata and not those of pixels; this does the reverse."""
    chunks = list[bytes]()
    start = len(_PNG)
    while start + 8 <= len(content) and (kind := content[start + 4 : start + 8]) != b"IEND":
        chunk = content[start : (start := start + 12 + int.from_bytes(content[start : start + 4]))]
        if kind in _PNG_PIXELS + _PNG_OPTIONAL and zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]:
            # Placed before the pixels, the orientation can be read without decoding them.
            chunks.insert(1 if kind == b"eXIf" else len(chunks), chunk)
        elif kind in _PNG_PIXELS:
            raise Unreadable("is cut off or damaged")
    return b"".join([_PNG, *chunks, b"\0\0\0\0IEND\xaeB`\x82"])


def _jpeg(content: bytes) -> bytes:
    """Any other file stays as it is."""
    kept = [content[:2]]
    start = 2
    while kept[0] == b"\xff\xd8" and len(head := content[start : start + 4]) == 4 and head[0] == 0xFF:
        if not (0xE0 <= (marker := head[1]) <= 0xEF or marker == 0xFE):
            break
        segment = content[start : (start := start + 2 + int.from_bytes(head[2:]))]
        if marker in _JPEG_KEPT and len(segment) - 2 >= _JPEG_KEPT[marker]:
            kept.append(segment)
    return b"".join([*kept, content[start:]])
