"""The files in a folder or an archive, in an order that does not depend on the file system."""

import io
import os
import posixpath
import stat
import tarfile
import tempfile
import zipfile
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from fedgen.data import faults
from fedgen.data.faults import UNPACKING_ERRORS, Unreadable, brief, limit_bytes, limit_expansion, reading
from fedgen.data.listing import Request
from fedgen.data.names import natural
from fedgen.data.pixels import filetypes
from fedgen.errors import FedgenError
from fedgen.files import writing

TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "icon\r", "@eadir", "$recycle.bin", "lost+found"}
_CLUTTER |= {"system volume information", "__pycache__", "contact-sheet.png"}
_DAMAGE: tuple[type[Exception], ...] = (*UNPACKING_ERRORS, OSError, ValueError, NotImplementedError)
_MOST_LINKS = 8
_ENCRYPTED = 0x1
_UTF8_NAMES = 0x800
_COMPRESSIONS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


@dataclass(slots=True, eq=False)
class File:
    """`name` is relative, with forward slashes. `fetch` gives that many bytes, or all of them for -1."""

    name: str
    fetch: Callable[[int], bytes]
    path: str | None = None

    def __call__(self) -> bytes:
        if problem := filetypes.unsupported(self.name):
            raise problem
        return self.fetch(-1)

    @property
    def base(self) -> str:
        return self.name.rpartition("/")[2].lower()

    def stream(self) -> IO[bytes]:
        """For tables and arrays, which on disk may be larger than any image."""
        return Path(self.path).open("rb") if self.path else io.BytesIO(self.fetch(-1))

    def is_image(self) -> bool:
        with suppress(Unreadable):
            return filetypes.is_image(self.name, partial(self.fetch, filetypes.HEAD_BYTES))
        return False


def on_disk(name: str, path: str | Path) -> File:
    return File(name, partial(_read_file, path), os.fspath(path))


def walk(root: Path, request: Request | None, guard: Callable[[Path], Any] = reading) -> list[File]:
    """Links are followed after all real folders, and no folder is entered twice, so loops end."""
    files = []
    repeats = []
    pending = deque([("", root)])
    seen = set(root.resolve().parents)
    while pending:
        prefix, folder = pending.popleft()
        with guard(folder):
            if (real := folder.resolve()) in seen:
                repeats.append(prefix)
                continue
            seen.add(real)
            with os.scandir(real) as scan:
                entries = sorted((entry for entry in scan if not _is_clutter(entry.name)), key=os.fspath)
            for entry in entries:
                name = prefix + _decoded(os.fsencode(entry.name), "cp1252")
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                    (pending.append if entry.is_symlink() else pending.appendleft)((f"{name}/", Path(entry)))
                else:
                    files.append(on_disk(name, entry.path))
    if repeats and request:
        request.note(f"Links in {root} that lead to a folder twice are not followed: {brief(repeats)}.")
    return _ordered(files)


def open_zip(path: Path) -> zipfile.ZipFile:
    with reading(path, NotImplementedError, ValueError):
        archive = zipfile.ZipFile(path)
    limit_expansion(path, sum(member.file_size for member in archive.infolist()), path.stat().st_size)
    return archive


def unzip(path: Path, request: Request) -> list[File]:
    """Members are read from the archive one at a time, and nothing is written to disk."""
    archive = request.open_files.enter_context(open_zip(path))
    files = {}
    for member in archive.infolist():
        name = member.filename
        # Windows writes names in code page 437; macOS and Linux often write UTF-8 without saying so.
        with suppress(UnicodeEncodeError):
            name = name if member.flag_bits & _UTF8_NAMES else _decoded(name.encode("cp437"), "cp437")
        if not (name := _member_name(name)):
            continue
        if member.flag_bits & _ENCRYPTED:
            raise FedgenError(f"{path} is encrypted; unpack it with its password and give the folder.")
        if member.compress_type not in _COMPRESSIONS:
            raise FedgenError(f"{path} uses a compression that Python lacks; unpack it and give the folder.")
        files[name] = File(name, partial(_read_member, archive, member))
    return _ordered(files.values())


def untar(path: Path, request: Request) -> list[File]:
    """A packed tar can be read only in its own order, so its members are copied to a nameless file."""
    with writing(room := Path("a temporary copy in TMPDIR")):
        copy = request.open_files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    contents, links = dict[str, Callable[[int], bytes]](), {}

    def fetch(start: int, size: int, count: int) -> bytes:
        limit_bytes(size)
        copy.seek(start)
        return copy.read(size if count < 0 else min(size, count))

    with reading(path), tarfile.open(path) as archive:
        for member in archive:
            limit_expansion(path, max(member.offset_data, copy.tell()) + member.size, path.stat().st_size)
            if member.issym() or member.islnk():
                start = posixpath.dirname(member.name) if member.issym() else ""
                links[posixpath.normpath(member.name)] = posixpath.normpath(
                    posixpath.join(start, member.linkname)
                )
            elif member.isfile() and (stream := archive.extractfile(member)):
                contents[posixpath.normpath(member.name)] = partial(fetch, copy.tell(), member.size)
                content = stream.read() if member.size <= faults.MAX_FILE_BYTES else b""
                with writing(room):
                    copy.write(content)
                    copy.flush()
        # Python takes a damaged header for the archive's end, which is blocks of zeros.
        if set(archive.fileobj.read(2**22) if archive.fileobj else b"") != {0}:
            raise faults.damaged(path)
    for name, target in links.items():
        for _ in range(_MOST_LINKS):
            target = links.get(target, target)
        if target not in contents and _member_name(name) and not filetypes.has_suffix(name):
            raise FedgenError(f"{name} in {path} is a link to a folder; unpack it and give the folder.")
        contents[name] = contents.get(target, _dead_link)
    named = ((_member_name(_decoded(os.fsencode(name), "cp1252")), one) for name, one in contents.items())
    return _ordered(File(name, one) for name, one in named if name)


def _dead_link(count: int) -> bytes:
    raise Unreadable("is a link to nothing in the archive", "pack it with 'tar --dereference'")


def _ordered(files: Iterable[File]) -> list[File]:
    """Without the folders of fedgen's own runs, whose pictures are no data."""
    named = {file.name: file for file in files}
    folders = (name.removesuffix("run.json") for name in named if name.endswith("/run.json"))
    runs = tuple(folder for folder in folders if f"{folder}config.yaml" in named)
    return [named[name] for name in sorted(named, key=natural) if not name.startswith(runs)]


def _is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def _decoded(name: bytes, fallback: str) -> str:
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode(fallback, "backslashreplace")


def _member_name(name: str) -> str:
    """Empty for a folder and for clutter."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    return "" if name.endswith(("/", "\\")) or any(map(_is_clutter, parts)) else "/".join(parts)


def _read_file(path: str | Path, count: int) -> bytes:
    """For a small file, building a `Path` and a buffer would take longer than reading it."""
    try:
        status = os.stat(path)  # noqa: PTH116
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable("is not an ordinary file")
        limit_bytes(status.st_size)
        with io.FileIO(path) as file:
            return file.read(count)
    except OSError as error:
        raise Unreadable(f"cannot be opened ({error.strerror})", "check its permissions") from error


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, count: int) -> bytes:
    limit_bytes(member.file_size)
    try:
        with archive.open(member) as file:
            # With a length, no more is unpacked than the archive declared; the extra byte meets the checksum.
            return file.read(member.file_size + 1 if count < 0 else count)
    except _DAMAGE as error:
        raise Unreadable("is damaged inside the archive", "copy or download the archive again") from error
