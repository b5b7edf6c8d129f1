"""DICOM files, through pydicom, which is imported only when one is met."""

import io
import logging
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.data.faults import Unreadable, decoding_errors, limit_bytes, limit_pixels
from fedgen.data.listing import Form, Frame
from fedgen.data.pixels import filetypes
from fedgen.errors import FedgenError

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_STORAGE = "1.2.840.10008.5.1.4.1.1."
_WHOLE_SLIDE = f"{_STORAGE}77.1.6"
# Segmentations and radiotherapy doses have pixels, but describe other images.
_OVERLAYS = (f"{_STORAGE}66.4", f"{_STORAGE}66.7", f"{_STORAGE}481.2")
# In a fixed order, so that pixels do not depend on what else is installed.
_DECODERS = ("pydicom", "pillow", "gdcm")


def frames(content: Callable[[], bytes]) -> list[Frame]:
    """There are none in a report, an index or another sound object that is not a picture."""
    with quietly():
        from pydicom.encaps import parse_fragments

        dataset = parse(content())
        kind = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
        pixels = next((dataset[name] for name in _PIXELS if name in dataset), None)
        if kind == _WHOLE_SLIDE:
            raise filetypes.whole_slide("DICOM")
        no_picture = kind and ("Rows" not in dataset if kind.name == kind else "Image" not in kind.name)
        if kind in _OVERLAYS or (pixels is None and no_picture and (kind.is_private or kind.name != kind)):
            return []
        if pixels is None:
            raise Unreadable("is cut off, or was saved without its pixels")
        limit_pixels(dataset.Rows, dataset.Columns)
        _decoders(dataset)
        if pixels.is_undefined_length:
            room = parse_fragments(pixels.value)[0] - 1  # the first fragment is the table of offsets
        else:
            room = 8 * len(pixels.value) // (dataset.Rows * dataset.Columns * dataset.BitsAllocated)
        if not 0 < (count := int(dataset.get("NumberOfFrames") or 1)) <= room:
            raise Unreadable("is cut off or damaged")
        form = Form((dataset.Rows, dataset.Columns), 1 if "MONO" in dataset.PhotometricInterpretation else 3)
        patient = str(dataset.get("PatientID") or "")
    return [Frame(content, index, count, form, patient) for index in range(count)]


def stored_values(dataset: Any, frame: Frame) -> NDArray[Any]:
    """H×W, or H×W×3 in RGB, from the first decoder that succeeds. Call it `quietly`."""
    from pydicom.pixels import pixel_array

    for name in _decoders(dataset):
        if name == "gdcm":
            return _with_gdcm(dataset, frame)
        with suppress(RuntimeError, ValueError):
            return pixel_array(dataset, index=frame.index, decoding_plugin=name)
    raise Unreadable("is cut off or damaged")


@contextmanager
def quietly() -> Iterator[None]:
    """pydicom's warnings, logs and exceptions quote the values of tags, so none is passed on."""
    _import_pydicom()
    logger = logging.getLogger("pydicom")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        with decoding_errors():
            yield
    finally:
        logger.disabled = was_disabled


def _import_pydicom() -> None:
    """pydicom imports GDCM, which fails if it finds a module or folder named `dl` beside a user's script."""
    if sys.modules.get("pydicom"):
        return
    if not (find_spec("pydicom") and find_spec("gdcm")):
        raise FedgenError("Reading DICOM files needs pydicom; install fedgen's dicom extra, 'fedgen[dicom]'.")
    hidden = "dl" not in sys.modules and sys.modules.setdefault("dl", None) is None  # type: ignore[arg-type]
    import pydicom  # noqa: F401

    if hidden:
        del sys.modules["dl"]


def parse(content: bytes) -> Any:
    from pydicom import dcmread, filereader, uid

    filereader.read_preamble(stream := io.BytesIO(content), force=True)
    meta = filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag >> 16 != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        # pydicom would inflate it whatever its size.
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        size = 0
        while block := stream.read(2**14):
            limit_bytes(size := size + len(inflater.decompress(block)))
    dataset = dcmread(io.BytesIO(content), force=True)
    plain = uid.ImplicitVRLittleEndian if dataset.original_encoding[0] else uid.ExplicitVRLittleEndian
    dataset.file_meta.setdefault("TransferSyntaxUID", plain)
    return dataset


def _decoders(dataset: Any) -> list[str]:
    from pydicom.pixels import get_decoder

    syntax = dataset.file_meta.TransferSyntaxUID
    is_deep = "JPEG Extended" in syntax.name and dataset.BitsStored != 8
    with suppress(NotImplementedError, ValueError):
        decoder = get_decoder(syntax)
        usable = [one for one in _DECODERS if one in decoder.available_plugins and not is_deep]
        if names := [""] if decoder.is_native else usable:
            return names
    name = "12-bit JPEG" if is_deep else syntax.name if syntax.is_transfer_syntax else "an unknown format"
    raise Unreadable(f"is compressed as {name}, which fedgen does not read", "export it uncompressed")


def _with_gdcm(dataset: Any, frame: Frame) -> NDArray[Any]:
    """In a process of its own, because GDCM answers some damaged frames by aborting."""
    from loky import get_reusable_executor
    from pydicom.encaps import encapsulate, get_frame
    from pydicom.pixels import as_pixel_options

    options = as_pixel_options(dataset, number_of_frames=1)
    offsets = options.pop("extended_offsets", None)
    code = get_frame(dataset.PixelData, frame.index, number_of_frames=frame.count, extended_offsets=offsets)
    if b"\xff\xd9" not in code.rstrip(b"\0")[-8:] and not code.startswith(b"\0\0\0\x0cjP"):
        raise Unreadable("is cut off or damaged")  # GDCM would make up the rest
    syntax = str(dataset.file_meta.TransferSyntaxUID)
    return get_reusable_executor(1).submit(_decode, syntax, encapsulate([code]), options).result()


def _decode(syntax: str, code: bytes, options: dict[str, Any]) -> NDArray[np.generic]:
    with open(os.devnull, "wb") as nowhere, quietly():  # noqa: PTH123
        from pydicom.pixels import get_decoder

        os.dup2(nowhere.fileno(), 2)
        return get_decoder(syntax).as_array(code, index=0, decoding_plugin="gdcm", **options)[0]
