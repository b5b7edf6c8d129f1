"""Finding the image that a table's cell names, at a cost per name that does not grow with the folder."""

import math
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from fedgen.data.names import identity, whole
from fedgen.data.pixels.filetypes import stem
from fedgen.data.readers.files import File, on_disk
from fedgen.data.readers.layout import split_within

Index = dict[str, list[File]]


class Lookup:
    """For a table in the `folder` of a source that has the files `listed`. Several results are ambiguous."""

    def __init__(self, source: Path, folder: str, listed: Callable[[], Sequence[File]]) -> None:
        self._root = source.resolve()
        self._folder = folder
        self._listed = listed
        self._at = cache(self._index_folder)
        self._anywhere = cache(lambda: _index(listed()))

    def find(self, name: str) -> list[File]:
        return self.at(name) or self._elsewhere(name)[1]

    def find_all(self, names: Sequence[str]) -> list[list[File]]:
        """Where a name's neighbours fit their stated folder better, a namesake elsewhere is another image."""
        folders = [name.replace("\\", "/").rpartition("/")[0] for name in names]
        fits = [(math.inf, files) if (files := self.at(name)) else self._elsewhere(name) for name in names]
        best = dict(sorted(zip(folders, (fit for fit, _ in fits), strict=True)))
        if any(best.values()):
            best |= {folder: 1 for folder, fit in best.items() if folder.strip("./") and not fit}
        return [files * (fit == best[folder]) for folder, (fit, files) in zip(folders, fits, strict=True)]

    def at(self, name: str) -> list[File]:
        """The files at this path from the table's folder, whatever their case, Unicode form or suffix."""
        prefix, slash, base = name.replace("\\", "/").rpartition("/")
        return _closest(_named(self._at(prefix + slash), base), base)

    def _elsewhere(self, name: str) -> tuple[float, list[File]]:
        """The files whose paths end most like this one, and in how many folders they do.

        Of a relative path and a file's, one must hold the other. Another machine's may differ in any folder.
        """
        if is_foreign := re.match(r"/|~|\w+:/", name := name.replace("\\", "/")):
            name = unquote(name.replace("?d=", "/").partition("?")[0])  # as Label Studio's addresses are
        prefix, _, base = name.rpartition("/")
        stated = [identity(part) for part in prefix.split("/")[::-1] if part.strip(".")]
        splits = (None, split_within("/".join(stated[1::-1])))
        found = defaultdict(list)
        for file in _named(self._anywhere(), base):
            own = identity(f"{self._root.name}/{file.name}").split("/")[-2::-1]
            fit = len(os.path.commonprefix([stated, own]))  # noqa: RUF071
            is_moved = is_foreign and (not splits[1] or split_within(file.name) in splits)
            if is_moved or fit >= min(len(stated), max(1, len(own) - 1)):
                found[fit].append(file)
        files = found[fit := max(found, default=0)]
        return fit, _closest([file for file in files if file.name.startswith(self._folder)] or files, base)

    def _index_folder(self, prefix: str) -> Index:
        folder = posixpath.normpath(posixpath.join(self._folder, os.path.expanduser(prefix)))  # noqa: PTH111
        if not self._root.is_dir():
            return _index(file for file in self._listed() if (posixpath.dirname(file.name) or ".") == folder)
        with suppress(OSError, ValueError, RuntimeError), os.scandir((self._root / folder).resolve()) as scan:
            start = f"{folder}/".removeprefix("./")
            return _index(on_disk(start + one.name, one.path) for one in scan if one.is_file())
        return {}


def _index(files: Iterable[File]) -> Index:
    index = defaultdict(list)
    for file in files:
        if not file.base.endswith((".csv", ".tsv", ".txt")):
            index[_key(file.base)].append(file)
    return index


def _named(index: Index, base: str) -> list[File]:
    """A name that has a suffix must fit with it."""
    found = index.get(_key(base), [])
    return found if stem(base) == base else [file for file in found if identity(file.base) == identity(base)]


def _closest(found: list[File], base: str) -> list[File]:
    if len(found) < 2:
        return found
    return [file for file in found if base in (name := file.name.rpartition("/")[2], stem(name))] or found


def _key(base: str) -> str:
    """A spreadsheet turns the id `007` into `7` or `7.0`, so those share a key."""
    number = name if (name := stem(base)).isdigit() else whole(name)
    return (number.lstrip("0") or "0") if number.isdigit() else identity(name)
