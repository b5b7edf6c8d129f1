import json

import numpy as np
import pytest
from scipy import special, stats

from fedgen.data.images import ImageSet
from fedgen.metrics import OVERALL, barely_recognised, headline, score


def scored(labels, probabilities, people=None):
    classes = tuple("abcd"[: np.shape(probabilities)[1]])
    data = ImageSet(np.zeros((len(labels), 1, 1, 1)), np.array(labels), classes, people=people)
    return score(data, np.array(probabilities))


def test_scores_of_a_worked_example():
    sick = np.array([0.1, 0.2, 0.6, 0.4, 0.4, 0.9])
    found = scored([0, 0, 0, 0, 1, 1], np.stack([1 - sick, sick], 1))
    assert (found["accuracy"], found["balanced_accuracy"]) == pytest.approx((4 / 6, (3 / 4 + 1 / 2) / 2))
    assert found["auroc"] == pytest.approx(6.5 / 8)
    assert (found["classes"][1]["sensitivity"], found["classes"][1]["specificity"]) == (0.5, 0.75)
    assert found["confusion"] == [[3, 1], [1, 1]]
    assert found["intervals"]["accuracy"] == pytest.approx(
        stats.binomtest(4, 6).proportion_ci(method="wilson")
    )
    assert found["private"] is False


def test_what_the_images_cannot_tell_is_null():
    found = json.loads(json.dumps(scored([1, 1], [[0.1, 0.8, 0.1], [0.6, 0.3, 0.1]]), allow_nan=False))
    assert (found["balanced_accuracy"], found["auroc"], found["intervals"]["auroc"]) == (0.5, None, None)
    assert [one["sensitivity"] for one in found["classes"]] == [None, 0.5, None]
    assert [one["specificity"] for one in found["classes"]] == [0.5, None, 1]


def test_a_perfect_score_on_few_images_has_a_wide_interval():
    intervals = scored([0, 0, 0, 1, 1, 1], np.eye(2)[[0, 0, 0, 1, 1, 1]])["intervals"]
    assert all(low < 0.7 and high == 1 for low, high in intervals.values())


@pytest.mark.parametrize("counts", [(90, 10), (40, 40), (60, 30, 12)])
def test_intervals_cover_the_truth(counts):
    random = np.random.default_rng(0)

    def draw(times):
        labels = np.repeat(np.arange(len(counts)), np.multiply(counts, times))
        logits = 1.7 * np.eye(len(counts))[labels] + random.normal(size=(len(labels), len(counts)))
        return scored(labels, special.softmax(logits, axis=1))

    truth, draws = draw(1000), [draw(1)["intervals"] for _ in range(300)]
    for name in ("accuracy", "balanced_accuracy", "auroc"):
        assert np.mean([one[name][0] <= truth[name] <= one[name][1] for one in draws]) > 0.92
        assert np.mean([one[name][1] - one[name][0] for one in draws]) < 0.3


def patients(random, counts, images, alike, signal):
    """Each person has one class, and the part `alike` of the variance of their logits in common."""
    classes = np.repeat(np.arange(len(counts)), counts)
    owners = np.repeat(np.arange(len(classes)), random.choice(images, len(classes)))
    common = random.normal(size=(len(classes), len(counts)))[owners]
    own = random.normal(size=common.shape)
    logits = signal * np.eye(len(counts))[classes[owners]] + alike**0.5 * common + (1 - alike) ** 0.5 * own
    return classes[owners], special.softmax(logits, axis=1), owners - 3


def estimates(scores):
    """Each overall score and each of the last class, as (value, low, high)."""
    last = scores["classes"][-1]
    named = [(scores, name) for name in OVERALL] + [(last, name) for name in last["intervals"]]
    return np.array([(one[name], *one["intervals"][name]) for one, name in named])


@pytest.mark.parametrize(
    ("counts", "images", "alike", "signal"),
    [
        pytest.param((15, 15), [20], 0.95, 1.2, id="alike"),
        pytest.param((3, 3), [20], 0.7, 1.5, id="few people"),
        pytest.param((30, 15, 6), [1, 1, 2, 5, 40], 0.8, 1.7, id="uneven"),
        pytest.param((40, 40), [10], 0.9, 3.3, id="nearly perfect"),
    ],
)
def test_intervals_cover_the_truth_where_people_have_several_images(counts, images, alike, signal):
    random = np.random.default_rng(0)
    truth = estimates(scored(*patients(random, np.multiply(counts, 1000), [1], alike, signal)))[:, 0]
    draws = np.array(
        [estimates(scored(*patients(random, counts, images, alike, signal))) for _ in range(120)]
    )
    assert ((draws[..., 1] <= truth) & (truth <= draws[..., 2])).mean(0).min() > 0.9


def test_more_images_of_a_person_count_only_as_far_as_they_differ():
    def width(images, alike):
        found = scored(*patients(np.random.default_rng(0), (200, 200), [images], alike, 1.5))
        assert (found["people"], found["classes"][0]["people"]) == (400, 200)
        return np.ptp(found["intervals"]["accuracy"])

    assert width(10, alike=1) == pytest.approx(width(1, alike=1), rel=0.15)
    assert width(10, alike=0) < 0.45 * width(1, alike=0)


def test_people_with_one_image_each_score_as_images_do():
    labels, probabilities, people = patients(np.random.default_rng(0), (30, 9, 4), [1], 0, 1.5)
    unnamed = scored(labels, probabilities)
    assert estimates(scored(labels, probabilities, people)) == pytest.approx(estimates(unnamed))
    assert unnamed["people"] is None


def test_the_headline_is_balanced_if_any_set_has_uneven_classes():
    assert headline([20, 10, 0], []) == "accuracy"
    assert headline([20, 10], [21, 10]) == headline([5, 5], uneven=True) == "balanced_accuracy"


@pytest.mark.parametrize(
    ("classes", "found", "images", "is_weak"),
    [(2, 1, 37, True), (2, 20, 37, False), (2, 2, 2, False), (4, 30, 100, True), (4, 40, 100, False)],
)
def test_a_class_is_barely_recognised_if_it_is_mostly_missed_and_no_better_than_a_guess(
    classes, found, images, is_weak
):
    predicted = [0] * 50 + [1] * found + [0] * (images - found)
    scores = scored([0] * 50 + [1] * images, np.eye(classes)[predicted])
    assert [one["name"] for one in barely_recognised(scores)] == ["b"] * is_weak
