"""From one frame's stored values to 8-bit pixels, by the settings and the frame's own file alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.data.dicom.parsing import GREYS
from fedgen.data.faults import Unreadable
from fedgen.data.tones import eight_bit

Pair = tuple[float, float]


def displayed(
    stored: NDArray[Any], dataset: Any, index: int, window: Pair | None, bounds: Pair | None
) -> NDArray[np.uint8]:
    """`stored` is frame `index`: H×W, or H×W×3 in RGB."""
    kind = dataset.PhotometricInterpretation
    if kind not in GREYS:
        return _colours(stored, dataset, bounds)
    if stored.ndim != 2:
        raise Unreadable("is cut off or damaged")
    values = _rescaled(stored, _tags(dataset, index, "PixelValueTransformationSequence"))
    if not np.isfinite(values).all():
        raise Unreadable("holds NaN or infinite values", "replace them with numbers")
    if window:
        shares = _linear(values, *window)
    elif bounds:
        shares = _between(values, *bounds)
    elif (own := _own_window(values, _tags(dataset, index, "FrameVOILUTSequence"))) is not None:
        shares = own
    elif values is stored and dataset.BitsStored == 8 and stored.dtype.kind == "u":
        shares = _between(values, 0, 255)
    else:
        shares = _between(values, float(values.min()), float(values.max()))
    levels = (shares.clip(0, 1) * 255 + 0.5).astype(np.uint8)
    return 255 - levels if kind == "MONOCHROME1" else levels


def _tags(dataset: Any, index: int, sequence: str) -> Any:
    """An enhanced file keeps the tags with each frame, or once for all; any other, at its top."""
    own = (dataset.get("PerFrameFunctionalGroupsSequence") or [])[index : index + 1]
    for groups in (*own, *(dataset.get("SharedFunctionalGroupsSequence") or [])):
        if items := groups.get(sequence):
            return items[0]
    return dataset


def _rescaled(stored: NDArray[Any], tags: Any) -> NDArray[Any]:
    """`stored` itself if the file leaves its values as they are."""
    if tables := tags.get("ModalityLUTSequence"):
        return _looked_up(stored, tables[0])
    slope, intercept = _number(tags, "RescaleSlope") or 1, _number(tags, "RescaleIntercept") or 0
    return stored if (slope, intercept) == (1, 0) else stored.astype(np.float64) * slope + intercept


def _looked_up(stored: NDArray[Any], table: Any) -> NDArray[Any]:
    count, first, _ = table.LUTDescriptor
    count, entries = count or 2**16, table.LUTData
    if isinstance(entries, bytes):
        words = ">u2" if table.original_encoding[1] is False else "<u2"
        entries = np.frombuffer(entries, words if len(entries) >= 2 * count else "u1")
    return np.atleast_1d(entries)[(stored.astype(np.int64) - first).clip(0, count - 1)]


def _own_window(values: NDArray[Any], tags: Any) -> NDArray[np.float64] | None:
    try:
        centre, width = _number(tags, "WindowCenter"), _number(tags, "WindowWidth")
    except ValueError:
        return None
    if centre is None or width is None or not (np.isfinite(centre + width) and width > 0):
        return None
    function = tags.get("VOILUTFunction")
    if function == "SIGMOID":
        return 0.5 + 0.5 * np.tanh(2 * np.subtract(values, centre, dtype=np.float64) / width)
    if function == "LINEAR_EXACT" or width <= 1:
        return _between(values, centre - width / 2, centre + width / 2)
    return _linear(values, centre, width)


def _linear(values: NDArray[Any], centre: float, width: float) -> NDArray[np.float64]:
    """The standard's default function, whose ends are `centre − width/2` and one below the opposite."""
    return _between(values, centre - width / 2, centre + width / 2 - 1)


def _between(values: NDArray[Any], black: float, white: float) -> NDArray[np.float64]:
    above = np.subtract(values, black, dtype=np.float64)
    return above / (white - black) if white > black else np.sign(above)


def _number(tags: Any, name: str) -> float | None:
    """The first, where a tag has several."""
    value = tags.get(name)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        value = value[0] if value else None
    return None if value is None or value == "" else float(value)


def _colours(stored: NDArray[Any], dataset: Any, bounds: Pair | None) -> NDArray[np.uint8]:
    from pydicom.pixels import apply_color_lut

    kind = dataset.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = apply_color_lut(stored, dataset)[..., :3]
        if dataset.RedPaletteColorLookupTableDescriptor[2] == 8:
            return colours.astype(np.uint8)
        return eight_bit(colours, None)
    if kind not in ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT") or stored.shape[2:] != (3,):
        raise Unreadable("has a colour space that fedgen does not read", "export it as RGB")
    return eight_bit(stored, bounds or (0, 2**dataset.BitsStored - 1))
