import re
import struct
from contextlib import contextmanager

import numpy as np
import pytest

from fedgen.config.data import DataSettings
from fedgen.data.sources import load
from fedgen.errors import FedgenError
from fedgen.progress import silent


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


@contextmanager
def refused(pattern):
    """Expect an error of one sentence that has a cause and a remedy."""
    with pytest.raises(FedgenError, match=pattern) as caught:
        yield
    message = str(caught.value)
    assert re.fullmatch(r"[^\n]+; [^\n]+[.?]", message)
    assert not re.search(r"[.?!] [A-Z]", message)
