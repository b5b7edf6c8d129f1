"""From `public.bundle` as a user gives it to a bundle that is on this machine and fits the job."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from fedgen import files
from fedgen.config.data import ImageSpec
from fedgen.config.public import is_bundle_name
from fedgen.config.settings import Settings
from fedgen.data.images import ImageSet
from fedgen.data.sources import Data
from fedgen.errors import FedgenError
from fedgen.progress import Notice, Progress
from fedgen.public import store
from fedgen.public.bundle import marks_of, misfit


def with_bundle(settings: Settings, *kept_in: Path) -> Settings:
    """With the bundle's name in place of its path. One that is named already may be `kept_in` a folder."""
    if (given := settings.public.bundle) is None:
        return settings
    if is_bundle_name(given):
        store.recover(given, *kept_in)
    else:
        given = store.add(files.user_path(given))
        settings = settings.model_copy(
            update={"public": settings.public.model_copy(update={"bundle": given})}
        )
    bundle = store.bundle_named(given)
    if all(ImageSpec.of(settings.data)) and (cause := misfit(bundle, settings.job()) or bundle.fault):
        raise FedgenError(f"public.bundle cannot be used, because {cause}.")
    return settings


def own_copy(settings: Settings, expected: str | None) -> str | None:
    """The name of a site's bundle. One that is given by its name is looked for when the job comes."""
    if (given := settings.public.bundle) and not is_bundle_name(given):
        return store.add(files.user_path(given), expected)
    return given or expected


def is_among(images: ImageSet, public: ImageSet) -> NDArray[np.bool_]:
    return torch.isin(marks_of(images.images), marks_of(public.images)).numpy()


def is_in_bundle(images: ImageSet, bundle: str | None) -> NDArray[np.bool_]:
    """Compares pixels exactly, as they were read. A bundle that is not here yet is passed over."""
    if not (bundle and store.holds(bundle)):
        return np.zeros(len(images), np.bool_)
    return torch.isin(marks_of(images.images), store.bundle_named(bundle).base.marks).numpy()


def warn_of_duplicates(bundle: str | None, private: ImageSet, progress: Progress) -> None:
    decodes = store.bundle_named(bundle).manifest.decodes if bundle and store.holds(bundle) else None
    if decodes and decodes.read_at != private.size:
        sizes = (f"{height}x{width}" for height, width in (decodes.read_at, private.size))
        cause = "the bundle's images were read at {} and these at {}".format(*sizes)
        remedy = "make sure that it holds none, or give both commands one data.size"
        progress(Notice(f"Warning: {cause}, so private images in it cannot be found; {remedy}."))
    if found := int(is_in_bundle(private, bundle).sum()):
        share = f"{found:,} of the {len(private):,} private images"
        progress(Notice(f"Warning: {share} are also in the bundle; no guarantee covers those."))


def apart_from_public(data: Data, bundle: str | None, pool: ImageSet | None, progress: Progress) -> Data:
    """Without the test images that the public data holds, which is trained on without noise."""
    if data.test is None:
        return data
    is_public = is_in_bundle(data.test, bundle) | (is_among(data.test, pool) if pool else False)
    if not is_public.any():
        return data
    share = f"{is_public.sum():,} of the {len(data.test):,} scoring images"
    progress(Notice(f"Warning: leaving out {share}, as the bundle or public.pool holds them too."))
    return data.scored_on(~is_public)
