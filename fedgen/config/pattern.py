"""The language of `data.pattern`: where a path has its class, split, site and person."""

import re
from collections.abc import Sequence
from functools import cache

FIELDS = ("class", "split", "site", "group")
_MOST_WILDCARDS = 8
_TOKEN = re.compile(r"(\{[^{}]*\}|\*\*/|\*\*|\*|\?)")
_WILDCARDS = {"**/": "(?:[^/]+/)*", "**": ".*", "*": "[^/]*", "?": "[^/]"}


@cache
def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Raises ValueError with what the pattern should be. A leading `!` is not part of the result."""
    parts = _TOKEN.split(pattern.removeprefix("!").replace("\\", "/").removeprefix("./"))
    tokens = parts[1::2]
    fields = [token[1:-1] for token in parts[1::2] if token[0] == "{"]
    if not set(fields) <= set(FIELDS) or re.search(r"[{}]", "".join(parts[::2])):
        raise ValueError("should have only {class}, {split}, {site} and {group} in braces")
    if len(tokens) > _MOST_WILDCARDS or len(set(fields)) < len(fields):
        raise ValueError(f"should have each field once, and at most {_MOST_WILDCARDS} fields and wildcards")
    parts[::2] = map(re.escape, parts[::2])
    # `{class}_*` finds `great_dane` in `great_dane_12.jpg`: before a last `*`, a field runs up to a number.
    # A person's does not, as `1221_left_1` and `1221_right_2` would then be two people.
    if (
        tokens[-1:] == ["*"]
        and tokens[-2:][0] in ("{class}", "{split}", "{site}")
        and "/" not in (mark := parts[-3])
    ):
        parts[-3] += rf"(?:(?=\(?\d)|(?![^/]*{mark}\(?\d))"
    parts[1::2] = (_WILDCARDS.get(token) or f"(?P<{token[1:-1]}>[^/]+?)" for token in tokens)
    # An exclusion without a slash applies to file names in any folder.
    anywhere = "(?:.*/)?" if pattern.startswith("!") and "/" not in pattern else ""
    return re.compile(anywhere + "".join(parts) + r"(?:\.[A-Za-z]\w*)?", re.IGNORECASE | re.DOTALL)


def checked_patterns(patterns: Sequence[str]) -> tuple[str, ...]:
    fields = {pattern: set(compile_pattern(pattern).groupindex) for pattern in patterns}
    if len({"class" in fields[pattern] for pattern in patterns if not pattern.startswith("!")}) > 1:
        raise ValueError("should have {class} in all of its patterns or in none")
    return tuple(patterns)
