"""Fonts for class names in any script."""

import functools
from contextlib import suppress
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font
from PIL import ImageFont

_DEJAVU = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")


def lettering(text: str, size: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """`text` and a font that has all its letters. Failing that, missing letters become code points."""
    if lacking := set(text) - _letters(_DEJAVU):
        for path in _installed():
            if set(text) <= _letters(path):
                return text, ImageFont.truetype(path, size)
    spelled = "".join(f"[{ord(letter):04X}]" if letter in lacking else letter for letter in text)
    return spelled, ImageFont.truetype(_DEJAVU, size)


@functools.cache
def _installed() -> list[Path]:
    """The system's fonts that can be drawn at any size, regular weights first."""
    from matplotlib.font_manager import findSystemFonts

    usable = []
    for path in map(Path, findSystemFonts()):
        with suppress(OSError, RuntimeError):
            face = FT2Font(str(path))
            if face.scalable:
                usable.append((face.style_name not in ("Regular", "Book"), path))
    return [path for _, path in sorted(usable)]


@functools.cache
def _letters(path: Path) -> frozenset[str]:
    return frozenset(map(chr, FT2Font(str(path)).get_charmap()))
