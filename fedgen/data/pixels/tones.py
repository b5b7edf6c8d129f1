"""From an array's shape and values to 8-bit pixels. No image's result depends on another image."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.data.faults import Unreadable, limit_pixels
from fedgen.data.listing import Form

# Resampling leaves floats a little outside [0, 1].
_OVERSHOOT = 0.05


def channels_last(block: NDArray[Any]) -> NDArray[Any]:
    """A block of images as n×H×W×C."""
    if block.dtype.kind not in "buif":
        raise Unreadable(f"holds values of type {block.dtype.name}", "store pixels as integers or floats")
    shape = block.shape[1:]
    block = block[..., None] if block.ndim == 3 else block
    # 4 is also the smallest side, so it counts as channels only when nothing else can.
    for axis, counts in (3, (1, 3)), (1, (1, 3)), (3, (4,)), (1, (4,)):
        if block.ndim == 4 and min(shape) > 0 and block.shape[axis] in counts:
            block = np.moveaxis(block, axis, 3)
            limit_pixels(*block.shape[1:3])
            return block
    raise Unreadable(f"has the shape {shape}", "store it as H×W, H×W×C or C×H×W with 1, 3 or 4 channels")


def form_of(block: NDArray[Any]) -> Form:
    """That of each image in a block, n×H×W×C."""
    _, height, width, channels = block.shape
    return Form((height, width), 3 if channels > 1 else 1)


def eight_bit(values: NDArray[Any], bounds: tuple[float, float] | None) -> NDArray[np.uint8]:
    """Map `bounds`, or else the usual range of the values' type, to 0 and 255."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind == "b":
        return np.where(values, np.uint8(255), np.uint8(0))
    require_finite(values)
    low, high = bounds or _usual_range(values)
    scaled: NDArray[np.float64] = np.subtract(values, low, dtype=np.float64)
    if values.dtype.kind == "f":
        scaled *= 255 / (high - low)
        scaled += 0.5
    else:
        # 256 equal bins undo both ways of widening 8 bits: shifting them, and stretching them.
        scaled *= 256
        scaled /= high - low
    return scaled.clip(0, 255, out=scaled).astype(np.uint8)


def require_finite(values: NDArray[Any]) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise Unreadable("holds NaN or infinite values", "replace them with numbers")


def is_sixteen_bit(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "iu" and values.itemsize == 2


def _usual_range(values: NDArray[Any]) -> tuple[float, float]:
    """Nothing fills a 32-bit integer's range: such arrays are mostly 8-bit pixels in NumPy's default type."""
    if is_sixteen_bit(values):
        return np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
    high, slack = (1, _OVERSHOOT) if values.dtype.kind == "f" else (255, 0)
    for value in (float(values.min()), float(values.max())):
        if not -slack <= value <= high + slack:
            cause = f"holds the {values.dtype.name} value {value:g}, outside 0 to {high}"
            raise Unreadable(cause, "set data.range to the values that mean black and white")
    return 0, high
