"""Text files in the encodings that editors and spreadsheets write."""

import codecs
import re

from fedgen.errors import FedgenError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Other code pages, read as Windows-1252, give undefined bytes, long runs of accents, or signs inside words.
_GARBLED = re.compile(r"\ufffd|[À-ÖØ-öø-ÿ]{4}|[a-z][ŽŸŠƒˆ‡‰]|[ƒˆ‡‰][a-z]|[¡-¿×÷][À-ÿ]{2}|[À-ÿ]{2}[¡-©¼-¿]")


def decode_text(raw: bytes, origin: str) -> str:
    """Unicode, with or without a byte-order mark; failing that, Windows-1252. Lines end in a line feed."""
    try:
        text = raw.decode(_encoding(raw))
    except UnicodeDecodeError:
        # Line by line, because a second program may have added to the file in its own encoding.
        text = "\n".join(_line(line, number, origin) for number, line in enumerate(raw.splitlines(), 1))
    text = text.replace("\ufeff", "").rstrip("\0\x1a")
    if "\0" in text:
        raise _not_text(origin)
    return re.sub(r"\r\r\n|\r\n?", "\n", text)


def _encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if raw.startswith(mark):
            return encoding
    even, odd = raw[0:4096:2].count(0), raw[1:4096:2].count(0)
    if abs(even - odd) > max(even, odd) / 2 > 0.5:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _line(raw: bytes, number: int, origin: str) -> str:
    if b"\0" in raw or b"\x1a" in raw[:-1]:
        raise _not_text(origin)
    try:
        return raw.decode("utf-8")
    except UnicodeDecodeError:
        line = raw.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    if _GARBLED.search(line):
        raise FedgenError(
            f"{origin} is in an unknown encoding (line {number} reads {line[:60]!r}); save it as UTF-8."
        )
    return line


def _not_text(origin: str) -> FedgenError:
    return FedgenError(f"{origin} is damaged or is not a text file; save it as plain text in UTF-8.")
