import numpy as np
import pytest

from runner.metrics.episodes import EpisodeTracker


@pytest.mark.parametrize("seed", range(20))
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
    streams, tracker, found, position = np.array(streams), EpisodeTracker(4), [], [0, 0]
    while min(position) < 60:
        worker = rng.choice([w for w in (0, 1) if position[w] < 60])
        envs, start = np.arange(2) + 2 * worker, position[worker]
        position[worker] += rng.integers(1, 9)
        reward, *flags = np.moveaxis(streams[envs, start : position[worker]], -1, 0)
        found += tracker.add(envs, reward.astype(np.float32), *(flag.astype(bool) for flag in flags)).tolist()
    assert sorted(found) == sorted(expected)


def test_an_infinite_reward_spoils_only_its_own_episode():
    tracker, env = EpisodeTracker(1), np.arange(1)
    is_init, done = np.array([[1, 0, 1, 0, 1]], bool), np.array([[0, 1, 0, 1, 0]], bool)
    assert tracker.add(env, np.array([[1, np.inf, 2, 3, 4]]), is_init, done, None).tolist() == [
        [np.inf, 2],
        [5, 2],
    ]
    assert tracker.add(env, np.ones((1, 1)), done[:, :1], is_init[:, :1], None).tolist() == [[5, 2]]
