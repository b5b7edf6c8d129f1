"""What earlier releases stored, in today's terms. No code behind these functions knows of the old forms."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedgen.config.pattern import compile_pattern

# The values that were meant where a setting was left out, for each whose default has changed since.
FORMER_DEFAULTS = {"privacy.unit": "record", "data.group": "none", "data.copies": "keep"}
_ADDED = {"data.rename": None, "data.copies": "drop"}


def upgrade(values: Mapping[str, Any]) -> dict[str, Any]:
    """The stored settings of a run, by dotted key, with every changed default written out.

    Those of the first revision do not state it. Those without `data.copies` are from before fedgen looked for
    people and copies by itself.
    """
    values = {"revision": 1, **values}
    if "data.copies" in values:
        return values
    has_people = values.get("data.group") or "{group}" in str(values.get("data.pattern"))
    return FORMER_DEFAULTS | values | {"data.group": values.get("data.group") if has_people else "none"}


def upgrade_kit(values: Mapping[str, Any]) -> dict[str, Any]:
    """A kit fixes the sites' job, and not how the images of its later runs are read."""
    return {"revision": 1, "privacy.unit": FORMER_DEFAULTS["privacy.unit"], **values}


def as_first_hashed(values: Mapping[str, Any]) -> dict[str, Any]:
    """Settings by dotted key, without the defaults of those that stored folders were named without."""
    return {key: value for key, value in values.items() if (key, value) not in _ADDED.items()}


def former_people(patterns: Sequence[str], files: Sequence[str]) -> list[str] | None:
    """Each file's person as a pattern that ends in `{group}_*` once read it, which was up to a number.

    A ledger may know a site's images by those people. None if these patterns meant the same then.
    """
    wanted = [one for one in patterns if not one.startswith("!")]
    if not any(
        "/" not in one.partition("{group}")[2] and one.endswith("*") for one in wanted if "{group}" in one
    ):
        return None
    readers = [compile_pattern(one.replace("{site}", "*").replace("{group}", "{site}")) for one in wanted]
    matches = (next(filter(None, (one.fullmatch(file) for one in readers)), None) for file in files)
    return [(match and match.groupdict().get("site")) or "" for match in matches]
