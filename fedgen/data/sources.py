"""From the data settings to images that share one class list, size and channel count."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedgen.config.data import DataSettings
from fedgen.config.partition import PartitionSettings
from fedgen.data import copies, facts, overlap, partition, people, sites
from fedgen.data.classes import match
from fedgen.data.images import ImageSet, Skipped
from fedgen.data.listing import SPLITS, Form, Request, Split
from fedgen.data.sites import Sites
from fedgen.data.splits import Sources, gather, read_split, screen, single
from fedgen.errors import FedgenError
from fedgen.files import WriteError
from fedgen.formatting import counted
from fedgen.progress import Progress, silent

Evaluation = Literal["test", "validation", "held_out"]
_FOR_SCORING: tuple[Split, ...] = ("test", "val", "train")
_IDENTIFIERS_SHOWN = 4


@dataclass(frozen=True)
class Data:
    """`assumed_public` names facts that were inferred from the user's files, outside any guarantee.

    `evaluation` says where `test` came from. A natural split has `sites` and their `test_sites`, as indices.
    """

    train: ImageSet
    test: ImageSet | None
    assumed_public: tuple[str, ...]
    evaluation: Evaluation
    sites: Sites | None = None
    skipped: tuple[Skipped, ...] = ()
    test_sites: Sites | None = None

    def scored_on(self, chosen: NDArray[np.bool_]) -> "Data":
        """With only these of its test images."""
        if self.test is None or not chosen.any():
            return replace(self, test=None, test_sites=None)
        return replace(self, test=self.test.where(chosen), test_sites=sites.among(self.test_sites, chosen))

    def shares(self, settings: PartitionSettings, seed: int, own: object = None) -> Sites:
        """Each client's indices into `train`: the natural split, or else a partition."""
        if self.sites:
            return self.sites
        train = self.train
        parts = partition.partition(train.labels, len(train.classes), settings, seed, train.people, own)
        return {f"client-{at:0{len(str(len(parts) - 1))}}": part for at, part in enumerate(parts)}


@dataclass(frozen=True)
class Inspection:
    """Every split that exists, with nothing held out. An unsplit source is "train".

    `identifiers` are those of the first few people, to show how they were read.
    """

    splits: dict[str, ImageSet]
    skipped: tuple[Skipped, ...]
    assumed_public: tuple[str, ...]
    sites: Sites | None
    test_sites: Sites | None
    identifiers: tuple[str, ...] = field(default=(), repr=False)


def load(
    settings: DataSettings,
    seed: int,
    progress: Progress = silent,
    *,
    data: object = None,
    test: object = None,
    resolution: int | None = None,
) -> Data:
    """The data of a simulation. `seed` only chooses the images that are held out.

    `data` and `test` replace the settings' sources. Each is a path, an `(images, labels)` pair or a data
    set; `data` may also map site names to any of those. `resolution` is that of an encoder, if any.
    """
    with opened_request(settings, progress, for_training=True) as request:
        given = gather(data, request)
        if len(classes := facts.settle_classes(given.required("train"), given.origin, request)) < 2:
            remedy = "add images of another, or list at least two in data.classes"
            raise FedgenError(f"There is only one class, {classes[0]!r}, in {given.origin}; {remedy}.")
        test = None if settings.validation else settings.test if test is None else test
        scored: Split = "test" if test is not None or given.listings("test") else "val"
        splits: list[Split] = ["train"] if settings.validation else ["train", scored]
        found = _read(given, splits, test, classes, request, resolution)
    whole = Data(found.splits["train"], None, found.assumed_public, "test", found.sites, found.skipped)
    if scored not in found.splits:
        return _hold_out(whole, request, seed)
    if scored == "val":
        request.note("There is no test split, so the validation split is used for scoring.")
        whole = replace(whole, evaluation="validation")
    return replace(whole, test=found.splits[scored], test_sites=found.test_sites)


def inspect(settings: DataSettings, progress: Progress = silent) -> Inspection:
    with opened_request(settings, progress, for_training=True) as request:
        return _read(gather(None, request), SPLITS, settings.test, None, request)


def read_for_training(
    settings: DataSettings, progress: Progress = silent, resolution: int | None = None
) -> ImageSet:
    """The training split of `settings.source`, with nothing held out."""
    with opened_request(settings, progress, for_training=True) as request:
        (given := single(settings.source, request)).required("train")
        return _read(given, ["train"], None, None, request, resolution).splits["train"]


def read_for_scoring(
    settings: DataSettings, progress: Progress = silent, data: object = None
) -> tuple[ImageSet, tuple[Skipped, ...]]:
    """The test split of `data` or `settings.source`, or else its validation split, or else all of it.

    As in a run, copies and people of the source's training split are left out of another.
    """
    with opened_request(settings, progress) as request:
        given = single(settings.source if data is None else data, request)
        found = _read(given, [key for key in _FOR_SCORING if given.listings(key)][:1], None, None, request)
        [(split, images)] = found.splits.items()
        if split != "train" and not given.public and (train := _trained(given, images, request)):
            images = images.where(overlap.unseen(train, images, settings, progress))
    if not len(images):
        cause = f"Every image for scoring in {given.origin} repeats a training image or person"
        raise FedgenError(f"{cause}; give others.")
    return images, found.skipped


