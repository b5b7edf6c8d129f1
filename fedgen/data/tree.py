"""The files in a folder or a zip, in an order that does not depend on the file system."""

import io
import os
import stat
import zipfile
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedgen.data import filetypes
from fedgen.data.faults import (
    MAX_FILE_BYTES,
    UNPACKING_ERRORS,
    Unreadable,
    brief,
    damaged,
    limit_expansion,
    reading,
    too_large,
)
from fedgen.data.listing import Request
from fedgen.data.names import natural
from fedgen.errors import FedgenError
from fedgen.progress import Notice, Progress

_CLUTTER = {
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    "icon\r",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "lost+found",
    "__pycache__",
}
_ENCRYPTED, _UTF8_NAMES = 0x1, 0x800
_COMPRESSIONS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


@dataclass(frozen=True, slots=True)
class File:
    """`name` is relative, with forward slashes. `fetch` gives that many bytes, or all of them for -1."""

    name: str
    fetch: Callable[[int], bytes]

    def __call__(self) -> bytes:
        filetypes.require_known_suffix(self.name)
        return self.fetch(-1)

    def is_image(self) -> bool:
        try:
            return filetypes.is_image(self.name, partial(self.fetch, filetypes.HEAD_BYTES))
        except Unreadable:
            return False


def on_disk(name: str, path: str | Path) -> File:
    return File(name, partial(_read_file, path))


def walk(root: Path, progress: Progress) -> list[File]:
    """Links are followed after all real folders, and no folder is entered twice, so loops end."""
    files, repeats = [], []
    with reading(root):
        seen = {str(parent) for parent in root.resolve().parents}
    pending = deque([("", root)])
    while pending:
        prefix, folder = pending.popleft()
        with reading(folder):
            if (real := str(folder.resolve())) in seen:
                repeats.append(prefix)
                continue
            seen.add(real)
            with os.scandir(folder) as scan:
                entries = sorted((entry for entry in scan if not _is_clutter(entry.name)), key=os.fspath)
        for entry in entries:
            name = prefix + _decoded(os.fsencode(entry.name), "cp1252")
            if not _is_folder(entry):
                files.append(on_disk(name, entry.path))
            elif entry.is_symlink():
                pending.append((f"{name}/", Path(entry)))
            else:
                pending.appendleft((f"{name}/", Path(entry)))
    if repeats:
        progress(Notice(f"Links in {root} that lead to a folder twice are not followed: {brief(repeats)}."))
    return _ordered(files)


def open_zip(path: Path) -> zipfile.ZipFile:
    with reading(path):
        try:
            return zipfile.ZipFile(path)
        except (NotImplementedError, ValueError) as error:
            raise damaged(path) from error


def unzip(path: Path, request: Request) -> list[File]:
    """Members are read from the archive one at a time, and nothing is written to disk."""
    archive = request.open_files.enter_context(open_zip(path))
    files = {}
    for member in archive.infolist():
        name = _member_name(member)
        parts = [part for part in name.split("/") if part not in ("", ".", "..")]
        if not parts or name.endswith("/") or any(map(_is_clutter, parts)):
            continue
        if member.flag_bits & _ENCRYPTED:
            raise FedgenError(f"{path} is encrypted; unpack it with its password and give the folder.")
        if member.compress_type not in _COMPRESSIONS:
            raise FedgenError(f"{path} uses a compression that Python lacks; unpack it and give the folder.")
        files["/".join(parts)] = partial(_read_member, archive, member)
    limit_expansion(path, sum(member.file_size for member in archive.infolist()))
    return _ordered(File(name, fetch) for name, fetch in files.items())


def _ordered(files: Iterable[File]) -> list[File]:
    return sorted(files, key=lambda file: natural(file.name))


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def _decoded(name: bytes, fallback: str) -> str:
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode(fallback, "backslashreplace")


def _member_name(member: zipfile.ZipInfo) -> str:
    """Windows writes names in code page 437; macOS and Linux often write UTF-8 without saying so."""
    name = member.filename
    if not member.flag_bits & _UTF8_NAMES:
        with suppress(UnicodeEncodeError):
            name = _decoded(name.encode("cp437"), "cp437")
    return name.replace("\\", "/")


def _read_file(path: str | Path, count: int) -> bytes:
    """For a small file, building a `Path` and a buffer would take longer than reading it."""
    try:
        status = os.stat(path)  # noqa: PTH116
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable("is not an ordinary file")
        _limit_bytes(status.st_size)
        with io.FileIO(path) as file:
            return file.read(count)
    except OSError as error:
        raise Unreadable(
            f"cannot be opened ({error.strerror or error})", "check its permissions and where it points"
        ) from error


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, count: int) -> bytes:
    _limit_bytes(member.file_size)
    try:
        with archive.open(member) as file:
            # With a length, no more is unpacked than the archive declared; the extra byte meets the checksum.
            return file.read(member.file_size + 1 if count < 0 else count)
    except (*UNPACKING_ERRORS, OSError, ValueError, NotImplementedError) as error:
        raise Unreadable("is damaged inside the archive", "copy or download the archive again") from error


def _limit_bytes(count: int) -> None:
    if count > MAX_FILE_BYTES:
        raise too_large()
