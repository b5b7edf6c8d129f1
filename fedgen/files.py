"""Atomic writes, and the folders that fedgen keeps for a user."""

import errno
import hashlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import BaseModel, ValidationError

from fedgen.errors import FedgenError

PARTIAL = ".partial"

Stored = TypeVar("Stored", bound=BaseModel)


class Versioned(BaseModel):
    """The one field that every stored format has. It is read first, as the others may have changed."""

    format: int


def user_path(path: str | os.PathLike[str]) -> Path:
    """A path as the user wrote it, with `~` expanded where it names a home folder."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for an unknown user)


def cache_folder() -> Path:
    """Where downloads are kept. Deleting it loses nothing."""
    return _user_folder("FEDGEN_CACHE", "XDG_CACHE_HOME", ".cache")


def state_folder() -> Path:
    """Where sites keep what must outlive a run and stay out of its folder."""
    return _user_folder("FEDGEN_STATE", "XDG_STATE_HOME", ".local/state")


def _user_folder(own: str, standard: str, fallback: str) -> Path:
    if os.environ.get(own):
        return user_path(os.environ[own])
    return Path(os.environ.get(standard) or Path.home() / fallback) / "fedgen"


class WriteError(FedgenError):
    """A file or folder could not be written."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's failure to write `path` into one clear sentence."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise WriteError(
                f"The disk is full, so {path} could not be written; free some space and repeat the command."
            ) from error
        owners = {"FEDGEN_STATE": state_folder(), "FEDGEN_CACHE": cache_folder()}
        remedy = next(
            (f"set {name} to" for name, own in owners.items() if path.is_relative_to(own)), "choose"
        )
        raise WriteError(
            f"Cannot write {path} ({error.strerror or error}); {remedy} a place where you can write."
        ) from error


@contextmanager
def atomic(path: Path, *, owner_only: bool = False) -> Iterator[BinaryIO]:
    """Open a file that appears at `path`, whole and on disk, only if the block succeeds."""
    partial = _partial(path)
    mode = 0o600 if owner_only else 0o666
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
        move(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def _partial(path: Path) -> Path:
    return path.with_name(f".{secrets.token_hex(6)}{PARTIAL}")


def require_writable(path: Path) -> None:
    """Find out before long work that its result would have nowhere to go."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def move(source: Path, target: Path) -> None:
    """Rename a file that is already on disk, within one file system, so that the new name lasts."""
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.replace(target)
    with suppress(OSError):  # make the rename survive a power cut, on the systems that can
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def copy(source: Path, target: Path) -> None:
    with source.open("rb") as original, atomic(target) as file:
        shutil.copyfileobj(original, file)


def link(source: Path, target: Path) -> None:
    """Like `copy`, but without taking room where the file system lets one file have two names."""
    partial = _partial(target)
    try:
        target.parent.mkdir(exist_ok=True)
        partial.hardlink_to(source)
    except OSError:
        copy(source, target)
    else:
        move(partial, target)
        partial.unlink(missing_ok=True)  # renaming does nothing if both names are of one file


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_bytes(path: Path, content: bytes, *, owner_only: bool = False) -> None:
    with atomic(path, owner_only=owner_only) as file:
        file.write(content)


def write_json(path: Path, value: Any, *, owner_only: bool = False) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)
    write_bytes(path, f"{text}\n".encode(), owner_only=owner_only)


def read_json(path: Path, model: type[Stored], remedy: str, format: int | None = None) -> Stored:
    """A file that `write_json` wrote. With a `format`, one of another is told from a damaged one."""
    try:
        text = path.read_bytes()
        if format and (version := Versioned.model_validate_json(text).format) != format:
            raise FedgenError(f"{path} has format {version}; install a newer fedgen to open it.")
        return model.model_validate_json(text)
    except (OSError, ValidationError) as error:
        raise FedgenError(f"{path} is damaged; {remedy}.") from error


def remove_partial(folder: Path) -> None:
    """Delete what a killed writer left behind. The caller must hold the folder's lock."""
    for partial in folder.rglob(f".*{PARTIAL}"):
        partial.unlink(missing_ok=True)
