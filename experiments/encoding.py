"""Images a second through an encoder: plain transformers in float32, fedgen, and fedgen's cache.

python experiments/encoding.py [--model FOLDER] [--device cpu] [--rounds 3]

The contenders take turns, as a shared machine's speed drifts. Each figure is the median of the rounds. With
one thread, it is per second of CPU time. Set-up is what fedgen spends once in a process, before any image.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from transformers import AutoModel

from fedgen import pretrained
from fedgen.config.codec import DEFAULT_ENCODER, CodecMethod
from fedgen.devices import keep_freed_memory
from fedgen.encoders.features import features
from fedgen.encoders.opening import open_encoder
from fedgen.encoders.runtime import precision_on
from fedgen.progress import Notice, Step

Images = NDArray[np.uint8]
PLAIN_BATCHES = {"cpu": (8, 32), "cuda": (64, 256)}


def pictures(count: int) -> Images:
    """New ones each time, so that none is in the cache: mosaics of 2 to 16 tiles along a side."""
    random = np.random.default_rng()
    tiles = (random.integers(0, 256, (2**k, 2**k, 3), np.uint8) for k in random.integers(1, 5, count))
    return np.stack([one.repeat(128 // len(one), 0).repeat(128 // len(one), 1) for one in tiles])


@torch.inference_mode()
def plain(model: nn.Module, resolution: int, batch: int, images: Images) -> None:
    for part in torch.from_numpy(images).split(batch):
        pixels = part.to(model.device).permute(0, 3, 1, 2) / 255
        pixels = nn.functional.interpolate(pixels, resolution, mode="bicubic", antialias=True)
        model(pixel_values=(pixels - 0.45) / 0.225).last_hidden_state[:, 0].cpu()


def print_notice(event: Step | Notice) -> None:
    if isinstance(event, Notice):
        print(event.text)


def speed(encode: Callable[[Images], object], images: Images, clock: Callable[[], float]) -> float:
    start = clock()
    encode(images)
    return len(images) / (clock() - start)


def turn(device: torch.device, precision: torch.dtype, threads: int) -> int:
    """The images of fedgen's turn. Where it uses batches it needs many, as its last ones are partly empty."""
    if device.type == "cuda":
        return 8192
    return 32 * threads if precision == torch.int8 else 512 * min(threads, 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_ENCODER)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    device = options.device
    encoder = open_encoder(CodecMethod(), options.model)
    model = AutoModel.from_pretrained(pretrained.model_folder(options.model, "encoder", ["config.json"]))
    model = getattr(model, "vision_model", model).to(device)
    fedgen = partial(features, encoder, device=device, progress=print_notice)
    keep_freed_memory()  # This tunes the whole process's allocator, so plain transformers gains from it too.

    start = time.perf_counter()
    fedgen(pictures(1))
    precision = precision_on(device, encoder)
    print(f"{device} in {precision}; set-up takes {time.perf_counter() - start:.1f} s")

    batches = PLAIN_BATCHES[device.type]
    every = torch.get_num_threads()
    for threads in sorted({1, every}) if device.type == "cpu" else [every]:
        torch.set_num_threads(threads)
        clock = time.process_time if threads == 1 and device.type == "cpu" else time.perf_counter
        contenders = {
            f"transformers, batches of {batch}": (partial(plain, model, encoder.resolution, batch), 2 * batch)
            for batch in batches[: 1 if threads == 1 else None]
        }
        contenders["fedgen"] = (fedgen, turn(device, precision, threads))
        speeds: dict[str, list[float]] = {name: [] for name in contenders}
        for encode, count in contenders.values():
            encode(pictures(min(count, 8 * threads if device.type == "cpu" else 256)))
        for _ in range(options.rounds):
            for name, (encode, count) in contenders.items():
                images = pictures(count)
                speeds[name].append(speed(encode, images, clock))
        medians = {name: statistics.median(found) for name, found in speeds.items()}
        best = max(found for name, found in medians.items() if name != "fedgen")
        for name, found in medians.items():
            print(f"{threads:3} threads  {name:30} {found:9.1f} images/s {found / best:6.2f}×")
    print(f"from the cache: {speed(fedgen, images, clock):.0f} images/s")

    os.environ["FEDGEN_FEATURE_CACHE_MB"] = "0"
    images = images[:16]
    found = fedgen(images)
    same = np.array_equal(fedgen(images[:0:-1]), found[:0:-1]) and np.array_equal(
        fedgen(images[:1]), found[:1]
    )
    print(f"alone and in another order, features are {'the same' if same else 'NOT the same'}, bit for bit")
    rounded, exact = (torch.tensor(one).float() for one in (found, fedgen(images, precision=torch.float32)))
    cosines = torch.cosine_similarity(rounded - exact.mean(0), exact - exact.mean(0))
    print(f"cosine to float32, less the mean feature: {cosines.mean():.4f}, at least {cosines.min():.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FEDGEN_CACHE"] = cache
        main()
