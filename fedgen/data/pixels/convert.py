"""Bringing listed images to one size and number of channels, one at a time and each on its own."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgen.data.faults import Unreadable
from fedgen.data.images import fit
from fedgen.data.listing import Form, Listing, Request
from fedgen.data.pixels.decoding import Decoder, form_of
from fedgen.errors import FedgenError
from fedgen.progress import Step

_IMAGES_PER_STEP = 100
_VALUES_PER_BLOCK = 2**20


def survey(listings: Sequence[Listing], request: Request) -> list[Form]:
    """The form of each image. Unreadable ones are dealt with when the pixels are read."""
    forms = [form for one in listings for form in one.forms or () if form]
    unseen = [stored for one in listings if one.forms is None for stored in one.images]
    found = map(form_of, _reported(unseen, "Finding the images' size", request))
    return [*forms, *filter(None, found)]


def convert(
    listings: Sequence[Listing], labels: NDArray[np.int64], form: Form, request: Request, what: str
) -> tuple[NDArray[np.uint8], list[str]]:
    """The records whose `labels` are not -1, and the PatientID of every record that has one.

    Unreadable ones get that label. Messages call them `what`.
    """
    try:
        images = np.empty((len(labels), *form.size, form.channels), np.uint8)
    except (MemoryError, ValueError) as error:
        size = f"{len(labels):,} images of {form.size[0]}×{form.size[1]} pixels"
        raise FedgenError(f"{size} do not fit in memory; lower data.size.") from error
    decoder = Decoder(request.settings, form.size)
    usual = Decoder(request.settings, (1, 1))
    patients = [""] * len(labels)
    singly: list[tuple[int, Listing, int]] = []
    end = 0
    for listing in listings:
        start = end
        end += len(stored := listing.images)
        if isinstance(stored, np.ndarray) and stored.shape[1:] == images.shape[1:] and not request.at_site:
            with suppress(Unreadable):
                for at in range(0, len(stored), step := math.ceil(_VALUES_PER_BLOCK / stored[0].size)):
                    images[start:end][at : at + step] = decoder.block(stored[at : at + step])
                continue
        singly += [(start + at, listing, at) for at in np.flatnonzero(labels[start:end] >= 0).tolist()]
    for row, listing, at in _reported(singly, f"Reading {what}", request):
        try:
            images[row] = fit(picture := decoder.picture(image := listing.images[at]), *form)
            patients[row] = decoder.patient
            if request.at_site:  # at one reduction, whatever size the kit asks for
                seen = picture if decoder.least_side == usual.least_side else usual.picture(image)
                request.contrasts.append(int(np.ptp(seen.getextrema())))
        except Unreadable as problem:
            request.reject(listing.name(at), listing.describe(at), problem)
            labels[row] = -1
    images = images if labels.min() >= 0 else images[labels >= 0]
    for advice in decoder.advice(images, what):
        request.note(advice)
    return images, patients


def _reported(items: Sequence[Any], task: str, request: Request) -> Iterator[Any]:
    for done, item in enumerate(items):
        if done % _IMAGES_PER_STEP == 0:
            request.progress(Step(task, done, len(items)))
        yield item
    if items:
        request.progress(Step(task, len(items), len(items)))
