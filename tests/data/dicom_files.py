"""DICOM files for tests."""

import io
import struct
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate


def item(**tags):
    dataset = pydicom.Dataset()
    for name, value in tags.items():
        setattr(dataset, name, value)
    return dataset


def dicom_bytes(pixels, patient_id="P1", syntax=uid.ExplicitVRLittleEndian, frames=None, **tags):
    """`pixels` is H×W, H×W×3, N×H×W or N×H×W×3, or None for an object without an image.

    `frames` holds each frame's code for a compressed `syntax`. A tag given as None is left out.
    """
    stated = {"SOPClassUID": uid.SecondaryCaptureImageStorage, "SOPInstanceUID": "1.2.3"}
    if pixels is not None:
        colour = pixels.ndim > 2 and pixels.shape[-1] == 3
        *count, rows, columns = pixels.shape[:-1] if colour else pixels.shape
        stored = pixels.astype(pixels.dtype.newbyteorder("<" if syntax.is_little_endian else ">"))
        stated |= {
            "Rows": rows,
            "Columns": columns,
            "NumberOfFrames": count[0] if count else None,
            "SamplesPerPixel": 3 if colour else 1,
            "PlanarConfiguration": 0 if colour else None,
            "PhotometricInterpretation": "RGB" if colour else "MONOCHROME2",
            "BitsAllocated": 8 * pixels.itemsize,
            "BitsStored": 8 * pixels.itemsize,
            "HighBit": tags.get("BitsStored", 8 * pixels.itemsize) - 1,
            "PixelRepresentation": int(pixels.dtype.kind == "i"),
            "PixelData": encapsulate(frames) if frames else stored.tobytes(),
        }
    stated |= {"PatientID": patient_id, **tags}
    dataset = item(**{name: value for name, value in stated.items() if value is not None})
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    pydicom.dcmwrite(buffer := io.BytesIO(), dataset, enforce_file_format=True)
    return buffer.getvalue()


def write_dicom(path, pixels, patient_id="P1", **tags):
    """Takes what `dicom_bytes` takes, and makes the folders above `path`."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(dicom_bytes(None if pixels is None else np.asarray(pixels), patient_id, **tags))
    return path


def run_lengths(pixels):
    """One RLE frame of a small grey image: a literal run for each row of each byte plane."""
    planes = [(pixels >> shift).astype(np.uint8) for shift in range(8 * pixels.itemsize - 8, -1, -8)]
    segments = [b"".join(bytes([len(row) - 1]) + row.tobytes() for row in plane) for plane in planes]
    offsets = [64 + len(segments[0]) * index for index in range(len(segments))]
    return struct.pack("<16I", len(segments), *offsets, *[0] * (15 - len(offsets))) + b"".join(segments)


def lossless_jpeg(pixels):
    """Predicts each grey value from the left, and gives every size of difference a code of five bits."""
    depth, (height, width), values = 8 * pixels.itemsize, pixels.shape, pixels.astype(int)
    predicted = np.roll(values, 1, axis=1)
    predicted[:, 0] = [2 ** (depth - 1), *values[:-1, 0]]
    bits = ""
    for difference in ((values - predicted + 2**15) % 2**16 - 2**15).ravel().tolist():
        size = abs(difference).bit_length()
        rest = difference if difference > 0 else difference + 2**size - 1
        bits += f"{size:05b}" + (f"{rest:0{size}b}" if 0 < size < 16 else "")
    bits += "1" * (-len(bits) % 8)
    segments = {
        0xC3: struct.pack(">B2H4B", depth, height, width, 1, 1, 0x11, 0),
        0xC4: bytes([0, 0, 0, 0, 0, 17, *[0] * 11, *range(17)]),
        0xDA: bytes([1, 1, 0, 1, 0, 0]),
    }
    head = b"".join(struct.pack(">2BH", 0xFF, kind, len(body) + 2) + body for kind, body in segments.items())
    scan = int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
    return b"\xff\xd8" + head + scan + b"\xff\xd9"
