"""From the data settings to images that share one class list, size and channel count."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedgen.config.base import MAX_CLASSES
from fedgen.config.data import DataSettings
from fedgen.config.settings import PartitionSettings
from fedgen.data.facts import left_open, note_unused_numbers, settle_classes, settle_form
from fedgen.data.images import ImageSet, Pictures, Skipped
from fedgen.data.listing import SPLITS, Listing, Request, Split
from fedgen.data.partition import group, hold_out, hold_out_by_class, partition
from fedgen.data.people import refuse_people_as_classes, require_people, warn_of_overlap
from fedgen.data.pool import Pool, gather, kept_names, match_labels, owners, read_part, read_pixels, single
from fedgen.errors import FedgenError
from fedgen.formatting import counted
from fedgen.progress import Notice, Progress, silent

Evaluation = Literal["test", "validation", "held_out"]
Sites = dict[str, NDArray[np.int64]]


@dataclass(frozen=True)
class Data:
    """`assumed_public` names the facts that were inferred from the user's files, outside any guarantee.

    `evaluation` says where `test` came from. `sites` is a natural split, as indices into `train`.
    """

    train: ImageSet
    test: ImageSet | None
    assumed_public: tuple[str, ...]
    evaluation: Evaluation
    sites: Sites | None = None
    skipped: tuple[Skipped, ...] = ()

    def shares(self, settings: PartitionSettings, seed: int) -> Sites:
        """Each client's indices into `train`: the natural split, or else a partition."""
        if self.sites:
            return self.sites
        parts = partition(self.train.labels, len(self.train.classes), settings, seed, self.train.people)
        digits = len(str(len(parts) - 1))
        return {f"client-{index:0{digits}}": part for index, part in enumerate(parts)}


@dataclass(frozen=True)
class Inspection:
    """Every split that exists, with nothing held out. An unsplit source is "train"."""

    splits: dict[str, ImageSet]
    skipped: tuple[Skipped, ...]
    assumed_public: tuple[str, ...]
    sites: Sites | None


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
    set of `(image, label)`; `data` may also map site names to any of those. `resolution` is that of the
    encoder that will see the images, if any.
    """
    with _request(settings, progress, for_training=True, resolution=resolution) as request:
        pool = gather(data, request)
        classes = settle_classes(settings, pool.training(), pool.origin)
        if len(classes) < 2:
            raise FedgenError(
                f"There is only one class, {classes[0]!r}, in {pool.origin}; "
                f"add images of another, or list 2 to {MAX_CLASSES:,} in data.classes."
            )
        if settings.validation:
            found = _read(pool, ["train"], None, classes, request)
        else:
            other = _separate_test(settings.test if test is None else test, classes, request)
            has_test = other or pool.listings("test")
            found = _read(pool, ["train", "test" if has_test else "val"], other, classes, request)
    if found.splits.keys() == {"train"}:
        return _hold_out(found, settings, seed, progress)
    if "val" in found.splits:
        progress(Notice("There is no test split, so the validation split is used for scoring."))
    evaluation: Evaluation = "test" if "test" in found.splits else "validation"
    train, scored = found.splits.values()
    return Data(train, scored, found.assumed_public, evaluation, found.sites, found.skipped)


def inspect(settings: DataSettings, progress: Progress = silent) -> Inspection:
    with _request(settings, progress, for_training=True) as request:
        pool = gather(None, request)
        classes = settle_classes(settings, pool.listings(pool.first(*SPLITS)), pool.origin)
        return _read(pool, SPLITS, _separate_test(settings.test, classes, request), classes, request)


def read_for_training(settings: DataSettings, progress: Progress = silent) -> ImageSet:
    """A site's images: the training split of `settings.source`, with nothing held out."""
    with _request(settings, progress, for_training=True) as request:
        pool = single(settings.source, request)
        classes = settle_classes(settings, pool.training(), pool.origin)
        return _read(pool, ["train"], None, classes, request).splits["train"]


def read_public(settings: DataSettings, labelled: bool, progress: Progress = silent) -> ImageSet:
    """The training split. Unless `labelled`, it needs no labels, and has no classes."""
    if labelled:
        return read_for_training(settings, progress)
    with _request(settings, progress, need_labels=False) as request:
        listings = single(settings.source, request).training()
        read = read_pixels(listings, settle_form(settings, listings, progress), request, "images")
    _announced(read.skipped, progress)
    return ImageSet(read.images, np.zeros(len(read.images), np.int64), ())


def read_for_scoring(
    settings: DataSettings, progress: Progress = silent
) -> tuple[ImageSet, tuple[Skipped, ...]]:
    """The test split of `settings.source`, or else its validation split, or else all of it."""
    with _request(settings.model_copy(update={"site_column": None}), progress) as request:
        pool = single(settings.source, request)
        split = pool.first("test", "val", "train")
        classes = settle_classes(settings, pool.listings(pool.first(*SPLITS)), pool.origin)
        listings = pool.listings(split)
        match_labels(listings, "test", classes)
        form = settle_form(settings, pool.listings(pool.first(*SPLITS)), progress)
        part = read_part(listings, "test", classes, form, request)
    return part.images, _announced(pool.skipped() + part.skipped, progress)


