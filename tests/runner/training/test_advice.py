"""The closing line on time names a setting that applies to the run, or none."""

import pytest

from runner.agent import build_agent
from runner.config.launch import Launch
from runner.config.schema import check_config
from runner.training import advice, sources
from tests.runner.runs import TINY_PPO

WORKERS = "collector=multisync"


@pytest.mark.parametrize(
    ("overrides", "cores", "seconds", "ending"),
    [
        (
            [],
            8,
            {"collect": 9},
            "90% collecting, 10% updating; try collector=multisync collector.num_workers=auto",
        ),
        ([], 1, {"collect": 9}, "90% collecting, 10% updating"),
        (
            ["collector.num_envs=1"],
            8,
            {"collect": 9},
            "a larger collector.num_envs, for more workers to share",
        ),
        (["env.backend=native"], 8, {"collect": 9}, "; try a larger collector.num_envs"),
        ([WORKERS], 8, {"collect": 1}, "; try collector.overlap=true"),
        ([WORKERS, "collector.overlap=true"], 8, {"collect": 2}, "; try collector.num_workers=auto"),
        ([WORKERS], 2, {"collect": 1, "update": 2}, "; try fewer algo.epochs, which changes what is learned"),
        (["compile=off"], 8, {"update": 600}, "100% updating; try compile=default"),
        (["algo=a2c"], 8, {}, "100% updating"),
        ([], 8, {"eval": 9}, "; try a larger eval.every_frames"),
        (["eval.every_frames=0"], 8, {"eval": 9}, "; try fewer eval.episodes"),
        (["checkpoint.every_frames=64"], 8, {"checkpoint": 9}, "; try a larger checkpoint.every_frames"),
        ([], 8, {"checkpoint": 9}, "90% saving, 10% updating"),
        ([], 8, {"exchange": 9}, "; try fewer learners, or a larger algo.minibatch_size"),
    ],
)
def test_the_advice_is_for_the_longest_phase_and_this_config(overrides, cores, seconds, ending, monkeypatch):
    monkeypatch.setattr(advice, "usable_cores", lambda: cores)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    agent = build_agent(check_config(Launch.compose(overrides, 0, None, None, None).config))
    counters = {"perf/env_seconds": 2.0, "perf/policy_seconds": 1.0}
    assert advice.where_time_went(agent, {"update": 1} | seconds, counters).endswith(ending)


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
