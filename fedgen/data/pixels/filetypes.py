"""Which files are images, and which of those fedgen decodes."""

import re
from collections.abc import Callable

from fedgen.data.faults import AS_ARRAYS, Unreadable

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM")
HEAD_BYTES = 132
_KINDS = {
    "read": "png|apng|jpg|jpeg|jpe|jfif|tif|tiff|bmp|webp|gif|pgm|ppm|pbm|pnm",
    "dicom": "dcm|dicom|dic|ima",
    "volume": r"nii|nii\.gz|nrrd|nhdr|mha|mhd",
    "slide": "svs|ndpi|mrxs|scn",
    "other": "heic|heif|avif|jxl|jp2|j2k|psd|tga|exr|svg|dng|cr2|cr3|nef|arw|czi|nd2|npy",
}
SUFFIX = rf"\.(?:{'|'.join(f'(?P<{kind}>{suffixes})' for kind, suffixes in _KINDS.items())})"
_SUFFIX = re.compile(rf"{SUFFIX}\s*\Z", re.IGNORECASE)
_ANY_SUFFIX = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,9}\Z")
_MAGIC = re.compile(rb"\x89PNG|\xff\xd8\xff|II[*+]\0|MM\0[*+]|BM.{4}\0{4}|RIFF.{4}WEBP|GIF8[79]a", re.DOTALL)
# Old DICOM files have no preamble, and start with one of their first tags.
_DICOM_MAGIC = re.compile(rb".{128}DICM|\x02\0\0\0UL|\x08\0[\0\x05\x08\x16]\0(?:UL|CS|UI|.\0\0\0)", re.DOTALL)
_BY_PERSON = f"in CLASS/PERSON/ folders and set data.group=2, or {AS_ARRAYS}"
_CONTAINERS = {
    r"\.(h5|hdf5?|he5)(\.gz)?$": "an HDF5 file, which fedgen does not read; open it with h5py",
    r"\.mat$": "a MATLAB .mat file, which fedgen does not read; open it with scipy.io.loadmat",
    r"\.(pkl|pickle|p|pt|pth)(\.gz)?$|(^|/)(data_batch_\d|cifar-100-python/train)$": (
        "a pickle, which can run code; fetch CIFAR's binary version if it is that, or else load it yourself"
    ),
}


def has_suffix(name: str) -> bool:
    return bool(_ANY_SUFFIX.search(name.rstrip()))


def stem(name: str) -> str:
    """The name without an image's suffix."""
    return _SUFFIX.sub("", name)


def is_image_name(name: str) -> bool:
    return bool(_SUFFIX.search(name))


def is_image(name: str, head: Callable[[], bytes]) -> bool:
    """Whether a file is meant as an image, readable or not. Without a suffix, its first bytes tell."""
    return is_image_name(name) if has_suffix(name) else bool(_MAGIC.match(start := head()) or is_dicom(start))


def may_be_dicom(name: str) -> bool:
    suffix = _SUFFIX.search(name)
    return suffix is None or suffix.lastgroup == "dicom"


def is_dicom(content: bytes) -> bool:
    return bool(_DICOM_MAGIC.match(content))


def unsupported(name: str) -> Unreadable | None:
    """Slides and raw photos are TIFFs whose first page is not the picture, so the suffix must decide."""
    if not (suffix := _SUFFIX.search(name)):
        words = (text for pattern, text in _CONTAINERS.items() if re.search(pattern, name, re.IGNORECASE))
        cause, _, remedy = next(words, "").partition("; ")
        return Unreadable(f"is {cause}", f"{remedy}, and {AS_ARRAYS}") if cause else None
    if suffix["read"] or suffix["dicom"]:
        return None
    kind = suffix[0].strip().lower()
    if suffix["slide"]:
        return whole_slide(kind)
    if suffix["volume"]:
        cause = f"is a {'NIfTI' if 'nii' in kind else kind} file, a volume that fedgen does not read"
        return Unreadable(cause, f"save its slices as PNG (with nibabel or SimpleITK) {_BY_PERSON}")
    cause = f"is a {kind} file{' (HEIC)' if 'hei' in kind else ''}, which fedgen does not read"
    return Unreadable(cause, f"convert it to PNG, or {AS_ARRAYS}")


def whole_slide(kind: str) -> Unreadable:
    cause = f"is a {kind} file of a whole slide, which fedgen does not read"
    return Unreadable(cause, f"save tiles of it as PNG (with OpenSlide or QuPath) {_BY_PERSON}")


def unidentified(content: bytes) -> Unreadable:
    if not content:
        return Unreadable("is empty")
    if _MAGIC.match(content):
        return Unreadable("is damaged, or a rare variant of its format", "replace it or save it as PNG")
    return Unreadable("is not a PNG, JPEG, TIFF, BMP, WebP, GIF, Netpbm or DICOM image", "convert it")
