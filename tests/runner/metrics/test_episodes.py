import numpy as np
import pytest

from collectors import Collector, EnvRecipe
from runner.metrics.episodes import EpisodeStatistics, Steps
from runner.metrics.experience import ExperienceMetrics
from tests.collectors.team_envs import AGENTS, RETURNS
from tests.collectors.tensor_envs import Walk


def one_agent(reward, is_init, done, mask):
    """From `[envs, time]` columns."""
    is_init, done, mask = (np.array(flag, bool)[:, None] for flag in (is_init, done, mask))
    reward = np.float32(reward)[:, None]
    return Steps(reward, done, np.full_like(reward, np.nan), mask, is_init, done, mask)


@pytest.fixture(params=["host", "device"])
def place(request, second_device):
    return "cpu" if request.param == "host" else second_device


@pytest.mark.parametrize("seed", range(5))
def test_returns_match_the_episodes_that_the_steps_were_cut_from(seed):
    """Rows come in any order and length, with masked steps between episodes and some episodes dropped."""
    rng = np.random.default_rng(seed)
    streams, expected = [], []
    for _ in range(4):
        steps, ends = [], []  # reward, is_init, done, mask
        while len(steps) < 60:
            rewards, dropped = rng.integers(-5, 5, rng.integers(1, 12)), rng.random() < 0.2
            steps += [(r, t == 0, t == len(rewards) - 1 and not dropped, 1) for t, r in enumerate(rewards)]
            if not dropped and len(steps) <= 60:
                ends.append([rewards.sum(), len(rewards)])
            if rng.random() < 0.5:
                steps.append((99, rng.integers(2), 0, 0))
        streams.append(steps[:60])
        expected += ends
    streams, statistics, found, position = np.array(streams), EpisodeStatistics(4), [], [0, 0]
    while min(position) < 60:
        worker = rng.choice([w for w in (0, 1) if position[w] < 60])
        envs, start = np.arange(2) + 2 * worker, position[worker]
        position[worker] += rng.integers(1, 9)
        columns = np.moveaxis(streams[envs, start : position[worker]], -1, 0)
        found += statistics.add(one_agent(*columns), envs)[:, :2].tolist()
    assert sorted(found) == sorted(expected)


def test_an_infinite_reward_spoils_only_its_own_episode():
    statistics = EpisodeStatistics(1)
    first = one_agent([[1, np.inf, 2, 3, 4]], [[1, 0, 1, 0, 1]], [[0, 1, 0, 1, 0]], [[1] * 5])
    assert statistics.add(first)[:, :2].tolist() == [[np.inf, 2], [5, 2]]
    assert statistics.add(one_agent([[1]], [[0]], [[1]], [[1]]))[:, :2].tolist() == [[5, 2]]


@pytest.mark.parametrize("together", [1, 2, 64])
def test_totals_skip_reset_steps_and_episodes_that_were_cut(place, together, monkeypatch):
    monkeypatch.setattr("runner.metrics.experience.BATCHES_PER_SUM", together)
    metrics, options = ExperienceMetrics(2, (), ["size"]), {"info_keys": ["size"], "record_success": True}
    with Collector(Walk(2, autoreset="NextStep"), frames_per_batch=8, **options) as collector:
        metrics.add(next(collector).to(place), 0)  # env 0 has begun its second episode
        collector.reset()
        for _ in range(2):
            metrics.add(next(collector).to(place), 1)
    found = metrics.take_totals()
    assert found["train/return_mean"] == (4 * 3 + 3 * 6, 7)
    assert found["train/length_mean"] == (4 * 2 + 3 * 3, 7)
    assert found["train/success_rate"] == (4, 7)
    assert found["train/info/size"] == (9 * 2 + 9 * 3, 18)
    assert found["train/policy_lag"] == (2 * 6, 3 * 6)  # six steps of each batch are real


def test_totals_leave_out_the_staggered_episode_that_follows_each_reset(place):
    metrics = ExperienceMetrics(2, staggered=True)
    with Collector(Walk(2), frames_per_batch=8, record_success=True) as collector:
        for _ in range(2):
            metrics.add(next(collector).to(place), 0)
        # In 8 steps, env 0 ends four episodes of 1 + 2, and env 1 two of 1 + 2 + 3.
        assert metrics.take_totals()["train/return_mean"] == (3 * 3 + 1 * 6, 4)
        collector.reset()
        metrics.add(next(collector).to(place), 0)
    assert metrics.take_totals()["train/length_mean"] == (2, 1)


def test_a_teams_episode_spans_batches_and_ends_with_its_last_agent(place):
    metrics, env = ExperienceMetrics(2, AGENTS), EnvRecipe("tests.collectors.team_envs:Shifts", "pettingzoo")
    with Collector(env, num_envs=2, frames_per_batch=2 * 3 * 4, record_success=True) as collector:
        for _ in range(3):  # two episodes of 6 steps in each env
            metrics.add(next(collector).to(place), 0)
    row = metrics.means(metrics.take_totals())
    assert [row[f"train/{name}"] for name in ("episodes", "length_mean", "team_return_mean")] == [4, 6, 352]
    assert {name: row[f"train/agent_return/{name}"] for name in AGENTS} == RETURNS
