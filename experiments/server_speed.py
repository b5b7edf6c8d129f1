"""Time the server's half: sampling a run's generators, and training the classifier on the samples.

python experiments/server_speed.py RUN [KEY=VALUE ...]
"""

import sys
import time
from pathlib import Path

from fedgen.classifier.choice import Card, build, reads_latents
from fedgen.classifier.networks import make_head
from fedgen.classifier.training import Trainer
from fedgen.config.loading import changed, given_values
from fedgen.devices import choose_device, keep_freed_memory
from fedgen.progress import silent
from fedgen.runs.aggregate import used_releases
from fedgen.runs.folder import read_run
from fedgen.strategies.base import ServerWork
from fedgen.strategies.feddiff import STRATEGY, synthesise
from fedgen.strategies.weighting import usual_strength


def main(folder: Path, overrides: list[str]) -> None:
    keep_freed_memory()
    run = read_run(folder)
    settings = changed(run.settings, {"classifier.epochs": 1} | given_values(None, overrides))
    work = ServerWork(settings, list(used_releases(run).values()), choose_device(settings.device), silent)
    start = time.perf_counter()
    synthesis = synthesise(work)
    print(f"Sampling and filtering: {synthesis.drawn / (time.perf_counter() - start):,.0f} images/s")
    codec, latents = STRATEGY.codec(settings.job()), synthesis.latents
    trainer = Trainer(settings.classifier, len(synthesis.images.classes), 0, work.device, silent)
    start = time.perf_counter()
    if reads_latents(settings, codec):
        trainer.on_latents(
            make_head(codec, trainer.classes), latents.values, latents.labels, usual_strength(work)
        )
    else:
        trainer.on_images(
            build(Card.of(settings), None), latents.pictures or synthesis.images.images, latents.labels
        )
    seen = settings.classifier.epochs * len(latents.labels)
    print(f"Training the classifier: {seen / (time.perf_counter() - start):,.0f} images/s")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
