"""A bench's outputs are for sharing, so they name a file by no more of its path than tells it from others."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import is_dataclass, replace
from pathlib import PurePath
from typing import Any

from fedgen.benchmarks.cells import Bench
from fedgen.runs.locations import is_path, local_paths

_WORD_START = r"""(?<![^\s=,\[('"])"""
# The cause of a failure can name any file.
_ANY_FOLDER = r"~?/(?:[^\s/]+/)+"


def path_shortener(bench: Bench) -> Callable[[Any], Any]:
    """A function that shortens the paths in all the text of a value, such as a table of this bench."""
    paths = {path for row in bench.rows for path in local_paths(row.cells[0].settings)}
    if bench.quality and is_path(bench.quality.encoder):
        paths.add(bench.quality.encoder)
    names = _short_names(paths)
    known = [re.escape(path) for path in sorted(names, key=len, reverse=True)]
    pattern = re.compile(f"{_WORD_START}(?:{'|'.join([*known, _ANY_FOLDER])})")

    def shortened(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda found: names.get(found[0], ""), value)
        if isinstance(value, tuple | list):
            return type(value)(map(shortened, value))
        if isinstance(value, dict):
            return {shortened(key): shortened(one) for key, one in value.items()}
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **shortened(vars(value)))
        return value

    return shortened


def _short_names(paths: Collection[str]) -> dict[str, str]:
    def endings(path: PurePath) -> list[str]:
        parts = path.relative_to(path.anchor).parts
        return ["/".join(parts[-count:]) for count in range(1, len(parts) + 1)] or ["."]

    uses = Counter(ending for path in set(map(PurePath, paths)) for ending in endings(path))
    choices = {path: endings(PurePath(path)) for path in paths}
    return {path: min(ends, key=uses.__getitem__) for path, ends in choices.items()}
