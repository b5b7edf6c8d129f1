"""The full values of pictures with more than 8 bits per sample."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from fedgen.data.faults import Unreadable

_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_SEPARATE_PLANES = 2
_WHITE_IS_ZERO = 0


def raw_mode(picture: Image.Image) -> str:
    """Pillow's name for how the samples lie in the file. It is gone once the picture is loaded."""
    tiles = getattr(picture, "tile", None)
    arguments = tiles[0].args if tiles else None
    first = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    return first if isinstance(first, str) else ""


def deep_samples(picture: Image.Image, reopen: Callable[[], Image.Image] | None) -> NDArray[Any] | None:
    """The stored values as H×W×C with any alpha last, or None for a picture of 8 bits or fewer."""
    raw, tags = raw_mode(picture), getattr(picture, "tag_v2", {})
    deep_colour = len(picture.getbands()) > 1 and tags.get(ExifTags.Base.BitsPerSample, (0,))[0] > 8
    if deep_colour and tags.get(ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES:
        raise Unreadable("keeps 16-bit colour in separate planes", "save it with interleaved samples")
    if picture.mode == "F" or picture.mode.startswith("I"):
        samples = _grey(picture, raw)
    elif reopen and raw[:-1] in ("RGB;16", "RGBX;16", "RGBA;16", "LA;16"):
        samples = _colour(picture, reopen(), raw)
    else:
        return None
    if (key := picture.info.get("transparency")) is None or samples.dtype.itemsize != 2:
        return samples
    return np.dstack([samples, np.where((samples == key).all(axis=2), np.uint16(0), np.uint16(65535))])


def is_negative(picture: Image.Image) -> bool:
    """Whether a TIFF stores white as zero. Pillow allows for that only up to 8 bits."""
    return getattr(picture, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO


def _grey(picture: Image.Image, raw: str) -> NDArray[Any]:
    """Pillow widens some 16-bit files to 32 bits, which would lose the range of their type."""
    samples = np.asarray(picture)[..., None]
    if raw.startswith("I;16") and raw.endswith("S"):
        return samples.astype(np.int16)
    return samples.astype(np.uint16) if picture.mode == "I" and picture.format == "PPM" else samples


def _colour(picture: Image.Image, twin: Any, raw: str) -> NDArray[np.uint16]:
    """Pillow keeps only each sample's high byte. Decoding `twin` in the other byte order gives the low."""
    other = "RGBA" if raw.startswith("LA") else raw[:-1] + _OTHER_BYTE[raw[-1]]
    twin.tile = [
        tile._replace(args=other if isinstance(tile.args, str) else (other, *tile.args[1:]))
        for tile in twin.tile
    ]
    if raw.startswith("LA"):
        return np.asarray(twin).view(">u2").astype(np.uint16)
    return np.asarray(picture).astype(np.uint16) << 8 | np.asarray(twin)
