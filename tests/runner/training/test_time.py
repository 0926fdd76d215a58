"""The closing line on where a run's time went."""

import pytest

from runner.metrics.stopwatch import Stopwatch
from runner.training import sources
from tests.runner.runs import TINY_PPO


def test_phases_come_longest_first_and_averaging_is_taken_out_of_updating():
    watch = Stopwatch({"collect": 30, "update": 69.2, "eval": 0.8})
    assert watch.shares(exchange=50) == "50% averaging over learners, 30% collecting, 19% updating"
    assert Stopwatch({"collect": 30}).shares(exchange=0) is None


def test_a_run_ends_with_that_line(train):
    run = train(*TINY_PPO)
    assert "% updating" in run.summary["time"]
    assert f"\n  time     {run.summary['time']}\n" in run.out


@pytest.mark.parametrize(("overlap", "waits"), [(False, 4), (True, 0)])
def test_a_queued_update_is_waited_for_as_updating_unless_it_is_to_overlap(
    train, monkeypatch, overlap, waits
):
    devices = []
    monkeypatch.setattr(sources, "synchronize", devices.append)
    train(*TINY_PPO, "eval.episodes=0", f"collector.overlap={overlap}")
    assert len(devices) == waits
