"""Images a second through the default encoder: plain transformers in float32, fedgen, and fedgen's cache.

python experiments/encoding.py [--images 2000] [--rounds 3] [--device cpu]

The contenders take turns, as a shared machine's speed drifts. Each figure is the median of the rounds.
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
from fedgen.config.codec import DEFAULT_ENCODER, ITS_RESOLUTION, CodecMethod
from fedgen.devices import keep_freed_memory
from fedgen.encoders.features import features, precision_on
from fedgen.encoders.opening import open_encoder
from fedgen.progress import silent

# Its speed does not depend on the number of images, where fedgen's last batches are partly empty.
PLAIN_IMAGES = 160


@torch.inference_mode()
def plain(model: nn.Module, device: torch.device, batch: int, images: NDArray[np.uint8]) -> None:
    for part in torch.from_numpy(images).split(batch):
        pixels = part.to(device).permute(0, 3, 1, 2) / 255
        pixels = nn.functional.interpolate(pixels, ITS_RESOLUTION, mode="bicubic", antialias=True)
        model(pixel_values=(pixels - 0.45) / 0.225).pooler_output.cpu()


def speed(encode: Callable[[NDArray[np.uint8]], object], images: NDArray[np.uint8]) -> float:
    encode(255 - images[:8])
    start = time.perf_counter()
    encode(images)
    return len(images) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    images = np.random.default_rng(0).integers(0, 256, (options.images, 128, 128, 3), dtype=np.uint8)
    device, encoder = options.device, open_encoder(CodecMethod(), DEFAULT_ENCODER)
    model = AutoModel.from_pretrained(
        pretrained.model_folder(DEFAULT_ENCODER, "encoder", ["config.json"])
    ).to(device)
    print(f"{torch.get_num_threads()} threads on {device}; fedgen uses {precision_on(device)}")

    keep_freed_memory()  # This tunes the whole process's allocator, so plain transformers gains from it too.
    rounds = []
    for _ in range(options.rounds):
        speeds = {
            f"transformers, batches of {batch}": speed(
                partial(plain, model, device, batch), images[:PLAIN_IMAGES]
            )
            for batch in (8, 32)
        }
        with tempfile.TemporaryDirectory() as cache:
            os.environ["FEDGEN_CACHE"] = cache
            for name in ("fedgen", "fedgen, cached"):
                speeds[name] = speed(lambda some: features(encoder, some, device, silent), images)
        rounds.append(speeds)
    medians = {name: statistics.median(speeds[name] for speeds in rounds) for name in rounds[0]}
    best = max(found for name, found in medians.items() if name.startswith("transformers"))
    for name, found in medians.items():
        print(f"{name:30} {found:9.1f} images/s {found / best:8.2f}×")


if __name__ == "__main__":
    main()