def _trained(given: Sources, like: ImageSet, request: Request) -> ImageSet | None:
    """As much of the training split as can be read. Its faults are no concern of scoring."""
    settings = request.settings.model_copy(update={"unreadable": "skip"})
    quiet = replace(request, settings=settings, progress=silent, skipped=[])
    try:
        listings = given.required("train")
        labels = np.concatenate([match(one.labels, like.classes, None) for one in listings])
        if (labels >= 0).any():
            return read_split(listings, "train", labels, Form(like.size, like.channels), quiet)
    except WriteError:  # no fault of the split's, and going on would score its copies
        raise
    except FedgenError:
        pass
    return None


def read_unlabelled(
    settings: DataSettings,
    progress: Progress = silent,
    splits: Sequence[Split] = SPLITS,
    data: object = None,
    resolution: int | None = None,
    finds_people: bool = False,
) -> tuple[ImageSet, Request]:
    """Every image of these `splits`, with no classes, and the request that has what was skipped."""
    with opened_request(settings, progress, need_labels=False, finds_people=finds_people) as request:
        (given := single(settings.source if data is None else data, request)).required(*splits)
        listings = [one for split in splits for one in given.listings(split)]
        labels = np.zeros(sum(len(one.images) for one in listings), np.int64)
        form = facts.settle_form(listings, request, resolution)
        return read_split(listings, None, labels, form, request), request


@contextmanager
def opened_request(settings: DataSettings, progress: Progress, **options: Any) -> Iterator[Request]:
    settings = settings if options.get("for_training") else settings.model_copy(update={"site_column": None})
    with (request := Request(settings, progress, **options)).open_files:
        yield request
    if request.skipped:
        one = request.skipped[0]
        request.note(f"Skipped {counted(len(request.skipped), 'image')}; the first, {one.file}, {one.cause}.")


def _read(
    given: Sources,
    splits: Sequence[Split],
    test: object,
    classes: tuple[str, ...] | None,
    request: Request,
    resolution: int | None = None,
) -> Inspection:
    """Read those of `splits` that exist. The source `test` takes the place of the given test split."""
    listed = {split: given.listings(split) for split in splits}
    main = given.required(*SPLITS)
    classes = classes or facts.settle_classes(main, given.origin, request)
    if test is not None:
        settings = request.settings.model_copy(update={"classes": classes, "site_column": None})
        other = single(test, replace(request, settings=settings, for_training=False), "the test data given")
        listed["test"] = other.required(*_FOR_SCORING)
    labels = {key: screen(listed[key], key, classes, request) for key in listed if listed[key]}
    names = sites.spelled(listed.get("train", []), given.site_names, request)
    form = facts.settle_form(main, request, resolution)
    found: dict[str, ImageSet] = {}
    shares: dict[str, Sites | None] = {}
    for key, own in labels.items():
        images = replace(read_split(listed[key], key, own, form, request), classes=classes)
        owners = sites.of_records(listed[key], own >= 0)
        rows = np.arange(len(images))
        if request.settings.copies == "drop":  # each site is compared only with itself, as if deployed
            marks = zip(copies.originals(listed[key], own >= 0, images, request), owners, strict=True)
            distinct = ~copies.copies_among(images, list(marks), request)
            images = images.where(distinct)
            rows = rows[distinct]
        if key == "train":
            people.refuse_people_as_classes(images, request.settings)
        elif "train" in found:
            apart = overlap.unseen(found["train"], images, request.settings, request.progress)
            images = images.where(apart)
            rows = rows[apart]
        if len(images):
            found[key] = images
            shares[key] = sites.shares([owners[at] for at in rows], names)
    return Inspection(
        found,
        tuple(request.skipped),
        () if given.public else facts.left_open(request.settings),
        shares.get("train"),
        shares.get(splits[-1]),
        tuple(spelling for _, spelling in islice(request.identifiers.values(), _IDENTIFIERS_SHOWN)),
    )


def _hold_out(whole: Data, request: Request, seed: int) -> Data:
    images = whole.train
    settings = request.settings
    owner = np.zeros(len(images), np.int64)
    for position, indices in enumerate((whole.sites or {}).values()):
        owner[indices] = position
    if settings.validation:
        held = partition.hold_out(len(images), settings.validation, seed, images.people)
    else:
        _, rows = partition.hold_out_by_class(images.labels, owner, settings.holdout, seed, images.people)
        held = np.isin(np.arange(len(images)), rows)
    how: Evaluation = "validation" if settings.validation else "held_out"
    train = images.where(~held)
    test = images.where(held)
    data = replace(whole, train=train, sites=sites.among(whole.sites, ~held), evaluation=how)
    data = replace(data, test=test, test_sites=sites.among(whole.sites, held))
    # Images that differ only in their person or site are all still there.
    data = data.scored_on(overlap.unseen(train, test, settings, request.progress))
    if data.test is None:
        if settings.holdout:
            cause = f"no test split and too few {'images' if images.people is None else 'people'}"
            request.note(f"Warning: there is {cause} to hold any out; nothing is scored.")
        return whole
    if not settings.validation:
        outcome = f"so {len(data.test):,} of the {len(images):,} images are held out for scoring"
        request.note(f"There is no test split, {outcome}; data.holdout sets the share.")
    return data
