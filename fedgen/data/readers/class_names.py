"""A file that names the classes which a table or folders only number."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fedgen.config.text import decode_text
from fedgen.data.faults import option, reading
from fedgen.data.listing import Request
from fedgen.data.pixels.filetypes import SUFFIX
from fedgen.data.readers.files import File
from fedgen.data.readers.records import Record
from fedgen.errors import FedgenError

_FILE = re.compile(r"(synset|class|label|categor|id)\w*\.(txt|csv|tsv|json)|.*\.names")
_NUMBERED = re.compile(r"(\d+)[,;:\s]+(.+)|(.+?)[,;:\s]+(\d+)")


def name_numbers(records: Sequence[Record], files: Sequence[File], path: Path, request: Request) -> list[str]:
    """Give the `records` names for their numbers, and return those of the `files` that did."""
    numbered = {int(one.label) for one in records if one.label and one.label.isdecimal()}
    files = [one for one in files if _FILE.fullmatch(one.base) and not request.settings.excludes(one.name)]
    lists = {one.name: names for one in files if numbered and (names := _names(one))}
    for file, names in lists.items():
        if (unnamed := numbered - names.keys()) or names != lists[min(lists)]:
            cause = f"has no name for the label {min(unnamed)}" if unnamed else f"differs from {min(lists)}"
            remedy = f"number its lines, or set {option('pattern', f'!{file}')} to leave it out"
            raise FedgenError(f"The list of classes {path / file} {cause}; {remedy}.")
        for one in records:
            one.label = names[int(one.label)] if one.label and one.label.isdecimal() else one.label
    return list(lists)


def _names(file: File) -> dict[int, str]:
    """A list counts from 0, unless it has numbers. It is empty for a table of anything else."""
    with reading(file.name):
        text = decode_text(file.fetch(-1), file.name)
    lines = [line for one in text.replace('"', "").split("\n") if (line := one.strip(" \t,;"))]
    with suppress(ValueError, TypeError):
        found = json.loads(text)
        lines = [f"{key},{found[key]}" if isinstance(found, dict) else str(key) for key in found]
    pairs = [one for one in map(_NUMBERED.fullmatch, lines) if one]
    names = {int(one[1] or one[4]): one[2] or one[3] for one in pairs}
    is_table = re.search(rf"(?i){SUFFIX}\b|[{{\[]", " ".join(lines)) or len(names) < len(pairs)
    if is_table or (file.base.endswith("sv") and re.search("[,;\t].*[,;\t]", "\n".join(lines))):
        return {}
    if len(pairs) < len(lines) - 1 or len(set(names.values())) < 2:  # `grade 1` and `grade 2` are names
        names = dict(enumerate(line for line in lines if line.lower() not in ("name", "class", "label")))
    return {} if any(map(str.isdecimal, names.values())) or len({*names.values()}) < len(names) else names
