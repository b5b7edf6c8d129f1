from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from fedgen.codecs.descriptions import descriptions_of
from fedgen.diffusion.prior.estimate import Estimate
from fedgen.diffusion.prior.measuring import Measurement
from fedgen.diffusion.prior.released import SiteMoments
from fedgen.diffusion.prior.scatter import Covariance, Scatter
from fedgen.privacy.checkpoint import unprefixed
from fedgen.privacy.randomness import SecretStream
from fedgen.privacy.records import Allowance, Records
from tests.helpers import private, settings_for, stripes

CODEC = descriptions_of(settings_for(stripes()).job())


def pooled(sets, mu_squared, components=1):
    """The prior of sites with these images. Every class that a site has stands out."""
    counts = torch.tensor(np.array([data.counts() for data in sets])).float()
    sites = []
    for index, (data, sizes) in enumerate(zip(sets, counts, strict=True)):
        held = {label: size for label, size in enumerate(sizes.tolist()) if size}
        measurement = Measurement(CODEC, sizes, held, len(data), components, torch.manual_seed(0))
        records = Records(
            CODEC.encode(data.images), Allowance(mu_squared), SecretStream.guessable(index, "site")
        )
        tensors = measurement.tensors(records.labelled(torch.tensor(data.labels)))
        sites.append(SiteMoments(partial(unprefixed, values=tensors), sizes))
    return Estimate(CODEC, sites, counts > 0, tied=not components, even=False)


def errors(mixture, data):
    latents = CODEC.encode(data.images)
    return (mixture.mean - latents.mean(0)).norm(), (mixture.covariance() - latents.T.cov()).norm()


def test_the_covariance_estimate_removes_most_of_the_noise():
    spread = torch.cat([torch.tensor([1.5, 1.0]), torch.full((98,), 0.3)])
    rows = torch.randn(3000, 100, generator=torch.manual_seed(0)) * spread
    scatter, truth = (
        Scatter.measure(private(rows, 0.02), 3000, float(spread.norm()), 1.0),
        torch.diag(spread**2),
    )
    estimate = scatter.covariance(Covariance.diagonal(torch.full((100,), 0.2))).matrix()
    assert (estimate - truth).norm() < 0.6 * (scatter.matrix - truth).norm()


@pytest.mark.parametrize("contrast", [0.3, 1.0])
def test_the_prior_finds_each_class_and_its_clusters(contrast):
    data = stripes((900, 2100, 1000))
    data = replace(data, images=(data.images * contrast).astype(np.uint8))
    prior = pooled([replace(data, labels=data.labels // 2)], 4, components=2)
    first, second = prior.mixture(0, 0), prior.mixture(0, 1)
    order = first.weights.argsort()
    assert torch.allclose(first.weights[order], torch.tensor([0.3, 0.7]), atol=0.05)
    means = CODEC.as_planes(torch.cat([first.means[order], second.mean[None]]), CODEC.planes)
    planes = CODEC.planes.encode(data.images)
    for stripe, mean in enumerate(means):
        assert (mean - planes[data.labels == stripe].mean(0)).abs().mean() < 0.05 * contrast


def test_sites_that_hold_the_same_class_correct_each_others_noise():
    sets, truth = [stripes((300, 0, 0), seed=seed) for seed in range(10)], stripes((9000, 0, 0), seed=10)
    alone, together = (errors(pooled(some, 0.5).mixture(0, 0), truth) for some in (sets[:1], sets))
    assert together[0] < 0.7 * alone[0]
    assert together[1] < 0.9 * alone[1]


def test_sites_that_really_differ_stay_different():
    top, bottom = stripes((600, 0, 0)), stripes((0, 0, 600))
    prior = pooled([top, replace(bottom, labels=0 * bottom.labels)], 4)
    for site, (own, other) in enumerate([(top, bottom), (bottom, top)]):
        assert errors(prior.mixture(site, 0), own)[0] < 0.1 * errors(prior.mixture(site, 0), other)[0]
