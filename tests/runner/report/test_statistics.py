import numpy as np
import pytest

from runner.report.statistics import (
    bootstrap,
    estimate,
    interquartile_mean,
    probability_of_improvement,
    stratified_interquartile_mean,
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


def test_the_interval_of_three_seeds_is_their_range():
    # One resample in 27 holds only the lowest value, and that is more than 2.5%.
    assert estimate([1, 2, 9]) == (4, 1, 9)


def test_estimate_and_interval_agree_with_scipy():
    stats = pytest.importorskip("scipy.stats")
    values = np.random.default_rng(1).exponential(size=(2, 21))
    middle, low, high = bootstrap(values)
    expected = stats.bootstrap(
        (values,), lambda x, axis: stats.trim_mean(x, 0.25, axis), axis=-1, method="percentile", rng=2
    ).confidence_interval
    tolerance = 0.06 * (expected.high - expected.low)  # three standard errors of a percentile of 2,000 draws
    np.testing.assert_allclose(middle, stats.trim_mean(values, 0.25, axis=-1))
    assert (abs(low - expected.low) < tolerance).all()
    assert (abs(high - expected.high) < tolerance).all()


def test_the_same_values_give_the_same_interval_in_any_order():
    values = np.random.default_rng(0).normal(size=10).tolist()
    assert estimate(values) == estimate([None, *reversed(values)])
    assert estimate([None]) is None


def test_across_tasks_each_task_weighs_the_same_however_many_runs_it_has():
    # Of six runs a sixth of the weight goes from each end: that leaves 1/12 of the 1, all of the 2 (1/4),
    # and 1/3 of the 10s. Pooled, the 10s would take over: (2 + 10 + 10 + 10) / 4 = 8.
    assert stratified_interquartile_mean([[1, 2], [10] * 4]).value == pytest.approx((1 + 6 + 40) / 8)


def test_runs_are_resampled_within_their_task():
    assert stratified_interquartile_mean([[0] * 5, [1] * 5]) == pytest.approx((0.5, 0.5, 0.5))


def test_the_probability_of_improvement_counts_ties_half_and_averages_over_tasks():
    # 3 beats 2 and ties with 3, and 1 loses twice: 1.5 of 4. On the second task, 3 of 3.
    assert probability_of_improvement([[1, 3], [9]], [[2, 3], [0, 1, 2]]).value == pytest.approx(11 / 16)


def test_the_statistics_across_tasks_and_their_intervals_agree_with_scipy():
    stats = pytest.importorskip("scipy.stats")
    generator = np.random.default_rng(3)
    ours, theirs = generator.exponential(size=(2, 3, 11)) + np.arange(3)[:, None]

    def pooled(*tasks, axis):
        return stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)

    def wins(*tasks, axis):
        pairs = zip(tasks[:3], tasks[3:], strict=True)
        return (
            np.mean([stats.mannwhitneyu(x, y, axis=axis, method="asymptotic")[0] for x, y in pairs], 0) / 121
        )

    for actual, samples, statistic in [
        (stratified_interquartile_mean(ours), [*ours], pooled),
        (probability_of_improvement(ours, theirs), [*ours, *theirs], wins),
    ]:
        low, high = stats.bootstrap(samples, statistic, method="percentile", rng=2).confidence_interval
        assert actual.value == pytest.approx(statistic(*samples, axis=-1))
        assert actual[1:] == pytest.approx((low, high), abs=0.06 * (high - low))
