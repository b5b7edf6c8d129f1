"""The peak memory of each command that reads images, on JPEG files of 168×168 pixels in a zip.

    python experiments/memory.py --images 150000

The encoder is a tiny ViT with random weights. `run` fills an empty cache of features, and the other commands
read it. The working folder needs about 90 KB of free disk for each image.
"""

import argparse
import io
import multiprocessing
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

SIDE = 168
CLASSES = 10


def write_images(path: Path, count: int) -> None:
    """Each is a mosaic of 7×7 tiles: its class's, and noise."""
    random = np.random.default_rng(0)
    patterns = random.integers(0, 128, (CLASSES, 7, 7, 3), np.uint8)
    with zipfile.ZipFile(path, "w") as archive:
        for index in range(count):
            label = index % CLASSES
            tiles = patterns[label] + random.integers(0, 128, (7, 7, 3), np.uint8)
            content = io.BytesIO()
            Image.fromarray(tiles).resize((SIDE, SIDE), Image.Resampling.NEAREST).save(content, "JPEG")
            archive.writestr(f"class-{label}/{index}.jpg", content.getvalue())


def write_encoder(folder: Path) -> None:
    from transformers import Dinov2Config, Dinov2Model

    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    Dinov2Model(Dinov2Config(image_size=32, patch_size=16, **shape)).save_pretrained(folder)


def measure(root: Path, command: str, *words: str) -> str:
    """A row of the table."""
    folders = {"FEDGEN_CACHE": str(root / "cache"), "FEDGEN_STATE": str(root / "state")}
    arguments = [sys.executable, "-m", "fedgen", command, *words]
    with (log := root / "log").open("w") as file:
        process = subprocess.Popen(arguments, cwd=root, env=os.environ | folders, stdout=file, stderr=file)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"fedgen {command} failed:\n{log.read_text()}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"| `{command}` | {peak / 1e9:.2f} GB | {usage.ru_utime + usage.ru_stime:.0f} s |"


def main(root: Path, count: int) -> None:
    write_images(root / "images.zip", count)
    # A command's peak would count this process's memory, so torch stays out of it.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(write_encoder, [root / "encoder"])
    classes = ",".join(f"class-{label}" for label in range(CLASSES))
    model = "codec.model=./encoder"
    job = ["codec.kind=encoder", model, f"data.classes={classes}", f"data.size={SIDE}", "data.channels=3"]
    measure(root, "provision", "kits", *job, "--host", "127.0.0.1", "--port", "8443", "--sites", "a,b")
    site = ["kits/sites/a", model, "--max-epsilon", "10", "--release-to", "a.safetensors"]
    print("| Command | Peak memory | CPU time |\n|---|--:|--:|")
    for words in (
        ["run", *job, "data.source=images.zip", "--out", "run"],
        ["predict", "run", "images.zip", "--out", "predictions.csv"],
        ["evaluate", "run", "images.zip"],
        ["adapt", "run", "--data", "images.zip", "--out", "own.safetensors"],
        ["client", *site, "--data", "images.zip"],  # last, as it erases its images' features from the cache
    ):
        print(measure(root, *words), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--images", type=int, default=15_000)
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        main(Path(folder), parser.parse_args().images)
