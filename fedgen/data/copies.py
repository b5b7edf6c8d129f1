"""Exact copies. One that is read twice has half the stated privacy, and flatters a score.

Records are copies only if their person, label and decoded pixels all agree. Under any looser rule, one record
could take the place of another that differs from it, which would double a mechanism's sensitivity.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from fedgen.data.faults import Unreadable
from fedgen.data.images import ImageSet
from fedgen.data.listing import Listing, Request
from fedgen.data.pixels.decoding import Decoder
from fedgen.formatting import counted


def originals(
    listings: Sequence[Listing], kept: NDArray[np.bool_], images: ImageSet, request: Request
) -> list[Hashable]:
    """For the `kept` records, now `images`, marks that are equal where the pixels were before resizing.

    Only those that are equal after it are decoded again.
    """
    decoder = Decoder(request.settings, images.size)
    records = compress(((one, at) for one in listings for at in range(len(one.images))), kept)
    marks: list[Hashable] = list(range(len(images)))
    counts = Counter(resized := images.marks)
    for row, (listing, at) in enumerate(records):
        if counts[resized[row]] > 1:
            with suppress(Unreadable):
                picture = decoder.picture(listing.images[at])
                marks[row] = resized[row], picture.size, hashlib.sha256(picture.tobytes()).digest()
    return marks


def repeated(records: Sequence[Hashable], people: NDArray[np.int64] | None) -> NDArray[np.bool_]:
    """Which `records` equal an earlier one of their person's. A nameless file is a copy only as a whole."""
    if len(set(records)) == len(records):
        return np.zeros(len(records), np.bool_)
    first_rows: dict[int, dict[Hashable, int]] = defaultdict(dict)
    for row, record in enumerate(records):
        first_rows[-1 - row if people is None else int(people[row])].setdefault(record, row)
    distinct: dict[Hashable, dict[Hashable, int]] = {}
    for owner, rows in first_rows.items():
        distinct.setdefault(owner if owner >= 0 else frozenset(rows), rows)
    return ~np.isin(np.arange(len(records)), [row for rows in distinct.values() for row in rows.values()])


def copies_among(images: ImageSet, marks: Sequence[Hashable], request: Request) -> NDArray[np.bool_]:
    """The images to leave out, given the `marks` of their `originals`."""
    found = repeated(list(zip(marks, images.labels.tolist(), strict=True)), images.people)
    if count := int(found.sum()):
        example = f", such as {images.files[found.argmax()]}," if images.files else ""
        copies = counted(count, "exact copy", "exact copies")
        request.note(f"Warning: leaving out {copies}{example} as each image counts once.")
    if alike := len(images) - count - len(set(marks)):
        cause = "another one's pixels, but not its label or person"
        request.note(f"Warning: {alike:,} of the {len(images):,} images have {cause}; each counts by itself.")
    return found
