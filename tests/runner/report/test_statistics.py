import numpy as np
import pytest

from runner.report.statistics import bootstrap, estimate, interquartile_mean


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
