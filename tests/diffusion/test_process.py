import math

import pytest
import torch

from fedgen.config.privacy import PrivacySettings
from fedgen.devices import seeded
from fedgen.diffusion import process
from fedgen.diffusion.denoisers import MixtureDenoiser
from fedgen.diffusion.networks import Mlp
from fedgen.diffusion.prior.mixture import Mixture
from fedgen.diffusion.subspace import Subspace, leading_axes
from fedgen.privacy.budget import Budget
from fedgen.privacy.checkpoint import Checkpoint
from fedgen.privacy.plan import Training, make_plan
from fedgen.privacy.randomness import SecretStream
from fedgen.privacy.training import Optimiser, train

MIXTURE = Mixture(
    torch.tensor([0.3, 0.7]),
    torch.tensor([[-5.0, 0.0, 2.0], [5.0, 1.0, 0.0]]),
    torch.tensor(
        [[[1.0, 0, 0], [0.5, 1.0, 0], [0.3, -0.4, 0.2]], [[0.2, 0, 0], [-1.0, 2.0, 0], [0, 0.5, 0.4]]]
    ),
)


def sampled(denoiser, starts, steps, scheduler, generator):
    labels = torch.zeros(len(starts), dtype=torch.long)
    return process.sample(denoiser, starts, process.trajectory(denoiser, steps), labels, scheduler, generator)


def assert_follows_the_mixture(rows):
    for index, part in enumerate((rows[rows[:, 0] < 0], rows[rows[:, 0] > 0])):
        factor = MIXTURE.factors[index]
        assert len(part) / len(rows) == pytest.approx(float(MIXTURE.weights[index]), abs=0.01)
        assert torch.allclose(part.mean(0), MIXTURE.means[index], atol=0.04)
        assert torch.allclose(part.T.cov(), factor @ factor.T, rtol=0.04, atol=0.03)


def test_a_stored_mixture_gives_samples_with_its_moments():
    assert_follows_the_mixture(Mixture.from_tensors(MIXTURE.tensors()).sample(60_000, torch.manual_seed(0)))


@pytest.mark.parametrize(("steps", "scheduler"), [(1, "ddpm"), (10, "ddpm"), (10, "ddim")])
def test_with_a_zero_network_the_sampler_reproduces_the_mixture(steps, scheduler):
    """The diffusion runs along two axes, and the third is drawn given those."""
    generator, space = torch.manual_seed(0), Subspace(MIXTURE, leading_axes(MIXTURE, 2))
    starts = space.project(MIXTURE.sample(60_000, generator))
    found = sampled(MixtureDenoiser({0: space.mixture}, Mlp(2, (8,), 1)), starts, steps, scheduler, generator)
    latents = space.complete(found, generator)
    assert (found - starts).abs().mean() > 0.1
    assert torch.allclose(space.project(latents), found, atol=1e-3)
    assert_follows_the_mixture(latents)


def test_the_closed_form_is_the_best_denoiser_of_the_mixture():
    generator, denoiser = torch.manual_seed(0), MixtureDenoiser({0: MIXTURE}, None)
    clean, sigma = MIXTURE.sample(50_000, generator), torch.full((50_000,), 3.0)
    noisy = clean + 3 * torch.randn(clean.shape, generator=generator)
    estimate = denoiser.denoise(noisy, sigma, torch.zeros(50_000))
    # The error of a conditional mean is uncorrelated with any function of what it was given.
    for known in (noisy / noisy.std(0), noisy.sign(), estimate / estimate.std(0)):
        assert ((clean - estimate).T @ known / len(clean)).abs().max() < 0.03


def test_under_dp_the_network_learns_a_ring_which_no_gaussian_is():
    generator, stream = torch.manual_seed(0), SecretStream.guessable(0, "ring")
    angles = 2 * math.pi * torch.rand(4000, generator=generator)
    ring, labels = 2 * torch.stack([angles.cos(), angles.sin()], 1), torch.zeros(4000, dtype=torch.long)
    gaussian = Mixture(torch.ones(1), torch.zeros(1, 2), math.sqrt(2) * torch.eye(2)[None])
    with seeded(0):
        denoiser = MixtureDenoiser({0: gaussian}, Mlp(2, (64,), 1))

    def share_on_the_ring():
        radii = sampled(denoiser, gaussian.sample(4000, generator), 20, "ddim", generator).norm(dim=1)
        return float(((radii - 2).abs() < 0.6).float().mean())

    before = share_on_the_ring()
    train(
        denoiser.network,
        lambda rows: process.private_losses(denoiser, ring[rows], labels[rows], stream),
        len(ring),
        len(ring),
        Optimiser(0.03),
        Budget(make_plan(PrivacySettings(), (), Training("denoiser", 0.1, 400)), stream),
        Checkpoint(),
        lambda _: None,
    )
    # No Gaussian of any width has half of its mass there.
    assert before < 0.5
    assert share_on_the_ring() > 0.75
