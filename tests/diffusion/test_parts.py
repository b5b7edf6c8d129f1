import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import fft

from fedgen import fmf
from fedgen.config.settings import PrivacySettings
from fedgen.devices import seeded
from fedgen.diffusion import moments
from fedgen.diffusion.codecs import make_codec
from fedgen.diffusion.frequencies import Frequencies, dct_matrix
from fedgen.privacy import training
from fedgen.privacy.checkpoint import Checkpoint
from fedgen.privacy.ledger import Ledger
from fedgen.privacy.plan import Training, make_plan
from fedgen.privacy.randomness import SecretStream
from tests.helpers import private, settings_for, stripes

sides = st.integers(4, 32)


def test_the_dct_is_scipys():
    assert np.allclose(dct_matrix(7), fft.dct(np.eye(7), norm="ortho", axis=0), atol=1e-6)


@given(sides, sides, st.sampled_from([1, 3]), st.sampled_from(["dct", "pixels"]))
def test_small_images_pass_through_codec_and_frequencies_unchanged(height, width, channels, kind):
    data = stripes((2, 1, 1), (height, width), channels)
    codec = make_codec(settings_for(data, {"codec.kind": kind}).job())
    frequencies = Frequencies(codec.shape)
    latents = frequencies.latents(frequencies.coefficients(codec.encode(data.images)))
    assert np.array_equal(codec.decode(latents), data.images)


def test_a_large_image_gets_a_small_latent_that_keeps_its_smooth_part():
    data = stripes((1, 0, 0), (128, 96), 3)
    codec = make_codec(settings_for(data).job())
    ramp = np.broadcast_to(np.linspace(0, 255, 128)[None, :, None, None], data.images.shape).astype(np.uint8)
    assert codec.shape == (3, 32, 24)
    assert np.abs(codec.decode(codec.encode(ramp)).astype(int) - ramp).max() <= 3


def test_the_covariance_estimate_removes_most_of_the_noise():
    spread = torch.cat([torch.tensor([3.0, 2.0]), torch.full((98,), 0.3)])
    rows = torch.randn(3000, 100, generator=torch.Generator().manual_seed(0)) * spread
    truth = torch.diag(spread**2).double()
    raw = private(rows, 0.2).second_moment(8, 1) / 3000
    estimate = moments.covariance(private(rows, 0.2), 3000, 8, 1, torch.eye(100).double() * 0.2)
    assert (estimate - truth).norm() < 0.5 * (raw - truth).norm()


@pytest.mark.parametrize("shortfall", [True, False])
def test_fmf_drops_the_samples_with_a_foreign_spectrum_and_not_the_shifted_ones(shortfall):
    data = stripes((400, 0, 0))
    latents = make_codec(settings_for(data).job()).encode(data.images)
    reference = fmf.mean_magnitudes(private(latents, 1), 400, 72)
    samples = latents[:100].clone()
    samples[:5] = torch.randn(5, 1, 9, 8, generator=torch.Generator().manual_seed(0))
    samples[5:10] = samples[5:10].roll(3, dims=2)
    scores = fmf.distances(samples, reference, shortfall=shortfall).numpy()
    assert np.flatnonzero(~fmf.keep(scores, 0.05)).tolist() == list(range(5))


def test_the_default_score_drops_a_faint_sample_and_the_papers_a_strong_one():
    data = stripes((400, 0, 0))
    latents = make_codec(settings_for(data).job()).encode(data.images)
    reference = fmf.mean_magnitudes(private(latents, 1), 400, 72)
    samples = latents[:20].clone()
    samples[0] *= 0.2
    samples[1] *= 3
    assert fmf.distances(samples, reference, shortfall=True).argmax() == 0
    assert fmf.distances(samples, reference, shortfall=False).argmax() == 1


def test_a_resumed_training_ends_where_an_unbroken_one_does(tmp_path, monkeypatch):
    monkeypatch.setattr("fedgen.privacy.checkpoint._SHORTEST_INTERVAL", 0)
    monkeypatch.setattr("fedgen.privacy.checkpoint._PATIENCE", 0)
    settings, inputs = training.Optimiser(0.01, ema=0.9), torch.eye(3)
    plan = make_plan(PrivacySettings(epsilon="inf"), (), Training("denoiser", 1, 8))

    def train(path, stop=2.0):
        def on_step(done):
            if done >= stop:
                raise KeyboardInterrupt

        with seeded(0):
            network = torch.nn.Linear(3, 2)
        ledger, checkpoint = Ledger(plan, SecretStream()), Checkpoint(path)
        training.train(
            network, lambda at: (network(inputs[at]) ** 2).sum(1), 3, 3, settings, ledger, checkpoint, on_step
        )
        return network.weight

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "saved", stop=0.5)
    assert int(Checkpoint(tmp_path / "saved").get("training")["steps"]) == 4
    assert torch.equal(train(tmp_path / "saved"), train(None))
