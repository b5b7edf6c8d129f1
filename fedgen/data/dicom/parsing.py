"""A DICOM file's bytes to a data set that is known to hold images."""

import io
import logging
import sys
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from PIL import Image

from fedgen.data import filetypes
from fedgen.data.faults import MAX_FILE_BYTES, Unreadable, limit_pixels, too_large, too_many_pixels
from fedgen.data.listing import Form
from fedgen.errors import FedgenError

GREYS = ("MONOCHROME1", "MONOCHROME2")

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_STORAGE = "1.2.840.10008.5.1.4.1.1."
_WHOLE_SLIDE = f"{_STORAGE}77.1.6"
# Segmentations and radiotherapy doses have pixels, but describe other images.
_OVERLAYS = (f"{_STORAGE}66.4", f"{_STORAGE}66.7", f"{_STORAGE}481.2")


class NoImage(Unreadable):
    """A report, an index or another sound object that is not a picture."""

    def __init__(self) -> None:
        super().__init__("is a DICOM object without an image", "remove it")


def require(module: str, package: str, what: str) -> None:
    if find_spec(module) is None:
        raise FedgenError(
            f"Reading {what} needs {package}; install fedgen's dicom extra, "
            "or run 'pip install pydicom python-gdcm'."
        )


def _import_pydicom() -> None:
    """pydicom imports GDCM, which fails if it finds a module or folder named `dl` beside a user's script."""
    if sys.modules.get("pydicom"):
        return
    require("pydicom", "pydicom", "DICOM files")
    modules: dict[str, Any] = sys.modules
    users_own, modules["dl"] = modules.get("dl"), None
    try:
        import_module("pydicom")
    finally:
        del modules["dl"]
        if users_own:
            modules["dl"] = users_own


@contextmanager
def quietly() -> Iterator[None]:
    """pydicom's warnings, logs and exceptions quote the values of tags, so none is passed on."""
    _import_pydicom()
    logger = logging.getLogger("pydicom")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (Unreadable, FedgenError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels() from None
    except Exception:
        raise Unreadable("is cut off or damaged") from None
    finally:
        logger.disabled = was_disabled


def parse(content: bytes) -> Any:
    """Call it `quietly`, as everything that touches the result."""
    import pydicom

    _limit_inflation(content)
    dataset = pydicom.dcmread(io.BytesIO(content), force=True)
    kind = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    if kind == _WHOLE_SLIDE:
        raise filetypes.whole_slide("DICOM")
    if kind in _OVERLAYS:
        raise NoImage
    if not any(name in dataset for name in _PIXELS):
        named = kind and kind.name != kind
        if (named and "Image" not in kind.name) or (kind and kind.is_private and "Rows" not in dataset):
            raise NoImage
        raise Unreadable("is cut off, or was saved without its pixels")
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, uid = dataset.original_encoding[0], pydicom.uid
        syntax = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    limit_pixels(dataset.Rows, dataset.Columns)
    _require_known_compression(dataset)
    return dataset


def form(dataset: Any) -> Form:
    return Form((dataset.Rows, dataset.Columns), dataset.PhotometricInterpretation not in GREYS)


def frame_count(dataset: Any) -> int:
    """The stated number, once the pixels are known to have room for it."""
    from pydicom.encaps import parse_fragments

    count = int(dataset.get("NumberOfFrames") or 1)
    pixels = next(dataset[name] for name in _PIXELS if name in dataset)
    if pixels.is_undefined_length:
        # The first fragment is the table of offsets.
        room = parse_fragments(pixels.value)[0] - 1
    else:
        room = 8 * len(pixels.value) // (dataset.Rows * dataset.Columns * dataset.BitsAllocated)
    if not 0 < count <= room:
        raise Unreadable("is cut off or damaged")
    return count


def _require_known_compression(dataset: Any) -> None:
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax.is_transfer_syntax and (not syntax.is_compressed or plugin(dataset)):
        return
    name = syntax.name if syntax.is_transfer_syntax else "an unknown format"
    raise Unreadable(f"is compressed as {name}, which fedgen does not read", "export it uncompressed")


def plugin(dataset: Any) -> str | None:
    """One decoder for each compression, so that pixels do not depend on what else is installed."""
    from pydicom import uid

    plugins = {
        uid.RLELossless: "pydicom",
        uid.JPEGBaseline8Bit: "pillow",
        uid.JPEGExtended12Bit: "pillow" if dataset.get("BitsStored") == 8 else None,
        uid.JPEG2000Lossless: "pillow",
        uid.JPEG2000: "pillow",
        uid.JPEGLossless: "gdcm",
        uid.JPEGLosslessSV1: "gdcm",
        uid.JPEGLSLossless: "gdcm",
        uid.JPEGLSNearLossless: "gdcm",
    }
    return plugins.get(dataset.file_meta.TransferSyntaxUID)


def _limit_inflation(content: bytes) -> None:
    """pydicom would inflate a deflated file whatever its size."""
    from pydicom import filereader, uid

    stream = io.BytesIO(content)
    filereader.read_preamble(stream, force=True)
    meta = filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
    if meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
        return
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while block := stream.read(2**14):
        size += len(inflater.decompress(block))
        if size > MAX_FILE_BYTES:
            raise too_large()