def is_unsplit(settings: DataSettings) -> bool:
    """Whether `settings.source` has neither a test nor a validation split. No pixel is read."""
    with _request(settings, silent) as request:
        return single(settings.source, request).first("test", "val", "train") == "train"


def read_unlabelled(settings: DataSettings, progress: Progress = silent) -> Pictures:
    """Every image in `settings.source`, whatever its split or label."""
    with _request(settings, progress, need_labels=False) as request:
        pool = single(settings.source, request)
        pool.first(*SPLITS)
        listings = [listing for split in SPLITS for listing in pool.listings(split)]
        read = read_pixels(listings, settle_form(settings, listings, progress), request, "images")
    return Pictures(read.images, kept_names(listings, read), _announced(read.skipped, progress))


@contextmanager
def _request(
    settings: DataSettings,
    progress: Progress,
    need_labels: bool = True,
    for_training: bool = False,
    resolution: int | None = None,
) -> Iterator[Request]:
    if not need_labels:
        settings = settings.model_copy(update={"site_column": None, "label_column": None})
    with ExitStack() as open_files:
        yield Request(settings, need_labels, progress, open_files, for_training, resolution)


def _separate_test(given: object, classes: tuple[str, ...], request: Request) -> Pool | None:
    if given is None:
        return None
    settings = request.settings.model_copy(update={"classes": classes, "site_column": None})
    return single(given, replace(request, settings=settings, for_training=False), "the test data given")


def _read(
    pool: Pool, splits: Sequence[Split], test: Pool | None, classes: tuple[str, ...], request: Request
) -> Inspection:
    """Read those of `splits` that exist. `test` takes the place of the pool's own test split."""
    listed: dict[Split, list[Listing]] = {split: pool.listings(split) for split in splits}
    if test:
        listed["test"] = test.listings(test.first("test", "val", "train"))
    listed = {split: listings for split, listings in listed.items() if listings}
    for split, listings in listed.items():
        match_labels(listings, split, classes)
    if not (request.settings.classes or pool.public):
        note_unused_numbers(pool.listings(pool.first(*SPLITS)), classes, request.progress)
    if request.need_people:
        require_people(listed.get("train", []), request.settings)
        _warn_of_shared_people(pool, splits, test, request.progress)
    natural = owners(pool, request)
    form = settle_form(
        request.settings, pool.listings(pool.first(*SPLITS)), request.progress, request.resolution
    )
    parts = {split: read_part(listings, split, classes, form, request) for split, listings in listed.items()}
    if "train" in parts:
        refuse_people_as_classes(parts["train"].images, request.settings)
    sites = None
    if natural:
        names, owner = natural
        sites = dict(zip(names, group(owner[parts["train"].kept], len(names)), strict=True))
    skipped = pool.skipped() + (test.skipped() if test else ())
    skipped += tuple(entry for part in parts.values() for entry in part.skipped)
    return Inspection(
        {split: part.images for split, part in parts.items()},
        _announced(skipped, request.progress),
        () if pool.public else left_open(request.settings),
        sites,
    )


def _warn_of_shared_people(
    pool: Pool, splits: Sequence[Split], test: Pool | None, progress: Progress
) -> None:
    """Sites may use the same identifiers for different people, so each is compared only with itself."""
    for source in pool.sources:
        scored = [one for split, one in source.splits.items() if split != "train" and split in splits]
        if test:
            scored = test.listings(test.first("test", "val", "train")) if len(pool.sources) == 1 else []
        if "train" in source.splits:
            warn_of_overlap(source.splits["train"], scored, progress)


def _hold_out(found: Inspection, settings: DataSettings, seed: int, progress: Progress) -> Data:
    images, names = found.splits["train"], list(found.sites or ())
    owner = np.zeros(len(images), np.int64)
    for position, indices in enumerate((found.sites or {}).values()):
        owner[indices] = position
    evaluation: Evaluation = "validation" if settings.validation else "held_out"
    if settings.validation:
        kept, held = hold_out(len(images), settings.validation, seed, images.people)
    else:
        kept, held = hold_out_by_class(images.labels, owner, settings.holdout, seed, images.people)
        if len(held):
            outcome = f"so {len(held):,} of the {len(images):,} images are held out for scoring"
            progress(Notice(f"There is no test split, {outcome}; data.holdout sets the share."))
        elif settings.holdout:
            units = "images" if images.people is None else "people"
            progress(
                Notice(f"There is no test split and too few {units} to hold any out; nothing is scored.")
            )
    if not len(held):
        return Data(images, None, found.assumed_public, "test", found.sites, found.skipped)
    sites = dict(zip(names, group(owner[kept], len(names)), strict=True)) if names else None
    return Data(
        images.subset(kept), images.subset(held), found.assumed_public, evaluation, sites, found.skipped
    )


def _announced(skipped: tuple[Skipped, ...], progress: Progress) -> tuple[Skipped, ...]:
    if skipped:
        first = skipped[0]
        progress(Notice(f"Skipped {counted(len(skipped), 'image')}; the first, {first.file}, {first.cause}."))
    return skipped
