"""How long folders of images take to load, and how much memory that needs.

    python experiments/loading.py

Each folder is written once and then loaded in fresh processes, so its files are in the system's cache.
"""

import math
import multiprocessing
import resource
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedgen.config.data import DataSettings
from fedgen.data import sources
from fedgen.data.images import to_picture

REPEATS = 3


def write_folder(folder: Path, count: int, suffix: str, size: tuple[int, int] | None = None) -> Path:
    """Class folders of the demo's images. Enlarged to `size`, they gain colour and grain like a photo."""
    demo = sources.load(DataSettings(), 0).train
    for label in range(len(demo.classes)):
        (folder / str(label)).mkdir(parents=True)
    grain = size and Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    for index in range(count):
        picture = to_picture(demo.images[index % len(demo)])
        if grain:
            picture = Image.blend(picture.resize(grain.size).convert("RGB"), grain, 0.1)
        picture.save(folder / str(demo.labels[index % len(demo)]) / f"{index}{suffix}")
    return folder


def peak_megabytes() -> float:
    """Linux's `ru_maxrss` starts from the parent's peak, so its own count is read where there is one."""
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def load_once(settings: DataSettings) -> tuple[float, float, float]:
    """Seconds, then the megabytes of the images and those by which the process grew at its peak."""
    before, start = peak_megabytes(), time.perf_counter()
    images = sources.load(settings, 0).train.images
    return time.perf_counter() - start, math.prod(images.shape) / 1e6, peak_megabytes() - before


def measure(title: str, source: Path | str, **settings: Any) -> None:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        runs = pool.map(load_once, [DataSettings(source=str(source), holdout=0, **settings)] * REPEATS)
        seconds, result, peak = (statistics.median(column) for column in zip(*runs, strict=True))
    print(f"| {title} | {seconds:.2f} s | {result:.0f} MB | {peak:.0f} MB |", flush=True)


def main(root: Path) -> None:
    print("| Source | Time | Images in memory | Peak memory added |\n|---|---|---|---|")
    measure("6,000 PNGs of 28×28", write_folder(root / "few", 6_000, ".png"))
    many = write_folder(root / "many", 60_000, ".png")
    measure("60,000 PNGs of 28×28", many)
    measure("the same, with size and channels stated", many, size=28, channels=1)
    measure("60,000 PNGs of 28×28 in a zip", shutil.make_archive(str(many), "zip", many))
    for folder in root / "few", many:
        rows = [f"{path.relative_to(folder)},{path.parent.name}\n" for path in sorted(folder.glob("*/*"))]
        (folder / "labels.csv").write_text("".join(["file,label\n", *rows]))
        measure(f"a table of {len(rows):,} of them", folder / "labels.csv")
    measure("the demo", "demo")
    photos = write_folder(root / "photos", 100, ".jpg", (3000, 4000))
    measure("100 JPEGs of 3000×4000 (3,600 MB of pixels), read at 96×128", photos)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
