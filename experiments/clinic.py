"""Calibration, unfamiliar images and a mislabelled site, on the test images of the data sets in runs/data.

python experiments/clinic.py calibration [--seeds 3]
python experiments/clinic.py mislabelled [--seeds 3]
"""

import tempfile
import warnings
from functools import cache

import numpy as np
import typer

import fedgen
from fedgen.config.data import DataSettings
from fedgen.data import sources
from fedgen.data.images import ImageSet, resized

app = typer.Typer()
BLOOD, BRAIN = "runs/data/blood-cells.zip", "runs/data/brain-mri.zip"
STYLED = tuple(f"runs/data/{style}.npz" for style in ("photo", "edges", "negative", "poster"))
PAIR = "a 90:10 pair"
# The data, its number of even sites, the codec, and the other data set.
CASES = [
    (BLOOD, 10, "encoder", BRAIN),
    (BRAIN, 3, "encoder", BLOOD),
    (STYLED, 0, "encoder", BLOOD),
    (PAIR, 4, "dct", "runs/data/mnist.npz"),
    (BLOOD, 10, "dct", BRAIN),
    (BRAIN, 3, "dct", BLOOD),
    (STYLED, 0, "dct", BLOOD),
]
OTHER_IMAGES = 300


def pair(images: ImageSet) -> ImageSet:
    """T-shirts, and a ninth as many shirts."""
    common, rare = (np.flatnonzero(images.labels == label) for label in (0, 6))
    chosen = images.subset(np.concatenate([common, rare[: len(common) // 9]]))
    return ImageSet(chosen.images, (chosen.labels == 6).astype(np.int64), ("T-shirt", "shirt"))


@cache
def loaded(source: str | tuple[str, ...]) -> sources.Data:
    if source == PAIR:
        whole = loaded("fashion-mnist")
        return sources.Data(pair(whole.train), pair(whole.test), (), "test")
    return sources.load(
        DataSettings(source=source) if isinstance(source, str) else DataSettings(sites=source), 0
    )


def arrays(images: ImageSet) -> tuple[np.ndarray, np.ndarray]:
    return np.asarray(images.images[:]), images.labels


def like(model: ImageSet, images: ImageSet) -> np.ndarray:
    chosen = np.random.default_rng(0).permutation(len(images))[:OTHER_IMAGES]
    pixels = np.asarray(resized(images.subset(chosen).images, model.size)[:])
    return np.broadcast_to(pixels, (*pixels.shape[:3], 3)) if model.channels > images.channels else pixels


def summary(values: list[list[float]]) -> str:
    return " | ".join(
        f"{np.mean(one):.3f} ± {np.std(one, ddof=min(1, len(one) - 1)):.3f}"
        for one in zip(*values, strict=True)
    )


@app.command()
def calibration(seeds: int = 3, codec: str = "") -> None:
    print("Data | Codec | ε | Calibration error | Unfamiliar: test, worst site, other data")
    for source, sites, kind, other in (case for case in CASES if codec in ("", case[2])):
        data = loaded(source)
        given = {name: arrays(data.train.subset(share)) for name, share in (data.sites or {}).items()}
        dealt = {"partition.scheme": "even", "partition.clients": sites} if sites else {}
        for epsilon in (10, 1):
            found = []
            for seed in range(seeds):
                config = {
                    "codec.kind": kind,
                    "privacy.epsilon": epsilon,
                    "seed": seed,
                    "report.site_scores": False,
                }
                with tempfile.TemporaryDirectory() as out:
                    run = fedgen.run(config | dealt, data=given or arrays(data.train), out=out)
                    scores = fedgen.evaluate(run, arrays(data.test))
                    flags = fedgen.predict(run, arrays(data.test)[0]).unfamiliar if given else None
                    worst = (
                        max((flags[one].mean() for one in data.test_sites.values()), default=0)
                        if given
                        else 0
                    )
                    others = fedgen.predict(run, like(data.test, loaded(other).test)).unfamiliar.mean()
                found.append([scores.calibration_error, scores.unfamiliar / scores.images, worst, others])
            print(source if sites else "styled", kind, epsilon, summary(found), sep=" | ", flush=True)


@app.command()
def mislabelled(seeds: int = 3) -> None:
    """The largest of five sites has a third of the images, and its labels are shifted by one."""
    print("Data | Codec | ε | Accuracy: all sound, outlier dropped, outlier kept | Found")
    for source, kind in ((BLOOD, "encoder"), ("demo", "dct")):
        data = loaded(source)
        for epsilon in (10, 1):
            found = []
            for seed in range(seeds):
                owners = np.random.default_rng(seed).integers(-1, 5, len(data.train)).clip(0)
                sound = {f"site-{at}": arrays(data.train.where(owners == at)) for at in range(5)}
                images, labels = sound["site-0"]
                faulty = sound | {"site-0": (images, (labels + 1) % len(data.train.classes))}
                config = {
                    "codec.kind": kind,
                    "privacy.epsilon": epsilon,
                    "seed": seed,
                    "report.site_scores": False,
                }
                with tempfile.TemporaryDirectory() as out:
                    runs = [
                        fedgen.run(config | more, data=sites, test=arrays(data.test), out=f"{out}/{name}")
                        for name, sites, more in (
                            ("a", sound, {}),
                            ("b", faulty, {}),
                            ("b", faulty, {"server.outliers": "keep"}),
                        )
                    ]
                found.append([*(run.accuracy for run in runs), runs[1].clients[0].status == "outlier"])
            print(source, kind, epsilon, summary(found), sep=" | ", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", fedgen.FedgenWarning)
    app()
