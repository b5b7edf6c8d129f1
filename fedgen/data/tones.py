"""From stored values to opaque 8-bit pixels. No image's result depends on another image."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedgen.data.faults import Unreadable

# Resampling leaves floats a little outside [0, 1].
_OVERSHOOT = 0.05


def eight_bit(values: NDArray[Any], bounds: tuple[float, float] | None) -> NDArray[np.uint8]:
    """Map `bounds`, or else the usual range of the values' type, to 0 and 255."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind == "b":
        return np.where(values, np.uint8(255), np.uint8(0))
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise Unreadable("holds NaN or infinite values", "replace them with numbers")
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


def is_sixteen_bit(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "iu" and values.itemsize == 2


def _usual_range(values: NDArray[Any]) -> tuple[float, float]:
    """Nothing fills a 32-bit integer's range: such arrays are mostly 8-bit pixels in NumPy's default type."""
    if is_sixteen_bit(values):
        return np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
    high, slack = (1, _OVERSHOOT) if values.dtype.kind == "f" else (255, 0)
    for value in (float(values.min()), float(values.max())):
        if not -slack <= value <= high + slack:
            raise Unreadable(
                f"holds the {values.dtype.name} value {value:g}, outside 0 to {high}",
                "set data.range to the values that mean black and white",
            )
    return 0, high


def opaque(picture: Image.Image, background: tuple[int, int, int]) -> Image.Image:
    """An 8-bit picture of any mode, in mode L or RGB."""
    if picture.has_transparency_data:
        layer = picture.convert("RGBA")
        canvas = Image.new("RGB", picture.size, background)
        canvas.paste(layer, mask=layer)
        return canvas
    if picture.mode in ("L", "RGB"):
        return picture
    return picture.convert("L" if picture.mode == "1" else "RGB")
