import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from damro_jax.scoring import intervals as statistics
from damro_jax.scoring.intervals import estimate, resampled_sums
from damro_jax.scoring.scores import score
from damro_jax.scoring.yes_bias import greedy_with_bias, sampled_with_bias
from damro_jax.tasks.base import Question
from damro_jax.tasks.mme import Mme
from damro_jax.tasks.pope import Pope


def mean(sums):
    return sums[:, 0] / sums[:, 1]


def bootstrap(counts, statistic):
    with np.errstate(invalid="ignore"):
        return estimate(statistic(resampled_sums(counts)))


def pope_scores(images, *sides, splits=1):
    """Every label is yes, and each side is the chance of answering so."""
    questions = [Question("", n, image, "", "yes") for n, image in enumerate(map(str, images))]
    task = Pope({str(split): questions for split in range(splits)})
    marks = [{split: task.count_verdicts(split, np.c_[yes, 1 - yes]) for split in task.splits} for yes in sides]
    return list(score(task, dict(enumerate(marks))).values())


def accuracy(scores):
    return scores.estimates["mean"]["accuracy"]


def test_the_interval_agrees_with_scipy():
    values = np.random.default_rng(1).exponential(size=300)
    theirs = scipy.stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    ours = bootstrap(np.c_[values, np.ones(300)], mean)
    assert ours.value == pytest.approx(values.mean())
    # Three standard errors of a 2.5% quantile over 2,000 draws.
    assert ours[1:] == pytest.approx(theirs, abs=0.2 * values.std() / 300**0.5)


def test_resamples_without_a_value_are_left_out():
    assert bootstrap(np.array([[3, 1], [0, 0], [0, 0]]), mean) == (3, 3, 3)


def test_strata_keep_their_size_and_blocks_change_nothing(monkeypatch):
    strata = np.array([0, 0, 0, 0, 5, 5])
    counts = np.c_[strata == 0, strata == 5, np.arange(6)]
    sums = resampled_sums(counts, strata)
    assert (sums[:, :2] == (4, 2)).all() and sums[:, 2].std() > 0
    monkeypatch.setattr(statistics, "WEIGHTS_AT_ONCE", 28)
    assert (resampled_sums(counts, strata) == sums).all()


def test_images_are_resampled_not_questions_or_splits():
    right = np.random.default_rng(0).integers(2, size=60).astype(float)
    (once,) = pope_scores(range(60), right)
    (repeated,) = pope_scores(np.tile(range(60), 6)[::-1], np.tile(right, 6)[::-1], splits=3)
    assert accuracy(repeated) == pytest.approx(accuracy(once))
    assert accuracy(once).high - accuracy(once).low > 20


def test_differences_are_paired():
    chance = np.random.default_rng(0).uniform(0, 0.9, 60)
    first, second = pope_scores(range(60), chance, chance + 0.01)
    assert accuracy(second - first) == pytest.approx((1, 1, 1))


def test_mmes_expected_score_is_the_mean_over_every_outcome():
    task = Mme({"count": [Question("", "", "a", "", "yes"), Question("", "", "a", "", "no")]})
    chances, outcomes = np.array([[0.7, 0.2], [0.5, 0.4]]), np.array([[1.0, 0], [0, 1], [0, 0]])
    weights = np.c_[chances, 1 - chances.sum(1)]

    def scored(verdicts):
        return task.metrics(task.count_verdicts("count", verdicts).sum(0, keepdims=True))["score"][0]

    enumerated = sum(weights[0, a] * weights[1, b] * scored(outcomes[[a, b]]) for a in range(3) for b in range(3))
    assert scored(chances) == pytest.approx(enumerated)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.integers(0, 99), st.integers(1, 49))
def test_the_yes_bias_is_one_constant_that_meets_the_ratio(seed, count):
    plain = np.random.default_rng(seed).dirichlet([2, 2, 1], 50)[:, :2]
    biased = sampled_with_bias(plain, count / 50)
    assert biased[:, 0].mean() == pytest.approx(count / 50)
    assert np.ptp(np.log(biased[:, 0] / biased[:, 1]) - np.log(plain[:, 0] / plain[:, 1])) < 1e-9
    says_yes, odds = greedy_with_bias(plain, count / 50)[:, 0] == 1, plain[:, 0] / plain[:, 1]
    assert says_yes.sum() == count and odds[says_yes].min() > odds[~says_yes].max()


@pytest.mark.parametrize("ratio", [0, 1])
def test_the_yes_bias_at_the_extremes(ratio):
    plain = np.array([[0.3, 0.6], [1e-9, 1]])
    for with_bias in (sampled_with_bias, greedy_with_bias):
        assert with_bias(plain, ratio)[:, 0] == pytest.approx([ratio] * 2, abs=1e-9)
