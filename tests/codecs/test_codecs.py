import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import fft

from fedgen.codecs.descriptions import descriptions_of
from fedgen.codecs.envelopes import ANGLES, SCALES, Envelopes
from fedgen.codecs.frequencies import Frequencies, dct_matrix
from fedgen.codecs.planes import planes_of
from fedgen.config.data import DataSettings
from fedgen.data import sources
from tests.helpers import settings_for, stripes

sides, channels, kinds = st.integers(4, 32), st.sampled_from([1, 3]), st.sampled_from(["dct", "pixels"])


def test_the_dct_is_scipys():
    assert np.allclose(dct_matrix(7), fft.dct(np.eye(7), norm="ortho", axis=0), atol=1e-6)


@given(sides, sides, channels, kinds)
def test_small_images_pass_through_grid_and_frequencies_unchanged(height, width, channels, kind):
    data = stripes((2, 1, 1), (height, width), channels)
    grid = planes_of(settings_for(data, {"codec.kind": kind}).job())
    frequencies = Frequencies(grid.shape)
    planes = frequencies.planes(frequencies.coefficients(grid.encode(data.images)))
    assert np.array_equal(grid.decode(planes), data.images)


def test_a_large_image_gets_a_small_grid_that_keeps_its_smooth_part():
    data = stripes((1, 0, 0), (128, 96), 3)
    grid = planes_of(settings_for(data).job())
    ramp = np.broadcast_to(np.linspace(0, 255, 128)[None, :, None, None], data.images.shape).astype(np.uint8)
    assert grid.shape == (3, 32, 24)
    assert np.abs(grid.decode(grid.encode(ramp)).astype(int) - ramp).max() <= 3


@pytest.mark.parametrize("turn", range(ANGLES))
@pytest.mark.parametrize("scale", range(SCALES))
def test_a_grating_is_strongest_in_its_own_band_and_place(scale, turn):
    down, across = torch.meshgrid(torch.arange(40.0), torch.arange(40.0), indexing="ij")
    angle = turn * math.pi / ANGLES
    grating = torch.cos(0.75 * math.pi / 2**scale * (down * math.cos(angle) + across * math.sin(angle)))
    [found] = Envelopes((1, 40, 40))((grating * (across < 20))[None, None])
    assert found[:, 2, 1].argmax() == scale * ANGLES + turn
    assert found[scale * ANGLES + turn, 2, 1] > found[scale * ANGLES + turn, 2, 4] + 1.5


@given(st.integers(4, 24), st.integers(4, 24), channels, kinds)
def test_a_full_description_depends_on_its_own_image_alone_and_gives_it_back(height, width, channels, kind):
    data = stripes((2, 1, 1), (height, width), channels)
    codec = descriptions_of(settings_for(data, {"prior.dimensions": 2048, "codec.kind": kind}).job())
    latents = codec.encode(data.images)
    assert latents.shape[1:] == codec.shape == codec.groups.shape == codec.spread.shape
    assert torch.allclose(latents[:1], codec.encode(data.images[:1]), atol=1e-3)
    assert np.abs(codec.decode(latents).astype(int) - data.images).mean() < 1


def test_decoding_restores_the_envelopes_that_the_low_frequencies_lack():
    data = sources.load(DataSettings(), 0).train.subset(np.arange(50))
    codec = descriptions_of(settings_for(data).job())
    latents = codec.encode(data.images)
    before, after = (
        (codec.describe(planes) - latents)[:, : codec.envelope_size].norm()
        for planes in (codec.as_planes(latents, codec.planes), codec.render(latents, torch.manual_seed(0)))
    )
    assert after < 0.5 * before


def test_codecs_that_give_other_latents_have_other_fingerprints():
    changes = [{}, {"codec.kind": "pixels"}, {"codec.size": 6}]
    jobs = [settings_for(stripes(channels=3), one).job() for one in changes]
    codecs = [*map(planes_of, jobs), *map(descriptions_of, jobs)]
    codecs.append(descriptions_of(settings_for(stripes(channels=3), {"prior.dimensions": 9}).job()))
    assert len({codec.fingerprint for codec in codecs}) == len(codecs)
