"""When two names are the same, and the order that people expect of them."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

_DIGITS = re.compile(r"([0-9]+)")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u2013\u2014", "''--")
_WHOLE = re.compile(r"[+-]?\d{1,18}[.,](0|00|0{4,})|[+-]?\d(\.\d+)?[eE]\+\d\d", re.ASCII)

# Headings and arrays' names, in the form that `heading` gives them.
_WHO = "(patient(e|en)?|paciente|paziente|subject|person|participant|donor|volunteer|individual)s?"
_MARK = "(u?ids?|identifier|no|nr|num(ber|mer)?|code|key|name|idx|index|hash|pseudonym|barcode)"
PERSON = re.compile(
    rf"(id|anon(ymi[sz]ed|ymous)?)?{_WHO}{_MARK}?|\w*(patient|subject|participant)(u?ids?|identifier|hash)"
    r"|(pat|pt|u?subj?|user)ids?|pid|subj|mrn|(medicalrecord|nhs)(no|number)|participantlabel|people"
)
NAMELESS = "\0"  # starts an identifier that only keeps a file's images together


def tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def identity(name: str) -> str:
    """What is left of a name without letter case, outer spaces and Unicode normal form."""
    if name.isascii():
        return name.lower().strip()
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()).strip()


def loose(name: str) -> str:
    """As `identity`, and also without a final full stop or a word processor's apostrophes and dashes."""
    return identity(name).translate(_TYPOGRAPHY).removesuffix(".")


def heading(text: str) -> str:
    """Letters and digits, without accents or a remark in brackets: `File name (PNG)` is `filename`."""
    bare = re.sub(r"(?<=\w)\s*[(\[].*[)\]]$", "", text)
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", bare).casefold()))


def whole(cell: str) -> str:
    """Undo a spreadsheet's `1.0`. `1.000` may be a thousand, so it stays."""
    if _WHOLE.fullmatch(cell) and (number := Decimal(cell.replace(",", "."))) == int(number):
        return str(int(number))
    return cell


def person(identifier: str) -> str | None:
    """One form for the ways in which an identifier gets saved; None if it is empty."""
    return loose(whole(" ".join(identity(identifier).split()))) or None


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
