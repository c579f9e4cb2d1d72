import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from damro_jax.attention_maps.consistency import group_means
from damro_jax.reports.judging import Ratings
from damro_jax.scoring.intervals import Statistic, between_groups, jackknife_sums
from damro_jax.scoring.scores import Scores, score
from damro_jax.scoring.yes_bias import greedy_with_bias, sampled_with_bias
from damro_jax.tasks.base import Question
from damro_jax.tasks.chair import Chair
from damro_jax.tasks.mme import Mme
from damro_jax.tasks.pope import Pope

LEAST_COVERAGE = 0.93
TRIALS = 2000


def pope_scores(images, *sides, splits=1):
    """Every label is yes, and each side is the chance of answering so."""
    questions = [Question("", n, image, "", "yes") for n, image in enumerate(map(str, images))]
    task = Pope({str(split): questions for split in range(splits)})
    marks = [{split: task.count_verdicts(split, np.c_[yes, 1 - yes]) for split in task.splits} for yes in sides]
    return list(score(task, dict(enumerate(marks))).values())


def accuracy(scores):
    return scores.overall["accuracy"].estimate


def chances(random, rate, correlation, images):
    """[trials, images]: beta-distributed, so that two questions on one image have that correlation."""
    strength = 1 / correlation - 1
    return random.beta(rate * strength, (1 - rate) * strength, (TRIALS, images))


def assert_covered(statistics, truth):
    found = np.array([getattr(each, "estimate", each) for each in statistics if getattr(each, "images", 1)])
    assert np.mean((found[:, 1] <= truth) & (truth <= found[:, 2])) >= LEAST_COVERAGE
    return np.mean(found[:, 2] - found[:, 1]) / (2 * 1.96 * found[:, 0].std())


def trials(task, counts):
    """The scores of each trial in counts [trials, questions, counts], a few hundred at a time."""
    (split,) = task.splits
    parts = (score(task, {n: {split: each} for n, each in enumerate(part)}) for part in np.array_split(counts, 8))
    return [scores.overall for part in parts for scores in part.values()]


def one_question_an_image(images):
    return {"all": [Question("", n, str(n), "") for n in range(images)]}


@pytest.mark.parametrize("correlation", [0.1, 0.6])
@pytest.mark.parametrize("rate", [0.02, 0.5, 0.97])
@pytest.mark.parametrize("images", [5, 20, 500])
def test_scores_and_differences_are_covered(images, rate, correlation):
    """Six questions an image. The second method keeps most of the first one's answers, and draws the rest anew."""
    random = np.random.default_rng([images, round(100 * rate), round(10 * correlation)])
    first = random.binomial(6, chances(random, rate, correlation, images))
    redrawn = chances(random, 0.2, correlation, images)
    second = first - random.binomial(first, 0.4 * redrawn) + random.binomial(6 - first, 0.6 * redrawn)
    # An image's six questions, all labelled yes, stand here as their sum.
    task, six = Pope(one_question_an_image(images)), np.full_like(first, 6)
    a, b = (trials(task, np.stack([six, six, yes, 6 - yes, yes, 0 * yes], -1)) for yes in (first, second))
    widths = [
        assert_covered([each["accuracy"] for each in a], 100 * rate),
        assert_covered([y["accuracy"] - x["accuracy"] for x, y in zip(a, b, strict=True)], 20 * (0.6 - rate)),
    ]
    # Holding the level must cost little where there are images enough.
    assert images < 500 or max(widths) < 1.2


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.97])
@pytest.mark.parametrize("images", [5, 20, 500])
def test_chairs_shares_of_captions_and_of_mentions_are_covered(images, rate):
    """A caption names three objects on average, and some name none. The second method has a fifth fewer false ones."""
    random = np.random.default_rng([images, round(100 * rate)])
    mentions = random.poisson(3, (TRIALS, images))
    false = random.binomial(mentions, chances(random, rate, 0.3, images))
    flawed, ones = random.random((TRIALS, images)) < rate, np.ones_like(mentions)
    sides = [(flawed, false), (flawed & (random.random(flawed.shape) < 0.8), random.binomial(false, 0.8))]
    task = Chair(one_question_an_image(images))
    a, b = (trials(task, np.stack([ones, s, mentions, i, *[ones] * 5], -1)) for s, i in sides)
    for metric in ("chair_s", "chair_i"):
        assert_covered([each[metric] for each in a], 100 * rate)
        assert_covered([y[metric] - x[metric] for x, y in zip(a, b, strict=True)], -20 * rate)


