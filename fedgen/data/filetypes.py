"""Which files are images, and which of those fedgen decodes."""

import re
from collections.abc import Callable

from fedgen.data.faults import Unreadable

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM")
_IN_WORDS = "PNG, JPEG, TIFF, BMP, WebP, GIF or Netpbm"

_READ = "png|apng|jpg|jpeg|jpe|jfif|tif|tiff|bmp|webp|gif|pgm|ppm|pbm|pnm"
_NOT_READ = (
    r"heic|heif|avif|jxl|jp2|j2k|psd|tga|exr|svg|dng|cr2|cr3|nef|arw|"
    r"dcm|dicom|ima|nii|nii\.gz|nrrd|mha|svs|ndpi|czi|nd2|npy"
)
_SUFFIX = re.compile(rf"\.(?:(?P<read>{_READ})|(?P<other>{_NOT_READ}))\s*\Z", re.IGNORECASE)
_ANY_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,9}\Z")
_MAGIC = re.compile(rb"\x89PNG|\xff\xd8\xff|II[*+]\0|MM\0[*+]|BM.{4}\0{4}|RIFF.{4}WEBP|GIF8[79]a", re.DOTALL)
_DICOM_MAGIC = re.compile(rb".{128}DICM", re.DOTALL)
HEAD_BYTES = 132


def is_image(name: str, head: Callable[[], bytes]) -> bool:
    """Whether a file is meant as an image, readable or not. Without a suffix, its first bytes tell."""
    if _ANY_SUFFIX.search(name.rstrip()):
        return bool(_SUFFIX.search(name))
    start = head()
    return bool(_MAGIC.match(start) or _DICOM_MAGIC.match(start))


def require_known_suffix(name: str) -> None:
    """Slides and raw photos are TIFFs whose first page is not the picture, so the suffix must decide."""
    if (suffix := _SUFFIX.search(name)) and suffix["other"]:
        raise Unreadable(
            f"is a .{suffix['other'].lower()} file, which fedgen does not read", "convert it to PNG"
        )


def unidentified(content: bytes) -> Unreadable:
    if not content:
        return Unreadable("is empty")
    if _MAGIC.match(content):
        return Unreadable("is damaged, or a rare variant of its format", "replace it or save it as PNG")
    return Unreadable(f"is not a {_IN_WORDS} image", "convert or remove it")
