"""Bringing listed images to one size and number of channels, one at a time and each on its own."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedgen.config.data import DataSettings, colour
from fedgen.data.decoding import Decoder
from fedgen.data.dicom.reader import Reader
from fedgen.data.faults import Unreadable
from fedgen.data.images import Skipped
from fedgen.data.listing import Form, Listing, Stack, Stored
from fedgen.errors import FedgenError
from fedgen.formatting import counted
from fedgen.progress import Notice, Progress, Step

IMAGES_PER_STEP = 100
_TWELVE_BIT_PEAK = 4095


@dataclass(frozen=True, eq=False)
class Converted:
    """`kept` tells, for each listed record, whether it is among `images`."""

    images: NDArray[np.uint8]
    kept: NDArray[np.bool_]
    skipped: tuple[Skipped, ...]


def to_picture(pixels: NDArray[np.uint8]) -> Image.Image:
    """`pixels` is H×W×C."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def fit(picture: Image.Image, size: tuple[int, int], channels: int) -> NDArray[np.uint8]:
    """One picture as H×W×C, stretched to `size` (height, width) with antialiasing."""
    height, width = size
    mode = "L" if channels == 1 else "RGB"
    fitted = picture if picture.mode == mode else picture.convert(mode)
    if fitted.size != (width, height):
        fitted = fitted.resize((width, height), Image.Resampling.BICUBIC)
    return np.asarray(fitted).reshape(height, width, channels)


def convert(
    listings: Sequence[Listing], form: Form, settings: DataSettings, progress: Progress, what: str
) -> Converted:
    """Decode `listings` into one array. `what` names them for the user, such as "training images"."""
    # At this scale, a JPEG's own cheap reduction is lost in the resizing that follows.
    least_side = max(512, 4 * max(form.size))
    with closing(Reader(settings.window, settings.range)) as dicom:
        decoder = Decoder(settings.range, colour(settings.background), least_side, dicom)
        return _convert(listings, form, decoder, settings, progress, what)


def _convert(
    listings: Sequence[Listing],
    form: Form,
    decoder: Decoder,
    settings: DataSettings,
    progress: Progress,
    what: str,
) -> Converted:
    total = sum(map(len, listings))
    images, kept = _allocate(total, form), np.ones(total, np.bool_)
    skipped: list[Skipped] = []
    filled, reported = 0, False
    for listing in listings:
        start = filled + len(skipped)
        for result in _results(listing, form, decoder):
            done = filled + len(skipped)
            if isinstance(result, Unreadable):
                _require_skippable(listing, done - start, result, settings)
                skipped.append(Skipped(listing.name(done - start), result.cause))
                kept[done] = False
                continue
            if result.ndim == 3 and (done % IMAGES_PER_STEP == 0 or not reported):
                progress(Step(f"Reading {what}", done, total))
                reported = True
            block = result if result.ndim == 4 else result[None]
            images[filled : filled + len(block)] = block
            filled += len(block)
        if filled + len(skipped) - start != len(listing):
            raise FedgenError(f"{listing.origin} changed while it was being read; repeat the command.")
    if reported:
        progress(Step(f"Reading {what}", total, total))
    for advice in _advice(decoder, images[:filled], what):
        progress(Notice(advice))
    return Converted(images[:filled], kept, tuple(skipped))


def _results(listing: Listing, form: Form, decoder: Decoder) -> Iterator[NDArray[np.uint8] | Unreadable]:
    """In order: whole blocks that have the form already, single images, and the reasons for gaps."""
    pixels, channels = listing.pixels, 3 if form.colour else 1

    def one_by_one(images: Iterable[Stored]) -> Iterator[NDArray[np.uint8] | Unreadable]:
        for stored in images:
            try:
                yield fit(decoder.picture(stored), form.size, channels)
            except Unreadable as problem:
                yield problem

    def whole(block: NDArray[np.generic]) -> Iterable[NDArray[np.uint8] | Unreadable]:
        if block.shape[1:] == (*form.size, channels):
            with suppress(Unreadable):
                return [decoder.levels(block)]
        return one_by_one(block)

    if isinstance(pixels, Stack):
        return chain.from_iterable(map(whole, pixels.blocks()))
    return one_by_one(pixels.each())


def _allocate(count: int, form: Form) -> NDArray[np.uint8]:
    try:
        return np.empty((count, *form.size, 3 if form.colour else 1), np.uint8)
    except (MemoryError, ValueError) as error:
        raise FedgenError(
            f"{count:,} images of {form.size[0]}×{form.size[1]} pixels do not fit in memory; lower data.size."
        ) from error


def _require_skippable(listing: Listing, index: int, problem: Unreadable, settings: DataSettings) -> None:
    if settings.unreadable != "skip":
        raise FedgenError(
            f"{listing.describe(index)} {problem.cause}; {problem.remedy}, or set data.unreadable=skip."
        ) from problem


def _advice(decoder: Decoder, images: NDArray[np.uint8], what: str) -> Iterator[str]:
    peak = decoder.peak_of_sixteen_bit
    if decoder.bounds is None and peak is not None and peak <= _TWELVE_BIT_PEAK:
        yield (
            f"The 16-bit {what} reach only {peak:,}, so they come out nearly blank; set data.range to the "
            "values that mean black and white, such as 0,4095 for 12-bit data."
        )
    elif images.max(initial=0) == 1:
        yield (
            f"The {what} hold only 0 and 1 on a scale of 0 to 255, so they come out nearly black; "
            "if 1 means white, multiply them by 255."
        )
    if decoder.dicom.window and not decoder.dicom.used:
        yield f"data.window applies only to DICOM files, and the {what} have none; use data.range for others."
    if decoder.with_more_frames:
        yield (
            f"Only the first page or frame is read from {counted(decoder.with_more_frames, 'file')} "
            f"among the {what}; save each frame as a file to use them all."
        )
