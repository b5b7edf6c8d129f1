"""Small, learnable data and quick settings."""

import subprocess
import sys

import numpy as np

from fedgen.config.loading import flat, load_settings
from fedgen.data.images import ImageSet
from fedgen.federation.site import Site
from fedgen.privacy.randomness import SecretStream
from fedgen.privacy.records import Allowance, Records
from fedgen.release import open_release
from tests.forks import forked

CLASSES = ("top", "middle", "bottom")
FEDGEN = [sys.executable, "-m", "fedgen"]

QUICK = {
    "partition.clients": 3,
    "denoiser.steps": 6,
    "denoiser.sample_rate": 0.1,
    "sampling.count": 600,
    "sampling.steps": 2,
    "classifier.batch_size": 32,
    "classifier.epochs": 3,
}

# To follow `QUICK`, whose values for the denoiser would be refused without one.
NO_DENOISER = dict.fromkeys(("denoiser.steps", "denoiser.sample_rate", "sampling.steps"))
NO_DENOISER["denoiser.kind"] = "none"

SMALL_PRIOR = {"prior.components": 2, "prior.dimensions": 32}
# To follow it beside an encoder, where its values would be refused.
USUAL_PRIOR = {key: flat(load_settings(None))[key] for key in SMALL_PRIOR}

# For tests of what happens around the method. Without DP-SGD, nothing is calibrated or trained at the sites.
LIGHT = {key: one for key, one in (QUICK | SMALL_PRIOR | NO_DENOISER).items() if one is not None}

BASELINES = QUICK | {
    "local.epochs": 3,
    "local.sample_rate": 0.25,
    "local.batch_size": 32,
    "fedcvae.steps": 60,
    "fedcvae.sample_rate": 0.3,
    "fedcvae.width": 32,
    "dense.rounds": 8,
    "dense.steps": 5,
    "dense.batch_size": 32,
    "dense.width": 8,
}

PRETRAINING = {"pretrain.channels": "8,16"} | {
    f"pretrain.{network}_steps": 4 for network in ("autoencoder", "denoiser", "extractor")
}


def stripes(counts=(200, 200, 200), size=(9, 8), channels=1, seed=0):
    """Noisy images with a bright stripe whose height tells the class."""
    random = np.random.default_rng(seed)
    labels = random.permutation(np.repeat(np.arange(3), counts))
    stripe = np.arange(size[0]) * 3 // size[0] == labels[:, None]
    brightness = random.uniform(120, 220, (len(labels), 1))
    pixels = (stripe * brightness)[:, :, None, None] + random.normal(20, 10, (len(labels), *size, channels))
    return ImageSet(pixels.clip(0, 255).astype(np.uint8), labels, CLASSES)


def write_stripes(path, seed=0, **options):
    train, test = stripes(seed=seed, **options), stripes(seed=99, **options | {"counts": (30, 30, 30)})
    arrays = {"train_images": train.images, "train_labels": train.labels, "classes": CLASSES}
    np.savez(path, **arrays, test_images=test.images, test_labels=test.labels)
    return path


def settings_for(data, changes=()):
    facts = {"data.classes": data.classes, "data.size": data.size, "data.channels": data.channels}
    return load_settings(QUICK | facts | dict(changes))


def make_release(path, data, changes=(), name="site"):
    path.write_bytes(Site(name, data).answer("job", settings_for(data, changes).job()))
    return open_release(path)


def private(rows, mu_squared, stream="test"):
    return Records(rows, Allowance(mu_squared), SecretStream.guessable(0, stream))


def words(values):
    return [f"{key}={'null' if value is None else value}" for key, value in values.items()]


def command(*arguments, new_interpreter=False, **options):
    """Run a command in a process of its own, which is a fork unless the test needs the imports too."""
    program = FEDGEN if new_interpreter else forked("fedgen")
    return subprocess.run(
        [*program, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )
