import io
import re
import struct
import tracemalloc
import zlib
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from fedgen.config.data import DataSettings
from fedgen.data.sources import inspect, load, read_unlabelled
from fedgen.errors import FedgenError
from fedgen.progress import Notice, silent


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def idx_bytes(array):
    array = np.asarray(array, np.uint8)
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def saved(path, **arrays):
    np.savez(path, **arrays)
    return path


def labelled(path, labels, size=(8, 8), **arrays):
    return saved(path, images=pixels(len(labels), *size), labels=labels, **arrays)


def loaded(source, seed=0, progress=silent, **settings):
    return load(DataSettings(source=str(source), **settings), seed, progress)


def inspected(source, progress=silent, **settings):
    return inspect(DataSettings(source=source, **settings), progress)


def unlabelled(source, progress=silent, **settings):
    images, request = read_unlabelled(DataSettings(source=source, **settings), progress)
    return SimpleNamespace(images=images.images[:], files=images.files, skipped=tuple(request.skipped))


class Heard:
    """A progress callback that keeps the notices."""

    text = ""

    def __call__(self, event):
        if isinstance(event, Notice):
            self.text += f"{event.text}\n"


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer, format, **options)
    return buffer.getvalue()


def plain(level, *shape):
    """A PNG of one grey level, by which a test can tell it after loading."""
    return encoded(np.full(shape or (4, 4), level, np.uint8))


def levels(images):
    return images.images[:, 0, 0, 0].tolist()


def written(folder, files):
    """`files` maps names to contents, or lists names that get the levels 0, 1, ..."""
    contents = files if isinstance(files, dict) else {name: plain(level) for level, name in enumerate(files)}
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(rows, width, depth, colour_type, extra=b""):
    """A PNG of a kind that Pillow cannot write, from the bytes of its rows."""
    header = struct.pack(">2I5B", width, len(rows), depth, colour_type, 0, 0, 0)
    body = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + extra + chunk(b"IDAT", body) + chunk(b"IEND", b"")


def with_peak_memory(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@contextmanager
def refused(pattern):
    """Expect an error of one sentence that has a cause and a remedy."""
    with pytest.raises(FedgenError, match=pattern) as caught:
        yield
    message = str(caught.value)
    assert re.fullmatch(r"[^\n]+; [^\n]+[.?]", message)
    assert not re.search(r"[.?!] [A-Z]", message)
