import numpy as np
import pytest

from fedgen.api.pretrain import make_bundle
from fedgen.config.loading import load_settings
from fedgen.progress import silent
from tests.helpers import PRETRAINING, stripes


@pytest.fixture(scope="session")
def public_images(tmp_path_factory):
    path, images = tmp_path_factory.mktemp("public") / "public.npz", stripes(seed=7)
    np.savez(path, images=images.images, labels=images.labels, classes=["top", "middle", "other"])
    return path


@pytest.fixture(scope="session")
def bundle(public_images):
    """Trained for long enough that its samples show their stripes."""
    steps = {"pretrain.autoencoder_steps": 150, "pretrain.denoiser_steps": 80, "pretrain.extractor_steps": 30}
    make_bundle(
        load_settings(PRETRAINING | steps | {"data.source": public_images}),
        public_images.parent / "b",
        silent,
    )
    return public_images.parent / "b"
