import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import fft

from fedgen import fmf
from fedgen.config.settings import PriorSettings, PrivacySettings
from fedgen.devices import seeded
from fedgen.diffusion import moments
from fedgen.diffusion.codecs import make_codec
from fedgen.diffusion.frequencies import Frequencies, dct_matrix
from fedgen.diffusion.mixture import Mixture
from fedgen.diffusion.prior import fit_mixture
from fedgen.privacy import training
from fedgen.privacy.checkpoint import Checkpoint
from fedgen.privacy.ledger import Ledger
from fedgen.privacy.plan import Training, make_plan
from fedgen.privacy.randomness import SecretStream
from fedgen.privacy.statistics import Allowance, Records
from tests.helpers import settings_for, stripes

sides = st.integers(4, 32)


def private(rows, mu_squared):
    return Records(rows, Allowance(mu_squared), SecretStream.guessable(0, "test"))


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


def two_blobs():
    covariances = torch.tensor([[[1.0, 0.5], [0.5, 1.0]], [[0.2, 0.0], [0.0, 2.0]]])
    means = torch.tensor([[-2.0, 0.0], [2.0, 1.0]])
    return Mixture(torch.tensor([0.3, 0.7]), means, covariances, torch.tensor([1.0]), torch.tensor([0.25]))


def test_the_mixtures_denoiser_is_the_posterior_mean_of_its_samples():
    mixture = Mixture.from_tensors(two_blobs().tensors())
    clean = mixture.sample(400_000, torch.Generator().manual_seed(0))
    noisy = torch.tensor([[0.0, 0.5, 0.0], [-1.0, -1.0, 2.0]])
    weights = torch.softmax(-(torch.cdist(noisy, clean) ** 2) / (2 * 0.8**2), dim=1)
    assert torch.allclose(mixture.denoise(noisy, torch.tensor([0.8, 0.8])), weights @ clean, atol=0.03)


@pytest.mark.parametrize("scale", [0.2, 1.0])
def test_the_prior_finds_clusters_at_any_scale(scale):
    rows = two_blobs().sample(20_000, torch.Generator().manual_seed(0))
    rows = torch.cat([rows, torch.zeros(len(rows), 5)], dim=1) * scale
    generator = torch.Generator().manual_seed(1)
    found = fit_mixture(private(rows, 4), len(rows), torch.arange(8), PriorSettings(components=2), generator)
    order = found.means[:, 0].argsort()
    assert torch.allclose(found.weights[order], two_blobs().weights, atol=0.05)
    assert torch.allclose(found.means[order, :2], two_blobs().means * scale, atol=0.25 * scale)


def test_the_covariance_estimate_removes_most_of_the_noise():
    spread = torch.cat([torch.tensor([3.0, 2.0]), torch.full((98,), 0.3)])
    rows = torch.randn(3000, 100, generator=torch.Generator().manual_seed(0)) * spread
    truth = torch.diag(spread**2).double()
    raw = private(rows, 0.2).second_moment(8, 1) / 3000
    estimate = moments.covariance(private(rows, 0.2), 3000, 8, 1, torch.eye(100).double() * 0.2)
    assert (estimate - truth).norm() < 0.5 * (raw - truth).norm()


def test_fmf_drops_the_samples_with_a_foreign_spectrum_and_not_the_shifted_ones():
    data = stripes((400, 0, 0))
    latents = make_codec(settings_for(data).job()).encode(data.images)
    reference = fmf.mean_magnitudes(private(latents, 1), 400, 72)
    samples = latents[:100].clone()
    samples[:5] = torch.randn(5, 1, 9, 8, generator=torch.Generator().manual_seed(0))
    samples[5:10] = samples[5:10].roll(3, dims=2)
    assert np.flatnonzero(~fmf.keep(fmf.distances(samples, reference).numpy(), 0.05)).tolist() == [
        0,
        1,
        2,
        3,
        4,
    ]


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
