"""Encoding many images: each only once, and each independently of the others."""

import hashlib
import random
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from fedgen.data.spool import Array
from fedgen.encoders.cache import FeatureCache, opened, users_file
from fedgen.encoders.model import Encoder
from fedgen.progress import Progress, Step

_BATCH = {"cpu": 8, "cuda": 64}
_SECONDS_BETWEEN_SAVES = 1.0


def precision_on(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has it. Where it is emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def _keys(encoder: Encoder, images: Array, device: torch.device, precision: torch.dtype) -> list[bytes]:
    facts = [
        encoder.weights.digest,
        encoder.resolution,
        encoder.width,
        encoder.layers,
        device.type,
        precision,
        images.shape[1:],
    ]
    setting = repr(facts).encode()
    return [hashlib.sha256(setting + image.tobytes()).digest() for image in images]


def forget(encoder: Encoder, images: Array, device: torch.device, progress: Progress) -> None:
    """Erase these images' features from the user's cache."""
    if users_file().exists():
        with closing(FeatureCache(users_file(), progress)) as cache:
            cache.delete(_keys(encoder, images, device, precision_on(device)))


@torch.inference_mode()
def features(
    encoder: Encoder,
    images: Array,
    device: torch.device,
    progress: Progress,
    task: str = "Encoding images",
    precision: torch.dtype | None = None,
) -> NDArray[np.float16]:
    """N×H×W×C to N×`encoder.width`, by default computed in the device's fastest precision.

    How a row is rounded can depend on its position and on the size of its batch. So all batches have one
    size, and an image's hash fixes its position: one more record changes no other record's features.
    """
    precision = precision or precision_on(device)
    keys = _keys(encoder, images, device, precision)
    rows = np.zeros((len(images), encoder.width), np.float16)
    row_of = {key: at for at, key in enumerate(keys)}

    with opened(progress) as cache:

        def recall(key: bytes) -> bool:
            if (value := cache.get(key)) is not None:
                rows[row_of[key]] = np.frombuffer(value, np.float16)
            return value is not None

        missing = [key for key in row_of if not recall(key)]
        queues: list[list[bytes]] = [[] for _ in range(_BATCH[device.type])]
        # In a random order, so that processes that want the same images share the work.
        for key in random.Random().sample(missing, len(missing)):
            queues[key[0] % len(queues)].append(key)

        def waiting(queue: list[bytes]) -> Iterator[bytes]:
            while queue:
                if not recall(key := queue.pop()):
                    yield key

        unsaved = {}
        saved_at = time.monotonic()
        batches = max(map(len, queues))
        while any(queues):
            progress(Step(task, batches - max(map(len, queues)), batches))
            batch = {at: key for at, queue in enumerate(queues) for key in islice(waiting(queue), 1)}
            pixels = np.zeros((len(queues), *images.shape[1:]), np.uint8)
            pixels[list(batch)] = images[[row_of[key] for key in batch.values()]]
            inputs = torch.from_numpy(pixels).to(device).permute(0, 3, 1, 2) / 255
            found = encoder.to(device)(inputs, precision).half().nan_to_num().cpu().numpy()
            for at, key in batch.items():
                rows[row_of[key]] = found[at]
                unsaved[key] = found[at].tobytes()
            if time.monotonic() > saved_at + _SECONDS_BETWEEN_SAVES or not any(queues):
                cache.put(unsaved)
                unsaved = {}
                saved_at = time.monotonic()
    if missing:
        progress(Step(task, batches, batches))
    return rows[[row_of[key] for key in keys]]
