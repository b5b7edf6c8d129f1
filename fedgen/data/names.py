"""When two names are the same, and the order that people expect of them."""

import re
import unicodedata
from collections.abc import Iterable

_DIGITS = re.compile(r"([0-9]+)")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")


def tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def identity(name: str) -> str:
    """What is left of a name without letter case, outer spaces and Unicode normal form."""
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()).strip()


def natural(name: str) -> tuple[str, str]:
    """A sort key under which `b2` follows `A` and precedes `b10`."""
    # A number's length goes first, so that comparing text compares values.
    padded = _DIGITS.sub(lambda run: f"{len(run[0].lstrip('0')):04}{run[0].lstrip('0')}", identity(name))
    return padded.replace("/", "\0"), name


def in_order(names: Iterable[str]) -> list[str]:
    ordered = sorted(names, key=natural)
    return sorted(ordered, key=float) if all(map(_NUMBER.fullmatch, ordered)) else ordered


def distinct(names: Iterable[str]) -> list[str]:
    """One spelling of each name, in order. Neither depends on the order of `names`."""
    spellings = sorted({tidy(name) for name in set(names)}, reverse=True)
    return in_order({identity(name): name for name in spellings}.values())
