"""Encoding many images: each only once, and each independently of the others."""

import hashlib
import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import zip_longest

import numpy as np
import torch
from numpy.typing import NDArray

from fedgen.data.spool import Array
from fedgen.encoders.cache import FeatureCache, opened, users_file
from fedgen.encoders.model import Encoder
from fedgen.encoders.runtime import Runtime, precision_on, runtime, setting
from fedgen.progress import Progress, Step
from fedgen.threads import at_most_threads

_SECONDS_BETWEEN_SAVES = 1.0

# The row of the image that has each position. Other positions are blank.
Batch = dict[int, int]
# Features, by their image's row.
Found = dict[int, NDArray[np.float16]]


def _keys(encoder: Encoder, images: Array, device: torch.device, precision: torch.dtype) -> list[bytes]:
    prefix = setting(encoder, images.shape[1:], device, precision).encode()
    return [hashlib.sha256(prefix + image.tobytes()).digest() for image in images]


def forget(encoder: Encoder, images: Array, device: torch.device, progress: Progress) -> None:
    """Erase these images' features from the user's cache."""
    if users_file().exists():
        with closing(FeatureCache(users_file(), progress)) as cache:
            cache.delete(_keys(encoder, images, device, precision_on(device, encoder)))


def features(
    encoder: Encoder,
    images: Array,
    device: torch.device,
    progress: Progress,
    task: str = "Encoding images",
    precision: torch.dtype | None = None,
) -> NDArray[np.float16]:
    """N×H×W×C to N×`encoder.width`, by default computed in the device's fastest precision."""
    precision = precision or precision_on(device, encoder)
    keys = _keys(encoder, images, device, precision)
    rows = np.zeros((len(images), encoder.width), np.float16)
    row_of = {key: row for row, key in enumerate(keys)}
    waiting = set(row_of.values())

    with opened(progress) as cache:

        def is_missing(row: int) -> bool:
            if (value := cache.get(keys[row])) is not None:
                rows[row] = np.frombuffer(value, np.float16)
                waiting.remove(row)
            return value is None

        if missing := {row: key for key, row in row_of.items() if is_missing(row)}:
            progress(Step(task, 0, len(missing)))
            runner = runtime(encoder, images.shape[1:], device, precision, progress)
            unsaved = {}
            saved_at = time.monotonic()
            for found in _encoded(runner, images, _batches(missing, runner.batch, is_missing)):
                for row, values in found.items():
                    rows[row] = values
                    unsaved[keys[row]] = values.tobytes()
                    waiting.remove(row)
                if time.monotonic() > saved_at + _SECONDS_BETWEEN_SAVES:
                    cache.put(unsaved)
                    unsaved = {}
                    saved_at = time.monotonic()
                if waiting:
                    progress(Step(task, len(missing) - len(waiting), len(missing)))
            cache.put(unsaved)
            progress(Step(task, len(missing), len(missing)))
    return rows[[row_of[key] for key in keys]]


def _batches(keys: dict[int, bytes], size: int, is_missing: Callable[[int], bool]) -> Iterator[Batch]:
    """How an image is rounded can depend on its position and on the size of its batch.

    So all batches have one size, and an image's hash fixes its position: one more record changes no other
    record's features.
    """
    queues: list[list[int]] = [[] for _ in range(size)]
    # In a random order, and looked up again when due, so that processes that want the same images share them.
    for row in random.Random().sample(list(keys), len(keys)):
        queues[keys[row][0] % size].append(row)
    for due in zip_longest(*(filter(is_missing, queue) for queue in queues)):
        yield {position: row for position, row in enumerate(due) if row is not None}


def _encoded(runner: Runtime, images: Array, batches: Iterable[Batch]) -> Iterator[Found]:
    """The runner works on while the caller reads images and saves features."""

    def encode(batch: Batch, pixels: NDArray[np.uint8]) -> Found:
        found = torch.from_numpy(runner.encode(pixels)).half().nan_to_num().numpy()
        return {row: found[position] for position, row in batch.items()}

    started: deque[Future[Found]] = deque()
    cores = torch.get_num_threads()
    workers = cores if runner.is_serial else 1
    # A new thread takes up torch's limit when it first asks for it.
    with (
        at_most_threads(cores // workers),
        ThreadPoolExecutor(workers, initializer=torch.get_num_threads) as pool,
    ):
        for batch in batches:
            pixels = np.zeros((runner.batch, *images.shape[1:]), np.uint8)
            pixels[list(batch)] = images[list(batch.values())]
            started.append(pool.submit(encode, batch, pixels))
            if len(started) > 2 * workers:
                yield started.popleft().result()
        yield from (future.result() for future in started)
