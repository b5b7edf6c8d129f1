"""How the time of a default run grows with the number of classes and of sites, once its features are cached.

    python experiments/many.py

The images are made up: each class is a random pattern under noise. The encoder is untrained, and has as many
features as the default one.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

IMAGES = 50_000
SIDE = 32
# The classes and the sites of each run.
SIZES = ((10, 10), (100, 10), (1000, 10), (10, 100), (10, 1000))


def write_encoder(folder: Path) -> None:
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[384], depths=[1], layer_type="basic")
    transformers.ResNetModel(config).save_pretrained(folder)


def write_images(path: Path, classes: int) -> None:
    chance = np.random.default_rng(0)
    labels = np.arange(IMAGES) % classes
    patterns = chance.integers(0, 160, (classes, 2, 2, 3)) + chance.integers(0, 64, (classes, 1, 1, 3))
    images = patterns.astype(np.uint8).repeat(SIDE // 2, 1).repeat(SIDE // 2, 2)[labels]
    np.savez(path, images=images + chance.integers(0, 32, images.shape, np.uint8), labels=labels)


def seconds(out: Path, *settings: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "fedgen", "run", *settings, "--out", str(out)]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def main(root: Path) -> None:
    os.environ["FEDGEN_CACHE"] = str(root / "cache")
    write_encoder(root / "encoder")
    print("| Classes | Sites | Seconds | Accuracy |\n|--:|--:|--:|--:|")
    for classes, sites in SIZES:
        source = root / f"{classes}.npz"
        data = [f"data.source={source}", "codec.kind=encoder", f"codec.model={root / 'encoder'}"]
        data.append(f"codec.resolution={SIDE // 2}")
        if not source.exists():
            write_images(source, classes)
            seconds(root / f"{classes}-encoded", *data, "strategy=statistics", "partition.clients=1")
        out = root / f"{classes}-{sites}"
        taken = seconds(out, *data, f"partition.clients={sites}")
        accuracy = json.loads((out / "result.json").read_text())["accuracy"]
        print(f"| {classes:,} | {sites:,} | {taken:.0f} | {accuracy:.1%} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
