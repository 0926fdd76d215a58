import numpy as np
import pytest
from scipy import stats

from benchmarks.coverage import INTERVALS, coverage
from runner.report.statistics import (
    estimate,
    interquartile_mean,
    probability_of_improvement,
    stratified_interquartile_mean,
    student_quantile,
)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([7], 7),
        ([1, 2, 9], 4),
        ([100, 1, 2, 4], 3),
        ([9, -50, 1, 2, 1000], 4),
        ([8, 7, 1, 2, 3, 4, 6, 99], 5),
    ],
)
def test_the_interquartile_mean_leaves_out_the_outer_quarters(values, expected):
    assert interquartile_mean(np.array(values)) == expected


@pytest.mark.parametrize("freedom", [1, 1.05, 1.5, 2, 4.7, 40, 41, 1000, 1e6])
def test_students_quantile_agrees_with_scipy(freedom):
    assert student_quantile(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-3)


@pytest.mark.parametrize("values", [[1, 2], [1, 2, 9]])
def test_with_fewer_than_four_seeds_the_interval_is_students(values):
    assert estimate(values)[1:] == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(), rel=1e-5)


@pytest.mark.parametrize("seeds", [4, 5, 10, 21])
def test_with_more_seeds_the_interval_is_yuens(seeds):
    values = np.random.default_rng(1).exponential(size=seeds)
    # Against a constant, Yuen's test of two samples is the test of one.
    with pytest.warns(RuntimeWarning, match="nearly identical"):
        expected = stats.ttest_ind(values, np.ones(seeds), equal_var=False, trim=0.25).confidence_interval()
    assert estimate(values) == pytest.approx((stats.trim_mean(values, 0.25), *np.add(expected, 1)), rel=1e-4)


def test_one_seed_has_no_interval():
    for value, *ends in [
        estimate([1]),
        stratified_interquartile_mean([[1], [0, 2]]),
        probability_of_improvement([[5], [5, 6]], [[0, 1], [0, 1]]),
    ]:
        assert value == 1
        assert np.isnan(ends).all()


@pytest.mark.parametrize("scores", ["normal", "skewed"])
@pytest.mark.parametrize("interval", INTERVALS)
def test_each_interval_holds_the_true_value_about_95_times_in_100(interval, scores):
    """Chance moves a share of 300 by 1.3 points, and docs/results.md gives the shortfalls that are known."""
    shares = coverage(interval, scores, experiments=300)
    lowest = 0.87 if "far apart" in interval and scores == "skewed" else 0.92
    assert min(shares) > lowest - 3 * np.sqrt(lowest * (1 - lowest) / 300)
    assert np.mean(shares) < 0.995  # an interval that always holds says nothing


def test_the_same_values_give_the_same_interval_in_any_order():
    values = np.random.default_rng(0).normal(size=10).tolist()
    assert estimate(values) == estimate([None, *reversed(values)])
    assert estimate([None]) is None


def test_across_tasks_each_task_weighs_the_same_however_many_runs_it_has():
    # Of six runs a sixth of the weight goes from each end: that leaves 1/12 of the 1, all of the 2 (1/4),
    # and 1/3 of the 10s. Pooled, the 10s would take over: (2 + 10 + 10 + 10) / 4 = 8.
    assert stratified_interquartile_mean([[1, 2], [10] * 4]).value == pytest.approx((1 + 6 + 40) / 8)


def test_differences_between_tasks_do_not_widen_the_interval():
    assert stratified_interquartile_mean([[0] * 5, [1] * 5]) == pytest.approx((0.5, 0.5, 0.5))


def test_where_nothing_is_trimmed_the_interval_across_tasks_is_students():
    expected = stats.ttest_1samp([1, 2, 9], 0).confidence_interval()
    assert stratified_interquartile_mean([[1, 2, 9]])[1:] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("seeds", "is_shown"), [(2, False), (3, False), (4, True)])
def test_winning_every_pair_shows_an_improvement_only_where_chance_seldom_does_that(seeds, is_shown):
    # Between equal methods one wins every pair in 2 of 6, 2 of 20 and 2 of 70 experiments.
    value, low, high = probability_of_improvement([range(10, 10 + seeds)], [range(seeds)])
    assert (value, high, low > 0.5) == (1, 1, is_shown)


def test_the_probability_of_improvement_counts_ties_half_and_averages_over_tasks():
    # 3 beats 2 and ties with 3, and 1 loses twice: 1.5 of 4. On the second task, 3 of 3.
    assert probability_of_improvement([[1, 3], [9]], [[2, 3], [0, 1, 2]]).value == pytest.approx(11 / 16)


def test_with_many_seeds_the_statistics_across_tasks_agree_with_scipys_bootstrap():
    ours, theirs = np.random.default_rng(3).normal(size=(2, 3, 60)) + np.arange(3)[:, None]

    def pooled(*tasks, axis):
        return stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)

    def wins(*tasks, axis):
        pairs = zip(tasks[:3], tasks[3:], strict=True)
        return np.mean([stats.mannwhitneyu(x, y, axis=axis)[0] for x, y in pairs], 0) / 60**2

    for actual, samples, statistic in [
        (stratified_interquartile_mean(ours), [*ours], pooled),
        (probability_of_improvement(ours, theirs), [*ours, *theirs], wins),
    ]:
        options = {"method": "percentile", "n_resamples": 2000, "rng": 2}
        low, high = stats.bootstrap(samples, statistic, **options).confidence_interval
        assert actual.value == pytest.approx(statistic(*samples, axis=-1))
        assert actual[1:] == pytest.approx((low, high), abs=0.06 * (high - low))
