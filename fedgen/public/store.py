"""The bundles on this machine, by name. A name is the SHA-256 of the file, so a job can hold one safely."""

from functools import lru_cache
from pathlib import Path

from fedgen import files
from fedgen.config.public import PREFIX, is_bundle_name
from fedgen.errors import FedgenError
from fedgen.public.bundle import Bundle, BundleError, read_bundle

FILE = "bundle.safetensors"


def name_of(path: Path) -> str:
    return PREFIX + files.sha256(path)


def place(name: str) -> Path:
    if not is_bundle_name(name):
        raise ValueError(f"{name!r} is not a bundle's name")
    return files.cache_folder() / "bundles" / f"{name.removeprefix(PREFIX)}.safetensors"


def holds(name: str) -> bool:
    """A damaged copy counts as none."""
    if not (path := place(name)).is_file():
        return False
    return _verified(path, (status := path.stat()).st_size, status.st_mtime_ns) == name


@lru_cache(maxsize=16)
def _verified(path: Path, size: int, changed: int) -> str:
    return name_of(path)


def add(given: Path, expected: str | None = None) -> str:
    """Keep a copy of a bundle's file, or of the one in a folder, and give its name."""
    path = given / FILE if given.is_dir() else given
    if not path.is_file():
        raise FedgenError(
            f"There is no finished bundle at {given}; give the --out folder of `fedgen pretrain`."
        )
    name = name_of(path)
    if expected not in (None, name):
        raise FedgenError(f"{given} holds the bundle {name}, not {expected}; give that one.")
    if not holds(name):
        _read(path)
        files.copy(path, place(name))
    return name


def recover(name: str, *folders: Path) -> None:
    """Take a bundle that is not here from the first of these runs or kits that has it."""
    for path in (folder / FILE for folder in folders):
        if not holds(name) and path.is_file() and name_of(path) == name:
            add(path)


def keep_in(folder: Path, name: str) -> None:
    """So that a run or a kit works on another machine, and after the cache is cleared."""
    if not (folder / FILE).exists() or name_of(folder / FILE) != name:
        files.copy(bundle_named(name).path, folder / FILE)


def add_content(name: str, content: bytes) -> None:
    if not holds(name):
        files.write_bytes(place(name), content)


def bundle_named(name: str) -> Bundle:
    if not holds(name):
        raise FedgenError(f"The bundle {name} is not on this machine; give its folder as public.bundle=DIR.")
    return _opened(place(name))


def _read(path: Path) -> Bundle:
    try:
        return read_bundle(path)
    except BundleError as error:
        raise BundleError(f"{path} cannot be used as a bundle, because {error}; get a sound copy.") from error


_opened = lru_cache(maxsize=2)(_read)
