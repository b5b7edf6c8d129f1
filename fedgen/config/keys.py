"""Settings as nested sections, and by dotted key."""

from collections.abc import Iterator, Mapping
from typing import Any


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested sections as dotted keys. Keys that are dotted already stay so."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and prefix.count(".") < 2 and f"{prefix}{key}" != "data.rename":
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    sections: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        section, dot, name = key.partition(".")
        if dot:
            sections.setdefault(section, {})[name] = value
    return sections | {key: value for key, value in values.items() if "." not in key}


def is_among(key: str, names: tuple[str, ...]) -> bool:
    """Whether the key or its section is named."""
    return key in names or key.partition(".")[0] in names
