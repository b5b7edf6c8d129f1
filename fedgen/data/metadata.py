"""What lies around the pixels. Unused metadata is dropped, so that its faults cannot spoil good pixels."""

import struct
import zlib

PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
JPEG_MAGIC = b"\xff\xd8\xff"

_PNG_PIXELS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT"}
_PNG_OPTIONAL = {b"eXIf", b"acTL", b"fcTL", b"fdAT"}
_PNG_HEADER = b"\0\0\0\x0dIHDR"
_PNG_COLOUR = 0b10
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
# JFIF, EXIF and XMP, and Adobe's colour transform, with the least length at which each makes sense.
_JPEG_KEPT = {0xE0: 16, 0xE1: 16, 0xEE: 14}
_JPEG_COMMENT = 0xFE


def without_metadata(content: bytes) -> bytes:
    """Keeps orientation and transparency. Raises ValueError if a PNG's pixels fail their checksum."""
    if content.startswith(PNG_MAGIC):
        return _png(memoryview(content))
    return _jpeg(content) if content.startswith(JPEG_MAGIC) else content


def png_header(content: bytes) -> tuple[int, int, bool] | None:
    """The height, width and use of colour of a PNG that has a sound header and no orientation."""
    if not content.startswith(PNG_MAGIC + _PNG_HEADER) or b"eXIf" in content:
        return None
    if zlib.crc32(content[12:29]).to_bytes(4) != content[29:33]:
        return None
    width, height, _, colour_type = struct.unpack_from(">IIBB", content, 16)
    return height, width, bool(colour_type & _PNG_COLOUR)


def _png(content: memoryview) -> bytes:
    """Pillow checks the checksums of metadata and not those of pixels; this does the reverse."""
    chunks: list[memoryview] = []
    start = len(PNG_MAGIC)
    while start + 8 <= len(content) and (kind := bytes(content[start + 4 : start + 8])) != b"IEND":
        end = start + 12 + int.from_bytes(content[start : start + 4])
        if kind in _PNG_PIXELS or kind in _PNG_OPTIONAL:
            if zlib.crc32(content[start + 4 : end - 4]).to_bytes(4) == content[end - 4 : end]:
                # Placed before the pixels, the orientation can be read without decoding them.
                chunks.insert(1 if kind == b"eXIf" else len(chunks), content[start:end])
            elif kind in _PNG_PIXELS:
                raise ValueError(f"the checksum of {kind!r} is wrong")
        start = end
    return b"".join([PNG_MAGIC, *chunks, _PNG_END])


def _jpeg(content: bytes) -> bytes:
    kept, start = [content[:2]], 2
    while len(head := content[start : start + 4]) == 4 and head[0] == 0xFF:
        marker, length = head[1], int.from_bytes(head[2:])
        if not (0xE0 <= marker <= 0xEF or marker == _JPEG_COMMENT):
            break
        if marker in _JPEG_KEPT and length >= _JPEG_KEPT[marker]:
            kept.append(content[start : start + 2 + length])
        start += 2 + length
    return b"".join([*kept, content[start:]])
