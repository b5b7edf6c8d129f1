import json

import numpy as np
import pytest
from scipy import special, stats

from fedgen.data.images import ImageSet
from fedgen.metrics import score


def scored(labels, probabilities):
    classes = tuple("abcd"[: np.shape(probabilities)[1]])
    return score(
        ImageSet(np.zeros((len(labels), 1, 1, 1)), np.array(labels), classes), np.array(probabilities)
    )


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
