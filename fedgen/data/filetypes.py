"""Which files are images, and which of those fedgen decodes."""

import re
from collections.abc import Callable

from fedgen.data.faults import Unreadable

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM")
_IN_WORDS = "PNG, JPEG, TIFF, BMP, WebP, GIF, Netpbm or DICOM"

_READ = "png|apng|jpg|jpeg|jpe|jfif|tif|tiff|bmp|webp|gif|pgm|ppm|pbm|pnm"
_KINDS = {
    "read": _READ,
    "dicom": "dcm|dicom|dic|ima",
    "volume": r"nii|nii\.gz|nrrd|nhdr|mha|mhd",
    "slide": "svs|ndpi|mrxs|scn",
    "other": "heic|heif|avif|jxl|jp2|j2k|psd|tga|exr|svg|dng|cr2|cr3|nef|arw|czi|nd2|npy",
}
_ANY_KIND = "|".join(f"(?P<{kind}>{suffixes})" for kind, suffixes in _KINDS.items())
_SUFFIX = re.compile(rf"\.(?:{_ANY_KIND})\s*\Z", re.IGNORECASE)
_ANY_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,9}\Z")
_MAGIC = re.compile(rb"\x89PNG|\xff\xd8\xff|II[*+]\0|MM\0[*+]|BM.{4}\0{4}|RIFF.{4}WEBP|GIF8[79]a", re.DOTALL)
# Old DICOM files have no preamble, and start with one of their first tags.
_DICOM_MAGIC = re.compile(rb".{128}DICM|\x02\0\0\0UL|\x08\0[\0\x05\x08\x16]\0(?:UL|CS|UI|.\0\0\0)", re.DOTALL)
_BY_PERSON = "in CLASS/PERSON/ folders and set data.group=2"
HEAD_BYTES = 132


def is_image(name: str, head: Callable[[], bytes]) -> bool:
    """Whether a file is meant as an image, readable or not. Without a suffix, its first bytes tell."""
    if _ANY_SUFFIX.search(name.rstrip()):
        return bool(_SUFFIX.search(name))
    start = head()
    return bool(_MAGIC.match(start) or is_dicom(start))


def may_be_dicom(name: str) -> bool:
    suffix = _SUFFIX.search(name)
    return suffix is None or suffix.lastgroup == "dicom"


def is_dicom(content: bytes) -> bool:
    return bool(_DICOM_MAGIC.match(content))


def needs_cutting(name: str) -> Unreadable | None:
    """The advice for a volume or a whole slide."""
    suffix = _SUFFIX.search(name)
    if suffix and suffix["volume"]:
        return Unreadable(
            f"is a .{suffix['volume'].lower()} file, a volume that fedgen does not read",
            f"save its slices as PNG (with nibabel or SimpleITK) {_BY_PERSON}",
        )
    return whole_slide(f".{suffix['slide'].lower()}") if suffix and suffix["slide"] else None


def whole_slide(kind: str) -> Unreadable:
    return Unreadable(
        f"is a {kind} file of a whole slide, which fedgen does not read",
        f"save tiles of it as PNG (with OpenSlide or QuPath) {_BY_PERSON}",
    )


def require_known_suffix(name: str) -> None:
    """Slides and raw photos are TIFFs whose first page is not the picture, so the suffix must decide."""
    if not (suffix := _SUFFIX.search(name)) or suffix["read"]:
        return
    if problem := needs_cutting(name):
        raise problem
    if suffix["other"]:
        raise Unreadable(
            f"is a .{suffix['other'].lower()} file, which fedgen does not read", "convert it to PNG"
        )


def unidentified(content: bytes) -> Unreadable:
    if not content:
        return Unreadable("is empty")
    if _MAGIC.match(content):
        return Unreadable("is damaged, or a rare variant of its format", "replace it or save it as PNG")
    return Unreadable(f"is not a {_IN_WORDS} image", "convert or remove it")
