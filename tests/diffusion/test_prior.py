import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedgen.config.data import DataSettings
from fedgen.config.settings import PriorSettings
from fedgen.data import sources
from fedgen.diffusion.codecs import make_codec
from fedgen.diffusion.descriptions import Descriptions
from fedgen.diffusion.envelopes import ANGLES, SCALES, Envelopes
from fedgen.diffusion.mixture import Mixture
from fedgen.diffusion.prior import fit_mixtures
from tests.helpers import private, settings_for, stripes


def generator():
    return torch.Generator().manual_seed(0)


def described(data):
    codec = make_codec(settings_for(data).job())
    return codec.encode(data.images), Descriptions(codec)


@pytest.mark.parametrize("turn", range(ANGLES))
@pytest.mark.parametrize("scale", range(SCALES))
def test_a_grating_is_strongest_in_its_own_band_and_place(scale, turn):
    down, across = torch.meshgrid(torch.arange(40.0), torch.arange(40.0), indexing="ij")
    angle = turn * math.pi / ANGLES
    grating = torch.cos(0.75 * math.pi / 2**scale * (down * math.cos(angle) + across * math.sin(angle)))
    [found] = Envelopes((1, 40, 40))((grating * (across < 20))[None, None])
    assert found[:, 2, 1].argmax() == scale * ANGLES + turn
    assert found[scale * ANGLES + turn, 2, 1] > found[scale * ANGLES + turn, 2, 4] + 1.5


@given(st.integers(4, 32), st.integers(4, 32), st.sampled_from([1, 3]))
def test_a_description_depends_on_its_own_image_alone_and_gives_back_its_parts(height, width, channels):
    latents, descriptions = described(stripes((2, 1, 1), (height, width), channels))
    rows = descriptions.describe(latents)
    assert torch.allclose(rows[:1], descriptions.describe(latents[:1]), atol=1e-3)
    again, envelopes = descriptions.parts(rows, torch.ones)
    assert torch.allclose(again, latents, atol=1e-4)
    assert torch.allclose(envelopes, descriptions.measure(latents), atol=1e-4)


def test_rendering_restores_the_envelopes_that_the_low_frequencies_lack():
    latents, descriptions = described(sources.load(DataSettings(), 0).train.subset(np.arange(50)))
    rows = descriptions.describe(latents)[:, : descriptions.envelope_size + 128]
    blurred, wanted = descriptions.parts(rows, torch.zeros)
    before, after = (
        (descriptions.measure(one) - wanted).abs().mean()
        for one in (blurred, descriptions.render(rows, generator()))
    )
    assert after < 0.5 * before


def test_a_stored_mixture_gives_samples_with_its_moments():
    factors = torch.tensor([[[1.0, 0.0], [0.5, 1.0]], [[0.2, 0.0], [-1.0, 2.0]]])
    mixture = Mixture(torch.tensor([0.3, 0.7]), torch.tensor([[-9.0, 0.0], [9.0, 1.0]]), factors)
    rows = Mixture.from_tensors(mixture.tensors()).sample(100_000, generator())
    for index, part in enumerate((rows[rows[:, 0] < 0], rows[rows[:, 0] > 0])):
        assert len(part) / len(rows) == pytest.approx(float(mixture.weights[index]), abs=0.01)
        assert torch.allclose(part.mean(0), mixture.means[index], atol=0.03)
        assert torch.allclose(part.T.cov(), factors[index] @ factors[index].T, atol=0.1)


@pytest.mark.parametrize("contrast", [0.3, 1.0])
def test_the_prior_finds_each_class_and_its_clusters(contrast):
    data = stripes((900, 2100, 1000))
    latents, descriptions = described(data)
    latents, labels = latents * contrast, torch.tensor(data.labels // 2)
    found = fit_mixtures(
        private(latents, 4),
        labels,
        {0: 3000, 1: 1000},
        descriptions,
        PriorSettings(components=2),
        generator(),
    )
    order = found[0].weights.argsort()
    assert torch.allclose(found[0].weights[order], torch.tensor([0.3, 0.7]), atol=0.05)
    means = torch.cat([found[0].means[order], (found[1].weights @ found[1].means)[None]])
    for stripe, image in enumerate(descriptions.parts(means, torch.zeros)[0]):
        assert (image - latents[data.labels == stripe].mean(0)).abs().mean() < 0.05 * contrast
