"""From the data settings to images that share one class list, size and channel count."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from fedgen.config.data import DataSettings
from fedgen.config.settings import PartitionSettings
from fedgen.data import facts, partition, people, sites
from fedgen.data.images import ImageSet, Skipped
from fedgen.data.listing import SPLITS, Request, Split
from fedgen.data.sites import Sites
from fedgen.data.splits import Sources, gather, read_split, screen, single
from fedgen.errors import FedgenError
from fedgen.formatting import counted
from fedgen.partitioners import group
from fedgen.progress import Progress, silent

Evaluation = Literal["test", "validation", "held_out"]
_FOR_SCORING: tuple[Split, ...] = ("test", "val", "train")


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

    def shares(self, settings: PartitionSettings, seed: int, own: object = None) -> Sites:
        """Each client's indices into `train`: the natural split, or else a partition."""
        if self.sites:
            return self.sites
        train = self.train
        parts = partition.partition(train.labels, len(train.classes), settings, seed, train.people, own)
        return {f"client-{at:0{len(str(len(parts) - 1))}}": part for at, part in enumerate(parts)}


@dataclass(frozen=True)
class Inspection:
    """Every split that exists, with nothing held out. An unsplit source is "train"."""

    splits: dict[str, ImageSet]
    skipped: tuple[Skipped, ...]
    assumed_public: tuple[str, ...]
    sites: Sites | None
    test_sites: Sites | None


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
    if len(found.splits) == 1:
        return _hold_out(found, request, seed)
    if scored == "val":
        request.note("There is no test split, so the validation split is used for scoring.")
    evaluation: Evaluation = "test" if scored == "test" else "validation"
    train, held = found.splits.values()
    return Data(train, held, found.assumed_public, evaluation, found.sites, found.skipped, found.test_sites)


def inspect(settings: DataSettings, progress: Progress = silent) -> Inspection:
    with opened_request(settings, progress, for_training=True) as request:
        return _read(gather(None, request), SPLITS, settings.test, None, request)


def read_for_training(settings: DataSettings, progress: Progress = silent) -> ImageSet:
    """The training split of `settings.source`, with nothing held out."""
    with opened_request(settings, progress, for_training=True) as request:
        (given := single(settings.source, request)).required("train")
        return _read(given, ["train"], None, None, request).splits["train"]


def read_for_scoring(
    settings: DataSettings, progress: Progress = silent, data: object = None
) -> tuple[ImageSet, tuple[Skipped, ...]]:
    """The test split of `data` or `settings.source`, or else its validation split, or else all of it."""
    with opened_request(settings, progress) as request:
        given = single(settings.source if data is None else data, request)
        found = _read(given, [key for key in _FOR_SCORING if given.listings(key)][:1], None, None, request)
    return next(iter(found.splits.values())), found.skipped


def read_unlabelled(
    settings: DataSettings, progress: Progress = silent, splits: Sequence[Split] = SPLITS, data: object = None
) -> tuple[ImageSet, tuple[Skipped, ...]]:
    """Every image of these `splits`, whatever its label. The set has no classes."""
    with opened_request(settings, progress, need_labels=False) as request:
        (given := single(settings.source if data is None else data, request)).required(*splits)
        listings = [one for split in splits for one in given.listings(split)]
        labels = np.zeros(sum(len(one.images) for one in listings), np.int64)
        images = read_split(listings, None, labels, facts.settle_form(listings, request), request)
    return images, tuple(request.skipped)


@contextmanager
def opened_request(settings: DataSettings, progress: Progress, **options: Any) -> Iterator[Request]:
    settings = settings if options.get("for_training") else settings.model_copy(update={"site_column": None})
    with (request := Request(settings, progress, **options)).open_files:
        yield request
    for one in request.skipped[:1]:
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
    listed, main = {split: given.listings(split) for split in splits}, given.required(*SPLITS)
    classes = classes or facts.settle_classes(main, given.origin, request)
    if test is not None:
        settings = request.settings.model_copy(update={"classes": classes, "site_column": None})
        other = single(test, replace(request, settings=settings, for_training=False), "the test data given")
        listed["test"] = other.required(*_FOR_SCORING)
    labels = {key: screen(listed[key], key, classes, request) for key in listed if listed[key]}
    if request.need_people:
        people.warn_of_overlap(listed, request)
    names = sites.spelled(listed.get("train", []), given.site_names, request)
    form = facts.settle_form(main, request, resolution)
    parts = ((key, read_split(listed[key], key, labels[key], form, request)) for key in labels)
    found: dict[str, ImageSet] = {key: replace(images, classes=classes) for key, images in parts}
    shares = {key: sites.shares(listed[key], labels[key] >= 0, names) for key in labels if names}
    if "train" in found:
        people.refuse_people_as_classes(found["train"], request.settings)
    assumed = () if given.public else facts.left_open(request.settings)
    return Inspection(found, tuple(request.skipped), assumed, shares.get("train"), shares.get(splits[-1]))


def _hold_out(found: Inspection, request: Request, seed: int) -> Data:
    images, names, settings = found.splits["train"], list(found.sites or ()), request.settings
    owner = np.zeros(len(images), np.int64)
    for position, indices in enumerate((found.sites or {}).values()):
        owner[indices] = position
    if settings.validation:
        kept, held = partition.hold_out(len(images), settings.validation, seed, images.people)
    else:
        kept, held = partition.hold_out_by_class(images.labels, owner, settings.holdout, seed, images.people)
    if not len(held):
        if settings.holdout:
            units = "images" if images.people is None else "people"
            request.note(f"There is no test split and too few {units} to hold any out; nothing is scored.")
        return Data(images, None, found.assumed_public, "test", found.sites, found.skipped)
    if not settings.validation:
        outcome = f"so {len(held):,} of the {len(images):,} images are held out for scoring"
        request.note(f"There is no test split, {outcome}; data.holdout sets the share.")
    own = [dict(zip(names, group(owner[one], len(names)), strict=False)) for one in (kept, held)]
    how: Evaluation = "validation" if settings.validation else "held_out"
    train, test = images.subset(kept), images.subset(held)
    return Data(train, test, found.assumed_public, how, own[0] or None, found.skipped, own[1] or None)
