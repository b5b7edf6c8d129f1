"""A site's classifier from real and synthetic latents, on Gaussians whose truth is known."""

import numpy as np
import pytest
import torch

from fedgen.classifier.adaptation import Examples, adapt

SIZE, CLASSES = 24, 4
MEANS = np.random.default_rng(0).normal(0, 0.45, (CLASSES, SIZE))


def draw(counts, seed, means=MEANS):
    labels = np.repeat(np.arange(CLASSES), counts)
    noise = np.random.default_rng(seed).normal(size=(len(labels), SIZE))
    return Examples(torch.tensor(means[labels] + noise).float(), labels)


TEST = draw(500, 99)


def recalls(made, test=TEST):
    hits = made.probabilities(test.latents).argmax(1) == test.labels
    return np.array([hits[test.labels == label].mean() for label in np.unique(test.labels)])


def test_sound_samples_help_a_small_site():
    real = draw(6, 1)
    alone, adapted = adapt(real, None, CLASSES), adapt(real, draw(400, 2), CLASSES)
    assert (alone.weight, adapted.weight) == (0, 1)
    assert recalls(adapted).mean() > recalls(alone).mean() + 0.05


def test_misleading_samples_get_next_to_no_weight():
    real = draw(60, 1)
    adapted = adapt(real, draw(400, 2, 3 * np.roll(MEANS, 1, axis=0)), CLASSES)
    assert adapted.weight <= 0.1
    assert recalls(adapted).mean() >= recalls(adapt(real, None, CLASSES)).mean() - 0.02


@pytest.mark.parametrize("counts", [(100, 100, 0, 0), (100, 0, 0, 0), (1, 0, 0, 0), (100, 1, 2, 0)])
def test_classes_that_the_site_lacks_are_kept(counts):
    real = draw(counts, 1)
    assert recalls(adapt(real, None, CLASSES))[3] == 0
    with_all_classes = recalls(adapt(draw(100, 3), None, CLASSES)).mean()
    assert recalls(adapt(real, draw(400, 2), CLASSES)).mean() > with_all_classes - 0.05


def test_a_class_that_nobody_has_is_never_named():
    made = adapt(draw((30, 30, 0, 0), 1), draw((90, 90, 90, 0), 2), CLASSES)
    assert made.probabilities(TEST.latents)[:, 3].max() == 0


def test_people_stay_on_one_side_of_validation():
    """Split by image, a person's copies are recognised perfectly, and misleading samples look harmless."""
    few, misleading = draw(12, 1), draw(400, 2, np.roll(MEANS, 1, axis=0))
    copies = Examples(few.latents.repeat(8, 1), np.tile(few.labels, 8), np.tile(np.arange(-24, 24), 8))
    by_image = adapt(Examples(copies.latents, copies.labels), misleading, CLASSES)
    by_person = adapt(copies, misleading, CLASSES)
    assert by_person.weight < by_image.weight
    assert recalls(by_person).mean() > recalls(by_image).mean()


def test_alone_learns_what_no_linear_classifier_can():
    def exclusive_or(count, seed):
        points = np.random.default_rng(seed).normal(size=(count, 2))
        return Examples(torch.tensor(points).float(), (points.prod(1) > 0).astype(np.int64))

    assert recalls(adapt(exclusive_or(300, 0), None, 2), exclusive_or(500, 1)).min() > 0.85


def test_identical_images_and_few_samples_give_a_finite_classifier():
    real = Examples(torch.ones(4, SIZE), np.arange(4))
    assert np.isfinite(adapt(real, draw(2, 2), CLASSES).probabilities(TEST.latents)).all()
