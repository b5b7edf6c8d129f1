"""Text files in the encodings that editors and spreadsheets write."""

import math
import re

from charset_normalizer import CharsetMatch, from_bytes

from fedgen.errors import FedgenError

_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]


def decode_text(raw: bytes, origin: str) -> str:
    """Unicode or Windows-1252. Lines end in a line feed."""
    readings = from_bytes(raw, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    if not readings or "\0" in (text := str(min(readings, key=_rank)).replace("\ufeff", "").rstrip("\0\x1a")):
        raise FedgenError(f"{origin} is damaged or is not a text file; save it as plain text in UTF-8.")
    return re.sub(r"\r\r\n|\r\n?", "\n", text)


def _rank(reading: CharsetMatch) -> tuple[bool, ...]:
    """The library ranks by how much a text resembles prose, which misreads lists of names."""
    text = str(reading).rstrip("\0")
    is_wide = 4 * text.count("\0") > len(text)
    return not reading.bom, is_wide, reading.encoding != "utf_8", reading.encoding != "cp1252"