@pytest.mark.parametrize("rate", [0.05, 0.5, 0.95])
@pytest.mark.parametrize("images", [5, 20, 100])
def test_the_judges_marks_and_the_studys_groups_are_covered(images, rate):
    random = np.random.default_rng([images, round(100 * rate)])
    difficulty, ones = chances(random, rate, 0.3, images), np.ones((TRIALS, images))
    marks = [random.binomial(10, share * difficulty) for share in (1, 0.9)]
    a, b = (trials(Ratings(one_question_an_image(images)), np.stack([ones, each, each], -1)) for each in marks)
    assert_covered([each["accuracy"] for each in a], 10 * rate)
    assert_covered([y["accuracy"] - x["accuracy"] for x, y in zip(a, b, strict=True)], -rate)

    # In the study, few images have a hallucinated mention and most have true ones.
    units = [random.poisson(mean, (TRIALS, images)) for mean in (0.4, 2)]
    counts = [
        np.stack([n, random.binomial(n, share * difficulty)], -1) for n, share in zip(units, (1, 0.9), strict=True)
    ]
    rare, common = ([group_means(trial)[0] for trial in group] for group in counts)
    assert_covered(rare, rate)
    assert_covered(
        [between_groups(x, y) for x, y in zip(rare, common, strict=True) if x.images and y.images], 0.1 * rate
    )


@pytest.mark.parametrize(("right", "images"), [(0, 8), (1, 5), (37, 50), (500, 500)])
def test_one_question_an_image_gives_the_exact_binomial_interval(right, images):
    (found,) = pope_scores(range(images), (np.arange(images) < right).astype(float))
    exact = scipy.stats.binomtest(right, images).proportion_ci()
    # The jackknife divides by one image fewer, which widens it a little.
    widenings = 100 * exact.low - accuracy(found).low, accuracy(found).high - 100 * exact.high
    assert all(-1e-6 < each < 10 / images for each in widenings)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.integers(1, 18), min_size=1, max_size=5), st.sampled_from([0, 1, 15, 495]))
def test_a_gain_on_five_images_is_never_real(gains, unchanged):
    """An exact test gives p = 0.06 at best."""
    gains = np.array(gains + [0] * unchanged) / 18
    first, second = pope_scores(range(len(gains)), 0 * gains, gains)
    found = accuracy(second - first)
    assert -100 <= found.low <= 0 < found.value <= found.high <= 100


def test_only_images_that_bear_on_a_metric_count_for_it():
    (found,) = pope_scores(range(100), (np.arange(100) < 3).astype(float))
    assert found.overall["precision"].estimate.low == pytest.approx(
        100 * scipy.stats.binomtest(3, 3).proportion_ci().low
    )
    (silent,) = pope_scores(range(100), np.zeros(100))
    assert silent.overall["precision"].estimate == (0, 0, 100)


def test_a_metric_with_no_limit_gets_students_interval():
    values = np.random.default_rng(1).exponential(size=30) + 5
    ours = Statistic(jackknife_sums(values) / 30, np.full(30, 1 / 30), None).estimate
    assert ours[1:] == pytest.approx(scipy.stats.ttest_1samp(values, 0).confidence_interval())


def test_strata_keep_their_size():
    strata = np.array([0, 0, 0, 0, 5, 5])
    sums = jackknife_sums(np.c_[strata == 0, strata == 5, np.arange(6)], strata)
    assert (sums[:, :2] == (4, 2)).all() and sums[:, 2].std() > 0


def test_a_mean_over_seeds_has_their_spread_and_sheds_their_noise():
    random = np.random.default_rng(0)
    seeds = pope_scores(range(200), *(random.random((3, 200)) < 0.7).astype(float))
    mean, values = Scores.mean(seeds).overall["accuracy"], [accuracy(each).value for each in seeds]
    assert (mean.value, mean.spread) == pytest.approx((np.mean(values), np.std(values, ddof=1)))
    widths = [each.high - each.low for each in (mean.estimate, accuracy(seeds[0]))]
    assert widths[0] / widths[1] == pytest.approx(3**-0.5, rel=0.15)


def test_images_count_not_questions_or_splits():
    right = np.random.default_rng(0).integers(2, size=60).astype(float)
    (once,) = pope_scores(range(60), right)
    (repeated,) = pope_scores(np.tile(range(60), 6)[::-1], np.tile(right, 6)[::-1], splits=3)
    assert accuracy(repeated) == pytest.approx(accuracy(once))
    assert accuracy(once).high - accuracy(once).low > 20


def test_differences_are_paired():
    chance = np.random.default_rng(0).uniform(0, 0.9, 60)
    first, second = pope_scores(range(60), chance, chance + 0.01)
    found = accuracy(second - first)
    assert (
        found.value == pytest.approx(1) and found.high - found.low < (accuracy(first).high - accuracy(first).low) / 10
    )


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
