"""A picture of an image set, with a row for each class."""

import math

import numpy as np
from PIL import Image, ImageDraw

from fedgen.contact_sheet.lettering import lettering
from fedgen.data.images import ImageSet, to_picture
from fedgen.formatting import shorten

MAX_CLASSES_SHOWN = 200
_ROWS_PER_PANEL = 50
_ROWS_AT_FULL_SIZE = 25
_LONGEST_NAME = 32
_GAP = 2
_MARGIN = 8


def contact_sheet(images: ImageSet, per_class: int = 12) -> Image.Image:
    """The first `per_class` images of each class, to the right of its name.

    Many classes get smaller tiles and continue in panels side by side. Classes past
    `MAX_CLASSES_SHOWN` are counted in a last line.
    """
    shown = min(len(images.classes), MAX_CLASSES_SHOWN)
    side, font_size = (64, 14) if shown <= _ROWS_AT_FULL_SIZE else (32, 11)
    names = [lettering(" ".join(name.split()), font_size) for name in images.classes[:shown]]
    names = [(shorten(name, _LONGEST_NAME), font) for name, font in names]
    tile = _tile_size(images.size, side)
    pitch_x = tile[0] + _GAP
    pitch_y = max(tile[1], font_size + _GAP) + _GAP
    name_width = math.ceil(max((font.getlength(name) for name, font in names), default=0)) + 2 * _MARGIN
    panel_width = name_width + per_class * pitch_x
    panels = max(1, math.ceil(shown / _ROWS_PER_PANEL))
    rows = math.ceil(shown / panels)
    omitted = len(images.classes) - shown

    height = (rows + 1 if omitted else rows) * pitch_y + 2 * _MARGIN
    sheet = Image.new("RGB", (panels * panel_width + _MARGIN, height), "white")
    draw = ImageDraw.Draw(sheet)
    resample = Image.Resampling.NEAREST if max(images.size) <= side else Image.Resampling.LANCZOS
    for label, (name, font) in enumerate(names):
        left = label // rows * panel_width
        top = _MARGIN + label % rows * pitch_y
        draw.text((left + _MARGIN, top + (pitch_y - font_size) // 2 - _GAP), name, "black", font)
        for column, index in enumerate(np.flatnonzero(images.labels == label)[:per_class]):
            picture = to_picture(images.images[index]).resize(tile, resample)
            sheet.paste(picture, (left + name_width + column * pitch_x, top))
    if omitted:
        note, font = lettering(f"and {omitted:,} more classes", font_size)
        draw.text((_MARGIN, 2 * _MARGIN + rows * pitch_y), note, "black", font)
    return sheet


def _tile_size(size: tuple[int, int], side: int) -> tuple[int, int]:
    """Width and height within `side`. Enlarging by a whole factor keeps all pixels the same size."""
    scale = side // max(size) or side / max(size)
    return max(1, round(size[1] * scale)), max(1, round(size[0] * scale))
