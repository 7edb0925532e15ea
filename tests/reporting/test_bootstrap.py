import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from crec_jax.reporting.bootstrap import Bootstrap, Estimate


def test_the_interval_agrees_with_scipy_on_independent_rows():
    values = np.random.default_rng(1).exponential(size=300)
    ours = Bootstrap(range(300)).mean(values)
    theirs = stats.bootstrap([values], np.mean, method="percentile", rng=2).confidence_interval
    assert ours.value == pytest.approx(values.mean())
    assert ours.interval == pytest.approx(tuple(theirs), abs=0.015)


def test_repeating_a_photos_rows_adds_no_certainty():
    values = np.random.default_rng(1).random(40)
    once = Bootstrap(range(40)).mean(values)
    repeated = Bootstrap([*range(40)] * 25).mean(np.tile(values, 25))
    assert repeated.interval == pytest.approx(once.interval)
    assert (once.rows, repeated.rows) == (40, 1000)


def test_about_95_percent_of_intervals_hold_the_truth():
    rng, photos = np.random.default_rng(0), np.repeat(np.arange(100), 6)
    bootstrap, held = Bootstrap(photos.tolist()), 0
    for _ in range(400):  # Each photo has its own difficulty; the mean accuracy is 0.5.
        low, high = bootstrap.mean(rng.random(600) < rng.random(100)[photos]).interval
        held += low < 0.5 < high
    assert 0.91 < held / 400 < 0.98


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 4), st.booleans(), st.booleans()), max_size=30))
def test_auroc_matches_scikit_learn_with_ties(rows):
    scores, labels, where = map(
        np.array, zip((1, True, True), (2, False, True), *rows, strict=True)
    )
    bootstrap = Bootstrap([i // 2 for i in range(len(scores))])
    estimate = bootstrap.summary(bootstrap.aurocs(scores, labels, where), where)
    assert estimate.value == pytest.approx(roc_auc_score(labels[where], scores[where]))


def test_a_statistic_sees_the_same_resamples_as_the_mean():
    values, bootstrap = np.arange(12.0) ** 2, Bootstrap("aabbbcdddeff")
    estimate = bootstrap.estimate(lambda weights: np.average(values, weights=weights))
    assert estimate.interval == pytest.approx(bootstrap.mean(values).interval)


def test_what_the_rows_cannot_say_is_none():
    bootstrap = Bootstrap("aab")
    assert bootstrap.mean([1, 0, 1], where=False) == Estimate(None, None, 0)
    assert bootstrap.mean([1, 0, 1], where=[True, True, False]) == Estimate(0.5, None, 2)
    assert bootstrap.summary(bootstrap.aurocs([1, 2, 3], [True] * 3)).value is None
    assert Bootstrap([]).mean([]) == Estimate(None, None, 0)


@pytest.mark.parametrize(("right", "photos"), [(5, 5), (0, 5), (200, 200)])
def test_a_share_without_variation_gets_wilsons_interval(right, photos):
    bootstrap = Bootstrap(range(photos))
    shares = bootstrap.means(100.0 * (np.arange(photos) < right))
    wilson = stats.binomtest(right, photos).proportion_ci(method="wilson")
    interval = bootstrap.share_summary(shares, True, 100).interval
    assert interval == pytest.approx(100 * np.array(wilson))


def test_intervals_of_a_share_hold_the_truth_on_few_photos():
    rng, bootstrap = np.random.default_rng(0), Bootstrap(range(8))
    samples = [bootstrap.means(rng.random(8) < 0.85) for _ in range(300)]

    def coverage(summarise):
        return np.mean([low <= 0.85 <= high for _, (low, high), _ in map(summarise, samples)])

    assert coverage(bootstrap.summary) < 0.8
    assert coverage(lambda shares: bootstrap.share_summary(shares, True, 1)) > 0.94


def test_a_difference_on_few_photos_gets_students_interval():
    gains, bootstrap = np.array([0.3, 0.1, -0.1, 0.2, 0.0]), Bootstrap(range(5))
    interval = bootstrap.difference_summary(bootstrap.means(gains), 1).interval
    assert interval == pytest.approx(stats.ttest_1samp(gains, 0).confidence_interval(), abs=0.015)


def test_the_same_gain_on_each_of_a_few_photos_is_not_certain():
    bootstrap = Bootstrap(range(8))
    interval = bootstrap.difference_summary(bootstrap.means(np.ones(8)), 1).interval
    assert interval == pytest.approx(stats.binomtest(8, 8).proportion_ci(method="wilson"))


def test_no_difference_on_a_few_photos_is_not_certain_either():
    bootstrap = Bootstrap(range(3))
    bound = stats.binomtest(0, 3).proportion_ci(method="wilson").high
    interval = bootstrap.difference_summary(bootstrap.means(np.zeros(3)), 1).interval
    assert interval == pytest.approx((-bound, bound))


@pytest.mark.parametrize("photos", [1, 2, 3])
def test_a_difference_is_as_unsure_as_the_share_with_the_fewest_photos(photos):
    """A model that gave a few right boxes is not surely more precise than one that gives many."""
    bootstrap, gave_a_box = Bootstrap(range(100)), np.arange(100) < photos
    change = bootstrap.means(np.arange(100) < 95) - bootstrap.means(np.ones(100), gave_a_box)
    found = bootstrap.difference_summary(change, 1, (gave_a_box, True))
    assert found.value == pytest.approx(-0.05)
    assert found.interval is None if photos == 1 else found.interval[1] > 0


def test_intervals_on_many_photos_are_not_widened():
    bootstrap = Bootstrap(range(30))
    shares = bootstrap.means(np.arange(30) < 20)
    plain = bootstrap.summary(shares)
    assert (
        bootstrap.share_summary(shares, True, 1) == bootstrap.difference_summary(shares, 1) == plain
    )
