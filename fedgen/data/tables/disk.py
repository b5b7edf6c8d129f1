"""Finding the file that a table's cell names, at a cost per name that does not grow with the folder."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from fedgen.data.tables.words import fold, whole

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif"),
    *(".pgm", ".ppm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".dcm", ".dicom", ".ima"),
)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


class _Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: set[str] = set()
        self.folders: list[str] = []
        with suppress(OSError, ValueError), os.scandir(path) as entries:
            for entry in entries:
                with suppress(OSError):
                    if entry.is_file():
                        self.files.add(entry.name)
                    elif entry.is_dir():
                        self.folders.append(entry.name)

    @cached_property
    def subfolders(self) -> dict[str, list[str]]:
        subfolders = defaultdict(list)
        for name in self.folders:
            subfolders[fold(name)].append(name)
        return subfolders


class _Images:
    """The images in some folders, by name with or without the extension."""

    def __init__(self, folders: list[_Folder]) -> None:
        self._by_key: dict[str, list[tuple[Path, str]]] = defaultdict(list)
        for folder in folders:
            for name in folder.files:
                if is_image_name(name) and not name.startswith("._"):
                    self._by_key[_key(name.rpartition(".")[0])].append((folder.path, name))

    def named(self, base: str) -> list[Path]:
        found = self._by_key.get(_key(base), [])
        if not found and is_image_name(base):
            namesakes = self._by_key.get(_key(base.rpartition(".")[0]), [])
            found = [(folder, name) for folder, name in namesakes if fold(name) == fold(base)]
        if len(found) > 1:
            exact = [(folder, name) for folder, name in found if base in (name, name.rpartition(".")[0])]
            found = exact or found
        return [folder / name for folder, name in found]


class Disk:
    """The files around one table. Names have forward slashes; several results mean an ambiguous name."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._by_real_path: dict[str, _Folder] = {}
        self._by_prefix: dict[str, list[_Folder]] = {}
        self._images_at = cache(lambda prefix: _Images(self._folders(prefix)))
        self._images_below = cache(lambda ending: _Images(self._by_ending.get(ending, [])))

    def find(self, name: str) -> list[Path]:
        return self.at(name) or self.below(name)

    def at(self, name: str) -> list[Path]:
        """The files at this path from the table's folder, whatever their case, Unicode form or extension."""
        prefix, slash, base = name.rpartition("/")
        folders = self._folders(prefix + slash)
        exact = [folder.path / base for folder in folders if base in folder.files]
        return exact or self._images_at(prefix + slash).named(base)

    def below(self, name: str) -> list[Path]:
        """The images anywhere in the table's folder whose path ends in this name."""
        prefix, _, base = name.removeprefix("./").rpartition("/")
        return self._images_below(fold(prefix)).named(base)

    def _open(self, path: Path) -> _Folder:
        real = os.path.realpath(path)
        if real not in self._by_real_path:
            self._by_real_path[real] = _Folder(path)
        return self._by_real_path[real]

    def _folders(self, prefix: str) -> list[_Folder]:
        if prefix not in self._by_prefix:
            paths = [self._root]
            for part in Path(os.path.expanduser(prefix)).parts:  # noqa: PTH111 (Path's raises on `~name`)
                paths = [inner for path in paths for inner in self._enter(path, part)]
            self._by_prefix[prefix] = [self._open(path) for path in paths]
        return self._by_prefix[prefix]

    def _enter(self, path: Path, part: str) -> list[Path]:
        if os.path.isdir(path / part):  # noqa: PTH112 (Path's raises on a name that is too long)
            return [path / part]
        return [path / name for name in self._open(path).subfolders.get(fold(part), [])]

    @cached_property
    def _by_ending(self) -> dict[str, list[_Folder]]:
        """Every folder under each ending of its path, the empty one included."""
        folders = defaultdict(list)
        for folder, parts in self._walk():
            for start in range(len(parts) + 1):
                folders[fold("/".join(parts[start:]))].append(folder)
        return folders

    def _walk(self) -> Iterator[tuple[_Folder, tuple[str, ...]]]:
        waiting: list[tuple[Path, tuple[str, ...]]] = [(self._root, (self._root.resolve().name,))]
        seen = set()
        while waiting:
            path, parts = waiting.pop()
            folder = self._open(path)
            if folder not in seen:
                seen.add(folder)
                yield folder, parts
                waiting += [(path / name, (*parts, name)) for name in folder.folders if not is_hidden(name)]


def _key(name: str) -> str:
    """A spreadsheet turns the id `007` into `7` or `7.0`, so those share a key."""
    number = name if name.isdigit() else whole(name)
    return (number.lstrip("0") or "0") if number.isdigit() else fold(name)
