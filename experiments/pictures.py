"""What the decoder's pictures are worth, for finished runs of suites/pictures.yaml.

python experiments/pictures.py controls runs/data/blood-public.npz RUN...
python experiments/pictures.py real RUN...
python experiments/pictures.py filter RUN...
python experiments/pictures.py speed RUN
"""

import time
from pathlib import Path

import numpy as np
import scipy
import torch
import typer

import fedgen
from fedgen import fmf
from fedgen.classifier.training import probabilities
from fedgen.config.data import DataSettings
from fedgen.config.loading import changed
from fedgen.data import sources
from fedgen.data.images import ImageSet
from fedgen.devices import choose_device, keep_freed_memory
from fedgen.progress import silent
from fedgen.runs.aggregate import used_releases
from fedgen.runs.folder import RunFolder, read_run
from fedgen.runs.picture_score import picture_score
from fedgen.strategies.base import ServerWork
from fedgen.strategies.feddiff import synthesise
from fedgen.strategies.feddiff.variant import variant_of

app = typer.Typer()
DEVICE = choose_device("auto")
PLANTED = 0.05
FAILURES = ("noise", "noisy", "blank", "blurred")


def scored(run: RunFolder, images: ImageSet) -> str:
    """The CNN trains for as long as on the run's own pictures."""
    test = sources.load(run.settings.data, run.settings.seed).test
    found = picture_score(images, test, run.settings.seed, DEVICE, examples=run.read_result().pictures.count)
    recalls = ", ".join(f"{one['name']} {one['sensitivity']:.1%}" for one in found["classes"])
    return f"{found['accuracy']:.2%} ({recalls})"


def work_of(run: RunFolder, changes: dict[str, object]) -> ServerWork:
    return ServerWork(changed(run.settings, changes), list(used_releases(run).values()), DEVICE, silent)


@app.command()
def real(runs: list[Path]) -> None:
    """The picture score of the real private images."""
    for run in map(read_run, runs):
        print(run.path.name, "real", scored(run, sources.load(run.settings.data, run.settings.seed).train))


@app.command()
def controls(public: str, runs: list[Path]) -> None:
    """The picture score of the public images, as the federated classifier labels them."""
    images, _ = sources.read_unlabelled(DataSettings(source=public), splits=["train"])
    for run in map(read_run, runs):
        labels = probabilities(fedgen.load(run.path), images.images, DEVICE, silent).argmax(1)
        labelled = ImageSet(images.images, labels, run.settings.job().classes)
        print(run.path.name, "labelled", scored(run, labelled), flush=True)


def spoiled(image: np.ndarray, failure: str, random: np.random.Generator) -> np.ndarray:
    found = {
        "noise": random.uniform(0, 255, image.shape),
        "noisy": image + random.normal(0, 25, image.shape),
        "blank": np.broadcast_to(image.mean((0, 1)), image.shape),
        "blurred": scipy.ndimage.gaussian_filter(image.astype(float), (1.5, 1.5, 0)),
    }
    return found[failure].round().clip(0, 255)


@app.command("filter")
def filtering(runs: list[Path], score: bool = False) -> None:
    """How many planted failures the filter removes. With --score, also what it does to sound pictures."""
    for run in map(read_run, runs):
        work = work_of(run, {"fmf.drop": 0} if score else {"fmf.drop": 0, "sampling.pictures": 2400})
        sound = synthesise(work).images
        variant = variant_of(run.settings.job())
        distances = variant.spectra.scores(work, variant.prior.pooled(work)[0])
        random = np.random.default_rng(run.settings.seed)
        images = np.array(sound.images)
        failures = np.full(len(sound), -1)
        kept = {name: np.ones(len(sound), bool) for name in ("planted", "filtered", "random")}
        for label in np.unique(sound.labels).tolist():
            own = np.flatnonzero(sound.labels == label)
            for row in random.choice(own, round(PLANTED * len(own)), replace=False):
                failures[row] = random.integers(len(FAILURES))
                images[row] = spoiled(images[row], FAILURES[failures[row]], random)
            for name, judged in (("planted", images), ("filtered", sound.images)):
                found = distances(0, label, variant.spectra.planes_of(judged[own]))
                kept[name][own] = fmf.keep(np.asarray(found), run.settings.fmf.drop)
            kept["random"][own] = fmf.keep(random.random(len(own)), run.settings.fmf.drop)
        removed = ~kept.pop("planted")
        each = ", ".join(f"{name} {removed[failures == at].mean():.0%}" for at, name in enumerate(FAILURES))
        print(run.path.name, f"removes {removed[failures >= 0].mean():.1%} ({each})", flush=True)
        for name, chosen in kept.items() if score else ():
            print(run.path.name, name, scored(run, sound.where(chosen)), flush=True)


@app.command()
def speed(run: Path, count: int = 2000) -> None:
    """From latents to pixels, with retrieval."""
    work = work_of(read_run(run), {})
    variant = variant_of(work.settings.job(), work.settings.public.bundle)
    counts, mixtures = variant.prior.pooled(work)
    chance = torch.Generator()
    latents = mixtures(0, 0).sample(count, chance)
    render = variant.decoder.renders(work, counts, mixtures)(0)
    render(latents[:64], chance)
    start = time.perf_counter()
    for part in latents.split(512):
        variant.decoder.codec.decode(render(part, chance))
    print(
        f"{count / (time.perf_counter() - start):.0f} pictures a second on {torch.get_num_threads()} threads"
    )


if __name__ == "__main__":
    keep_freed_memory()
    app()
