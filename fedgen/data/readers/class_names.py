"""A file that names the classes which a table or folders only number."""

import re
from collections.abc import Sequence
from pathlib import Path

from fedgen.config.text import decode_text
from fedgen.config.yaml_text import parse_yaml
from fedgen.data.faults import brief, option, reading
from fedgen.data.listing import Request
from fedgen.data.names import heading
from fedgen.data.pixels.filetypes import SUFFIX
from fedgen.data.readers.files import File
from fedgen.data.readers.records import Record
from fedgen.data.readers.tables.words import KNOWN
from fedgen.errors import FedgenError

_FILE = re.compile(  # outside the numbered folders
    r"(?i)(?!(.*/)?\d+/)(.*/)?(.*\.names|(synsets?|([^/]*[-_])?classes|categories|labels|names|\w+_to_name"
    r"|idx?(2|_to_)(class|label)|(class|label|synset)[-_]?(names?|list|\w*map(ping)?|index|words|(2|to_)idx?))"
    r"\.(txt|csv|tsv|json))"
)
_NUMBERED = re.compile(r"(\d+)[-=.,;:\s]+([^,;\t]+).*|([^,;\t]+?)[=,;:\s]+(\d+)")


def name_numbers(records: Sequence[Record], files: Sequence[File], path: Path, request: Request) -> list[str]:
    """A list names the numbers in its own folder, or else all. Returns those of the `files` that did."""
    settings = request.settings
    numbered = [one for one in records if one.label and one.label.isdecimal()]
    if not numbered or any(map(str.isdecimal, settings.rename or ())):
        return []
    files = [one for one in files if _FILE.fullmatch(one.name) and not settings.excludes(one.name)]
    lists = {one.name: names for one in files if (names := _names(one))}
    numbers = {id(one): int(one.label or 0) for one in numbered}
    for file, names in lists.items():
        own = [one for one in numbered if one.file and one.file.name.startswith(file[: file.rfind("/") + 1])]
        omission = option("pattern", f"!{file}")
        for one in own or numbered:
            name = names.get(number := numbers[id(one)], str(number))
            if not (one.label == name or str(one.label).isdecimal()) or not (
                number in names or request.at_site
            ):
                cause = "differs from another" if number in names else f"has no name for the label {number}"
                raise FedgenError(f"The class list {path / file} {cause}; correct it, or set {omission}.")
            one.label = name
        shown = brief([f"{number}={name}" for number, name in names.items()])
        request.note(f"Taking class names from {path / file} ({shown}), which {omission} would leave out.")
    return list(lists)


def _names(file: File) -> dict[int, str]:
    """A list counts from 0, unless it has numbers. It is empty for a table of images."""
    with reading(file.name):
        text = decode_text(file.fetch(-1), file.name).strip()
    if re.search(rf"(?i){SUFFIX}\b", text):
        return {}
    if text.startswith(("[", "{")):
        found = parse_yaml(text, file.name)
        found = next((found[key] for key in ("id2label", "classes", "names") if key in found), found)
        text = "\n".join(f"{key},{found[key]}" if isinstance(found, dict) else str(key) for key in found)
    lines = [line for one in text.replace('"', "").split("\n") if (line := one.strip(" \t,;"))[:1].strip("#")]
    lines = lines[bool(lines and KNOWN.fullmatch(heading(lines[0]))) :]
    pairs = [one for one in map(_NUMBERED.fullmatch, lines) if one]
    names = {int(one[1] or one[4]): (one[2] or one[3]).strip(" '") for one in pairs}
    if len(names) < len(pairs):
        return {}
    if len(pairs) < len(lines) - 1 or len(set(names.values())) < 2:  # `grade 1` and `grade 2` are names
        names = dict(enumerate(lines))
    return {} if any(map(str.isdecimal, names.values())) or len({*names.values()}) < len(names) else names
