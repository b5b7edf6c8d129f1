import numpy as np
import pytest
import scipy.linalg
from scipy.spatial.distance import cdist

from fedgen.errors import FedgenError
from fedgen.quality import distances
from fedgen.quality.distances import coverage, frechet_distance
from fedgen.quality.scores import sample_quality
from tests.encoders.helpers import load_encoder, write_encoder
from tests.helpers import stripes


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def encoder(folder):
    return load_encoder(str(folder))


def test_frechet_distance_agrees_with_the_matrix_square_root():
    first, second = normal(200, 6) @ normal(6, 6, seed=1), normal(150, 6, seed=2) @ normal(6, 6, seed=3) + 1
    one, two = np.cov(first.T), np.cov(second.T)
    spread = np.trace(one + two - 2 * scipy.linalg.sqrtm(one @ two).real)
    assert frechet_distance(first, second) == pytest.approx(
        np.sum((first.mean(0) - second.mean(0)) ** 2) + spread
    )


def test_frechet_distance_is_exact_with_fewer_samples_than_dimensions():
    points = normal(10, 500)
    points -= points.mean(0)
    # Scaling by c leaves (c − 1)² tr Σ, and a shift adds its squared length.
    expected = 4 * points.var(0, ddof=1).sum() + 500 * 0.5**2
    assert frechet_distance(points, 3 * points + 0.5) == pytest.approx(expected, rel=1e-12)
    assert frechet_distance(points, points) == pytest.approx(0, abs=1e-9)


def test_coverage_follows_its_definition_across_blocks(monkeypatch):
    monkeypatch.setattr(distances, "_VALUES_AT_ONCE", 21)
    real, synthetic = normal(100, 3), normal(40, 3, seed=1) + 1
    radii = np.sort(cdist(real, real) + np.diag([np.inf] * 100))[:, 4]
    expected = (cdist(real, synthetic) < radii[:, None]).any(axis=1).mean()
    assert 0.2 < expected < 0.9
    assert coverage(real, synthetic) == expected


def test_coverage_of_one_distribution_is_one_less_two_to_the_minus_k():
    assert coverage(normal(2000, 2), normal(2000, 2, seed=1), k=2) == pytest.approx(0.75, abs=0.03)


def test_too_few_images_and_unusable_features_are_refused(encoder, monkeypatch):
    with pytest.raises(FedgenError, match="cannot use 5 images"):
        sample_quality(stripes(), stripes(), encoder, samples=5)
    monkeypatch.setattr("fedgen.quality.scores.features", lambda *_, **__: np.full((9, 3), np.nan))
    with pytest.raises(FedgenError, match="NaN"):
        sample_quality(stripes(), stripes(), encoder, samples=9)


def test_scores_tell_wrong_labels_from_missing_classes(encoder):
    real, alike = stripes((60, 60, 60)), stripes(seed=1)
    good = sample_quality(real, alike, encoder)
    swapped = sample_quality(real, type(alike)(alike.images, (alike.labels + 1) % 3, alike.classes), encoder)
    narrow = sample_quality(real, stripes((120, 0, 0), seed=1), encoder)
    assert (good.samples, narrow.samples, good.classes, narrow.classes) == (180, 120, 3, 1)
    assert (swapped.frechet, swapped.coverage) == (good.frechet, good.coverage)
    assert swapped.class_frechet > 5 * good.class_frechet
    assert narrow.frechet > 5 * good.frechet
    assert narrow.coverage < 0.5 < 0.85 < good.coverage
