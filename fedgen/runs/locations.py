"""The settings that name a place on this machine. No file that is meant for sharing may hold one."""

from collections.abc import Iterator
from os.path import exists, isabs
from typing import Any

from fedgen.config.loading import flat
from fedgen.config.public import is_bundle_name
from fedgen.config.settings import Settings
from fedgen.data.readers import is_named

_SOURCES = ("data.source", "data.test", "data.sites", "public.pool", "public.bundle")
_PERHAPS_PATHS = ("codec.model", "pretrain.autoencoder", "pretrain.denoiser", "options.")


def shared_settings(settings: Settings) -> dict[str, Any]:
    """By dotted key, without the local paths."""
    return {key: "(local path)" if any(_paths(key, one)) else one for key, one in flat(settings).items()}


def local_paths(settings: Settings) -> list[str]:
    return [path for key, value in flat(settings).items() for path in _paths(key, value)]


def is_path(name: str) -> bool:
    """For a name that may as well be a word, or `owner/model` on the hub."""
    # Unlike pathlib's, these two take any text.
    return isabs(name) or exists(name) or name.startswith((".", "~")) or name.count("/") > 1  # noqa: PTH110, PTH117


def _paths(key: str, value: object) -> Iterator[str]:
    texts = [one for one in (value if isinstance(value, tuple) else [value]) if isinstance(one, str)]
    if key in _SOURCES:
        yield from (one for one in texts if not (is_named(one) or is_bundle_name(one) or _is_stand_in(one)))
    elif key.startswith(_PERHAPS_PATHS):
        yield from filter(is_path, texts)


def _is_stand_in(source: str) -> bool:
    """Such as `(in memory)`, for a run that read no file."""
    return source.startswith("(") and source.endswith(")") and "/" not in source
