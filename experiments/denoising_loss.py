"""How much a run's networks lower the prior's denoising loss on held-out images.

    python experiments/denoising_loss.py RUN

The loss is the training loss, with the same noise for both. Each site's classes count by their noised size.
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from fedgen.config.loading import load_settings
from fedgen.data import sources
from fedgen.diffusion.codecs import make_codec
from fedgen.diffusion.from_prior import FromPrior
from fedgen.privacy.randomness import SecretStream
from fedgen.release import open_release
from fedgen.strategies.feddiff import model

IMAGES_PER_CLASS = 200


@torch.no_grad()
def main(run: Path) -> None:
    settings = load_settings(run / "config.yaml")
    held_out, job = sources.load(settings.data, settings.seed).test, settings.job()
    if held_out is None:
        sys.exit("The run has no held-out images.")
    totals, weight = torch.zeros(2), 0.0
    for release in map(open_release, sorted(run.glob("releases/*.safetensors"))):
        for label in model.modelled(job, release.shapes):
            trained = model.load_diffusion(release, [label], torch.device("cpu"))
            if not isinstance(trained, FromPrior):
                sys.exit("The run has no prior.")
            latents = make_codec(job).encode(held_out.images[held_out.labels == label][:IMAGES_PER_CLASS])
            labels, count = torch.full((len(latents),), label), float(release.tensor("counts")[label])
            for index, one in enumerate((replace(trained, network=None), trained)):
                totals[index] += count * one.losses(latents, labels, SecretStream.guessable(0, "loss")).mean()
            weight += count
    prior, both = (totals / weight).tolist()
    print(f"prior alone {prior:.3f}, with the network {both:.3f}: {1 - both / prior:.1%} lower")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
