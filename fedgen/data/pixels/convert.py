"""Bringing listed images to one size and number of channels, one at a time and each on its own."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from fedgen.config.data import DataSettings
from fedgen.data.faults import Unreadable
from fedgen.data.images import fit
from fedgen.data.listing import Form, Listing, Request
from fedgen.data.pixels.decoding import Decoder, form_of
from fedgen.errors import FedgenError
from fedgen.progress import Step

_IMAGES_PER_STEP, _VALUES_PER_BLOCK = 100, 2**20


def survey(listings: Sequence[Listing], request: Request) -> list[Form]:
    """The form of each image. Unreadable ones are dealt with when the pixels are read."""
    forms = [form for one in listings for form in one.forms or () if form]
    unseen = [stored for one in listings if one.forms is None for stored in one.images]
    for done, stored in enumerate(unseen, 1):
        if form := form_of(stored):
            forms.append(form)
        if done % _IMAGES_PER_STEP == 0 or done == len(unseen):
            request.progress(Step("Finding the images' size", done, len(unseen)))
    return forms


def decoder_for(settings: DataSettings, size: tuple[int, int]) -> Decoder:
    """At this scale, a JPEG's own cheap reduction is lost in the resizing that follows."""
    return Decoder(settings, max(512, 4 * max(size)))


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
    decoder, usual = (decoder_for(request.settings, size) for size in (form.size, (1, 1)))
    patients = [""] * len(labels)
    end, reported = 0, False
    for listing in listings:
        start, end, stored = end, end + len(listing.images), listing.images
        if isinstance(stored, np.ndarray) and stored.shape[1:] == images.shape[1:] and not request.at_site:
            with suppress(Unreadable):
                for at in range(0, len(stored), step := math.ceil(_VALUES_PER_BLOCK / stored[0].size)):
                    images[start:end][at : at + step] = decoder.block(stored[at : at + step])
                continue
        for at in np.flatnonzero(labels[start:end] >= 0).tolist():
            if (start + at) % _IMAGES_PER_STEP == 0 or not reported:
                request.progress(Step(f"Reading {what}", start + at, len(labels)))
                reported = True
            try:
                images[start + at] = fit(picture := decoder.picture(stored[at]), *form)
                patients[start + at] = decoder.patient
                if request.at_site:  # at one reduction, whatever size the kit asks for
                    seen = picture if decoder.least_side == usual.least_side else usual.picture(stored[at])
                    request.contrasts.append(int(np.ptp(seen.getextrema())))
            except Unreadable as problem:
                request.reject(listing.name(at), listing.describe(at), problem)
                labels[start + at] = -1
    if reported:
        request.progress(Step(f"Reading {what}", len(labels), len(labels)))
    images = images if labels.min() >= 0 else images[labels >= 0]
    for advice in decoder.advice(images, what):
        request.note(advice)
    return images, patients
