"""From one frame's stored values to 8-bit pixels, by the settings and the frame's own file alone."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.config.data import DataSettings
from fedgen.data.faults import Unreadable
from fedgen.data.pixels.tones import eight_bit, require_finite

_COLOURS = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")


def displayed(stored: NDArray[Any], dataset: Any, index: int, settings: DataSettings) -> NDArray[np.uint8]:
    """`stored` is frame `index`: H×W, or H×W×3 in RGB."""
    from pydicom.pixels import apply_color_lut

    kind = dataset.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = apply_color_lut(stored, dataset)[..., :3]
        shallow = dataset.RedPaletteColorLookupTableDescriptor[2] == 8
        return colours.astype(np.uint8) if shallow else eight_bit(colours, None)
    if kind in _COLOURS and stored.shape[2:] == (3,):
        return eight_bit(stored, settings.range or (0, 2**dataset.BitsStored - 1))
    if "MONOCHROME" not in kind or stored.ndim != 2:
        raise Unreadable("has a colour space that fedgen does not read", "export it as RGB")
    levels = (_grey(stored, dataset, index, settings).clip(0, 255) + 0.5).astype(np.uint8)
    # A MONOCHROME1 radiograph states its one inversion in both tags.
    inverse = kind == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    return 255 - levels if inverse else levels


def _grey(stored: NDArray[Any], dataset: Any, index: int, settings: DataSettings) -> NDArray[Any]:
    from pydicom.pixels import apply_modality_lut, apply_voi

    scale = _tags(dataset, index, "PixelValueTransformationSequence")
    scale.RescaleSlope = scale.get("RescaleSlope") or 1
    scale.RescaleIntercept = scale.get("RescaleIntercept") or 0
    values = apply_modality_lut(stored.astype(np.int64) if stored.dtype.kind in "iu" else stored, scale)
    require_finite(values)
    if settings.window:
        return _windowed(values, *settings.window)
    if settings.range:
        return _between(values, *settings.range)
    own = _tags(dataset, index, "FrameVOILUTSequence")
    with suppress(AttributeError, TypeError, ValueError):
        return _windowed(values, own.WindowCenter, own.WindowWidth, own.get("VOILUTFunction"))
    with suppress(AttributeError, IndexError, NotImplementedError):
        count, first, depth = own.VOILUTSequence[0].LUTDescriptor
        entries = values.round().astype(np.int64).clip(first, first + (count or 2**16) - 1)
        return _between(apply_voi(entries, own), 0, 2**depth - 1)
    if dataset.get("BitsStored") == 8 and stored.dtype.kind == "u" and np.array_equal(values, stored):
        return values
    return _between(values, float(values.min()), float(values.max()))


def _tags(dataset: Any, index: int, sequence: str) -> Any:
    """An enhanced file keeps the tags with each frame, or once for all; any other, at its top."""
    own = (dataset.get("PerFrameFunctionalGroupsSequence") or [])[index : index + 1]
    groups = (*own, *(dataset.get("SharedFunctionalGroupsSequence") or []))
    return next((items[0] for group in groups if (items := group.get(sequence))), dataset)


def _windowed(values: NDArray[Any], centre: Any, width: Any, function: str | None = None) -> NDArray[Any]:
    """pydicom windows onto the range of a file's own values, so it is shown one of 8 bits."""
    from pydicom import Dataset
    from pydicom.pixels import apply_windowing

    if function not in ("SIGMOID", "LINEAR_EXACT"):
        function = "LINEAR" if float(np.ravel(width)[0]) > 1 else "LINEAR_EXACT"
    tags = Dataset()
    tags.update({"PhotometricInterpretation": "MONOCHROME2", "BitsStored": 8, "PixelRepresentation": 0})
    tags.update({"WindowCenter": centre, "WindowWidth": width, "VOILUTFunction": function})
    return apply_windowing(values, tags)


def _between(values: NDArray[Any], black: float, white: float) -> NDArray[np.float64]:
    above = np.subtract(values, black, dtype=np.float64)
    return 255 * (above / (white - black) if white > black else np.sign(above))
