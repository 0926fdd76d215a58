import json

import numpy as np
import pytest

from runner.report.curves import learning_curve, pooled
from runner.report.runs import read_runs
from tests.runner.report.run_folders import write_run


def curve(sweep, against):
    return learning_curve(read_runs(sweep), "train/return_mean", against)


def test_one_outlying_seed_in_four_does_not_move_the_curve(tmp_path):
    for seed, score in enumerate([0, 100, 300, 90_000]):
        write_run(tmp_path, {"seed": seed}, score)
    frames, middle, low, high = curve(tmp_path, "frames")
    assert (frames[0], frames[-1]) == (250, 1000)
    np.testing.assert_allclose(middle, 0.2 * frames)
    assert ((low < middle) & (middle < high)).all()


def test_a_finished_run_keeps_its_last_return_and_a_killed_one_drops_out(tmp_path):
    write_run(tmp_path, {"seed": 0}, score=100, seconds=10)
    write_run(tmp_path, {"seed": 1}, score=300, seconds=20)
    write_run(tmp_path, {"seed": 2}, score=1000, seconds=10, status=None)
    seconds, middle, _, _ = curve(tmp_path, "seconds")
    assert (seconds[0], seconds[-1]) == (5, 20)
    np.testing.assert_allclose(middle[[0, -1]], [(50 + 75 + 500) / 3, (100 + 300) / 2])


def test_a_long_noisy_history_is_averaged_rather_than_sampled(tmp_path):
    rows = [{"frames": step, "train/return_mean": 100 * (step % 2)} for step in range(10_002)]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    np.testing.assert_allclose(curve(tmp_path, "frames")[1, 1:-1], 50)
    assert curve(tmp_path, "seconds") is None


def test_only_what_was_measured_is_drawn(tmp_path):
    """One seed recovers as another collapses. Halfway both would be bad, and one of them not trimmed."""
    for seed, scores in enumerate([(0, 500), (500, 0), (500, 500), (500, 500)]):
        rows = [{"frames": 1000 * (i + 1) + seed, "train/return_mean": x} for i, x in enumerate(scores)]
        (write_run(tmp_path, {"seed": seed}) / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert curve(tmp_path, "frames")[:2].tolist() == [[1003, 2003], [500, 500]]


def test_a_band_ends_where_only_one_seed_goes_on():
    series = [np.array([[1.0, 0], [2, 0]]), np.array([[1.0, 2]])]
    _, _, low, high = pooled(series, [True, False])
    np.testing.assert_allclose([low, high], [[1 - 12.706, np.nan], [1 + 12.706, np.nan]], atol=1e-3)


@pytest.mark.parametrize(
    ("points", "expected"), [(3, [0, 4, 8, 12, 24]), (2, [0, 6, 6, 12, 24]), (99, [0, 4, 9.6, 12, 24])]
)
def test_smoothing_is_a_centred_average_that_keeps_both_ends(points, expected):
    series = np.column_stack([range(5), [0.0, 12, 0, 12, 24]])
    np.testing.assert_allclose(pooled([series], [True], points)[1], expected)
