import numpy as np
import pytest
import torch

from fedgen import fmf
from fedgen.codecs.planes import planes_of
from tests.helpers import private, settings_for, stripes


@pytest.mark.parametrize("shortfall", [True, False])
def test_fmf_drops_the_samples_with_a_foreign_spectrum_and_not_the_shifted_ones(shortfall):
    data = stripes((400, 0, 0))
    latents = planes_of(settings_for(data).job()).encode(data.images)
    reference = fmf.mean_magnitudes(private(latents, 1), 400, 72)
    samples = latents[:100].clone()
    samples[:5] = torch.randn(5, 1, 9, 8, generator=torch.Generator().manual_seed(0))
    samples[5:10] = samples[5:10].roll(3, dims=2)
    scores = fmf.distances(samples, reference, shortfall=shortfall).numpy()
    assert np.flatnonzero(~fmf.keep(scores, 0.05)).tolist() == list(range(5))


def test_the_default_score_drops_a_faint_sample_and_the_papers_a_strong_one():
    data = stripes((400, 0, 0))
    latents = planes_of(settings_for(data).job()).encode(data.images)
    reference = fmf.mean_magnitudes(private(latents, 1), 400, 72)
    samples = latents[:20].clone()
    samples[0] *= 0.2
    samples[1] *= 3
    assert fmf.distances(samples, reference, shortfall=True).argmax() == 0
    assert fmf.distances(samples, reference, shortfall=False).argmax() == 1


def test_averaging_mirrored_frequencies_keeps_true_magnitudes_and_cuts_the_noise():
    data = stripes((400, 0, 0), (16, 15))
    latents = planes_of(settings_for(data).job()).encode(data.images)
    truth, shape = fmf.magnitudes(latents).mean(0), latents.shape[1:]
    noised = fmf.mean_magnitudes(private(latents, 4), 400, 240)
    assert torch.allclose(fmf.mirrored_mean(truth, shape), truth, atol=1e-5)
    assert (fmf.mirrored_mean(noised, shape) - truth).norm() < 0.85 * (noised - truth).norm()
