import pytest
import torch
from torch.testing import assert_close

from runner.algorithms.ppo import PPO
from tests.runner.algorithms.building import feed, rollout, small


class Whole(PPO):
    """It has not said that its loss is a mean."""


def test_uneven_chunks_give_the_update_of_the_whole_minibatch():
    settings = {"epochs": 2, "minibatch_size": 12_300, "lr": 1e-2}
    chunked, whole = small("ppo", settings), small("ppo", settings, cls=Whole)
    batch = rollout(whole, envs=1757, time=7)
    batch["collector", "mask"] = torch.arange(1757)[:, None].expand(-1, 7) > 999  # some chunks count for less
    sizes = {chunked: set(), whole: set()}
    for algorithm, seen in sizes.items():
        algorithm.critic.register_forward_hook(lambda _, __, value, seen=seen: seen.add(len(value)))
    assert feed(chunked, batch.clone()) == pytest.approx(feed(whole, batch.clone()), rel=1e-3, abs=1e-6)
    assert_close(chunked.state_dict(), whole.state_dict(), rtol=1e-3, atol=1e-5)
    assert list(sizes.values()) == [{4099, 4100}, {12_299}]
