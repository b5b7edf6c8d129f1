"""Bringing listed images to one size and number of channels, one at a time and each on its own."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from fedgen.data import spool
from fedgen.data.faults import Unreadable
from fedgen.data.images import fit
from fedgen.data.listing import Form, Listing, Request
from fedgen.data.pixels.decoding import Decoder, form_of
from fedgen.data.pixels.tones import channels_last
from fedgen.data.spool import Array, SpooledArray
from fedgen.errors import FedgenError
from fedgen.progress import Step

_IMAGES_PER_STEP = 100


def survey(listings: Sequence[Listing], request: Request) -> list[Form]:
    """The form of each image. Unreadable ones are dealt with when the pixels are read."""
    forms = [form for one in listings for form in one.forms or () if form]
    unseen = [stored for one in listings if one.forms is None for stored in one.images]
    found = map(form_of, _reported(unseen, "Finding the images' size", request))
    return [*forms, *filter(None, found)]


def convert(
    listings: Sequence[Listing], labels: NDArray[np.int64], form: Form, request: Request, what: str
) -> tuple[SpooledArray, list[str]]:
    """The records whose `labels` are not -1, and the PatientID of every record that has one.

    Unreadable ones get that label. Messages call them `what`.
    """
    images = SpooledArray.empty((len(labels), *form.size, form.channels))
    decoder = Decoder(request.settings, form.size)
    usual = Decoder(request.settings, (1, 1))
    patients = [""] * len(labels)
    singly: list[tuple[int, Listing, int]] = []
    end = 0
    for listing in listings:
        start = end
        end += len(stored := listing.images)
        sizes = {one.size for one in listing.forms or () if one}
        height, width = sizes.pop() if len(sizes) == 1 else (1, 1)
        tall, wide = height / width, form.size[1] / form.size[0]
        if math.isclose(tall, wide, rel_tol=0.02) and not math.isclose(tall, 1, rel_tol=0.05):
            cause = f"are {height}×{width}, as if their axes were in another order"
            raise FedgenError(f"The images of {listing.origin} {cause}; store them as N×H×W, like data.size.")
        fits = not isinstance(stored, Sequence) and channels_last(stored[:1]).shape[1:] == images.shape[1:]
        if fits and not request.at_site:
            decoder.site = listing.site_of(0)
            with suppress(Unreadable):
                for part in spool.parts(array := cast(Array, stored)):
                    images[start + part.start : start + part.stop] = decoder.block(channels_last(array[part]))
                continue
        singly += [(start + at, listing, at) for at in np.flatnonzero(labels[start:end] >= 0).tolist()]
    for row, listing, at in _reported(singly, f"Reading {what}", request):
        decoder.site = listing.site_of(at)
        try:
            images[row] = fit(picture := decoder.picture(image := listing.images[at]), *form)
            patients[row] = decoder.patient
            if request.at_site:  # at one reduction, whatever size the kit asks for
                may_differ = decoder.was_reducible and decoder.least_side != usual.least_side
                seen = usual.picture(image) if may_differ else picture
                request.contrasts.append(int(np.ptp(seen.getextrema())))
        except Unreadable as problem:
            request.reject(listing.name(at), listing.describe(at), problem)
            labels[row] = -1
    images = spool.view(images, labels >= 0)
    if not request.at_site:  # which has a check of its own, that no one image decides
        decoder.require_one_depth(what)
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
