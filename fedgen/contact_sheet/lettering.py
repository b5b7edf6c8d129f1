"""Fonts for class names in any script."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font
from PIL import ImageFont

_DEJAVU = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")


def lettering(text: str, size: int) -> tuple[str, ImageFont.FreeTypeFont]:
    """`text` and a font that has all its letters. Failing that, missing letters become code points."""
    for path in _font_files():
        if all(_has(path, letter) for letter in text):
            return text, _font(path, size)
    spelled = "".join(letter if _has(_DEJAVU, letter) else f"[{ord(letter):04X}]" for letter in text)
    return spelled, _font(_DEJAVU, size)


def _font_files() -> Iterator[Path]:
    yield _DEJAVU
    yield from _installed()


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


def _has(path: Path, letter: str) -> bool:
    return ord(letter) in _letters(path)


@functools.cache
def _letters(path: Path) -> frozenset[int]:
    return frozenset(FT2Font(str(path)).get_charmap())


@functools.cache
def _font(path: Path, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)
