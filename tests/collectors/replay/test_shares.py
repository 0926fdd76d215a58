"""Saved buffers, dealt out to another number of buffers."""

import numpy as np

from collectors.replay import ReplayBuffer, shares


def steps(first_env, time):
    """One step of two endless envs, whose observation is a stack of the env's last three numbers."""
    numbers = 1000.0 * np.arange(first_env, first_env + 2)[:, None, None, None] + time + np.arange(3)[:, None]
    never = np.zeros((2, 1, 1), bool)
    return {
        ("observation",): numbers.astype(np.float32),
        ("action",): np.zeros((2, 1, 1), np.float32),
        ("next", "observation"): (numbers + 1).astype(np.float32),
        ("next", "reward"): np.ones((2, 1, 1), np.float32),
        ("next", "terminated"): never,
        ("next", "truncated"): never,
    }


def test_each_step_goes_to_one_share_and_stays_linked_to_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(shares, "LEAST_SPAN", 100)
    monkeypatch.setattr(shares, "PIECE_BYTES", 100)
    saves = [tmp_path / "a", tmp_path / "b"]
    for first_env, folder in zip((0, 2), saves, strict=True):
        buffer = ReplayBuffer(120, frame_stack=3)
        for time in range(85):  # the ring has wrapped round, and holds times 25 to 84
            buffer.extend(steps(first_env, time))
        buffer.save(folder)

    held, linked = [], 0
    for share in range(3):
        buffer = ReplayBuffer(80, frame_stack=3, n_step=2, gamma=1.0, sampler="without_replacement")
        shares.restore_share(buffer, saves, share, 3, tmp_path)
        sample = buffer.sample(80)
        now, later, reward = sample["observation"], sample["next", "observation"], sample["next", "reward"]
        assert (later - now == reward[:, None]).all()
        held += now[:, 0, 0].tolist()
        linked += int((reward == 2).sum())
    assert sorted(held) == [1000 * env + time for env in range(4) for time in range(25, 85)]
    # A save has two spans, each of two envs' 30 steps in three shares of 20, which is four runs.
    assert linked == 240 - 2 * 2 * 4
