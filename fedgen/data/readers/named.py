"""The data sets that fedgen knows by name: found in the cache or on this system, or else downloaded."""

import gzip
import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml
from pydantic import TypeAdapter

from fedgen.data.faults import UNPACKING_ERRORS
from fedgen.data.listing import Request, Source
from fedgen.data.readers import binary, files, npz
from fedgen.data.readers.arrays import read_labels
from fedgen.errors import FedgenError, summary
from fedgen.files import cache_folder
from fedgen.progress import Progress


@dataclass(frozen=True)
class Remote:
    """A checksum is `ALGORITHM:HEX`. A system package's copy is known by that of its `unpacked` bytes."""

    url: str
    checksum: str
    installed: Path | None = None
    unpacked: str = ""

    @property
    def name(self) -> str:
        return urlsplit(self.url).path.rpartition("/")[2]


@dataclass(frozen=True)
class Named:
    classes: tuple[str, ...]
    files: tuple[Remote, ...]


_LISTED = yaml.load(Path(__file__).with_suffix(".yaml").read_bytes(), yaml.BaseLoader)
NAMED = TypeAdapter(dict[str, Named]).validate_python(_LISTED)


def read_named(name: str, request: Request) -> Source:
    paths = [fetch(name, remote, request.progress) for remote in NAMED[name].files]
    paths = paths or list(Path(__file__).parents[1].glob("demo/*.gz"))
    if name == "pathmnist":
        source = npz.read_source(paths[0], request)
    elif name == "cifar10":
        source = binary.read_cifar(paths[0], files.untar(paths[0], request))
    else:
        source = binary.read_idx(Path(name), [files.on_disk(path.name, path) for path in paths], request)
    for key, one in source.items():
        labels = one.labels and read_labels(one.labels.indices, NAMED[name].classes, name)
        source[key] = replace(one, origin=name, labels=labels)
    return source


def fetch(dataset: str, remote: Remote, progress: Progress) -> Path:
    """The path of an intact copy of `remote`."""
    cached = cache_folder() / "datasets" / dataset / remote.name
    for copy, checksum in (cached, remote.checksum), (remote.installed or cached, remote.unpacked):
        algorithm, _, digest = checksum.partition(":")
        opened: Any = open if copy is cached else gzip.open
        with suppress(OSError, *UNPACKING_ERRORS), opened(copy, "rb") as file:
            if digest and hashlib.file_digest(file, algorithm).hexdigest() == digest:
                return copy
    mirror = os.environ.get("FEDGEN_MIRROR", "").strip()
    if mirror and (not mirror.lower().startswith(("http://", "https://")) or "@" in mirror):
        raise FedgenError("FEDGEN_MIRROR is not a plain web address; give http:// or https:// and no login.")
    url = f"{mirror.rstrip('/')}/{dataset}/{remote.name}" if mirror else remote.url
    from fedgen.download import download  # requests is slow to import

    try:
        download(url, remote.checksum, cached, progress)
    except (OSError, ValueError) as error:
        cause = "it has the wrong checksum" if "does not match" in str(error) else summary(error)
        remedy = f"try again, set FEDGEN_MIRROR to a server that has the file, or put a copy at {cached}"
        raise FedgenError(f"Cannot download {url} ({cause}); {remedy}.") from error
    return cached
