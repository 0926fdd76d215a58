"""Every action that we choose lies in the env's space, though batches hold float32."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv

from collectors import Collector
from collectors.envs.actions import with_action_bound
from collectors.errors import SetupError
from runner.networks.distributions import Gaussian
from runner.networks.replay_policies import ActionScale

NARROW = Box(0.1, 0.3, (2,), np.float64)


def widest(dtype, low=None):
    return Box(np.finfo(dtype).min if low is None else low, np.finfo(dtype).max, (2,), dtype)


class Taking(gym.Env):
    observation_space = gym.spaces.Discrete(1)

    def __init__(self, space):
        self.action_space, self.taken = space, []

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.taken.append(action)
        return 0, 0.0, False, False, {}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "space",
    [
        *(widest(dtype) for dtype in (np.float16, np.float32, np.float64)),
        widest(np.float32, low=5),
        Box(0.3, 0.3, (2,), np.float64),
        Box(0.3, 0.30000002, (2,), np.float64),
    ],
    ids=str,
)
def test_random_actions_are_finite_and_in_the_space(space):
    env = Taking(space)
    with Collector(env, frames_per_batch=64, seed=0) as collector:
        assert next(collector)["action"].abs().max() < 1e5
    assert all(map(space.contains, env.taken))


@pytest.mark.parametrize(
    "batched", [lambda env: env, lambda env: SyncVectorEnv([lambda: env])], ids=["plain", "vector"]
)
@pytest.mark.parametrize(("chosen", "sent"), [([0.3, 0.25], [0.3, 0.25]), ([0.5, 0.0], [0.5, 0.0])])
def test_an_action_at_a_float64_bound_is_that_bound_and_no_other_is_changed(batched, chosen, sent):
    env = Taking(NARROW)
    with Collector(batched(env), lambda _: torch.tensor([chosen]), frames_per_batch=1) as collector:
        next(collector)
    assert env.taken[0].tolist() == sent


@pytest.mark.parametrize("space", [NARROW, Box(-0.3, 0.7, (2,), np.float64), widest(np.float64)], ids=str)
def test_a_saturated_policy_acts_inside_the_space(space):
    extremes = torch.tensor([[-torch.inf, torch.inf]])
    actions = [Gaussian(space, 1.0).action(extremes)]
    if space.high[0] < 1:
        actions.append(ActionScale(space, "SAC").to_env(extremes.tanh()))
    for action in actions:
        assert space.contains(action[0].double().numpy())
        np.testing.assert_allclose(
            action[0], np.clip([space.low[0], space.high[0]], -3.402823e38, 3.402823e38), 1e-6
        )


def test_a_stated_bound_closes_only_the_open_sides():
    env = gym.make("Pendulum-v1")
    with pytest.raises(SetupError, match="action_bound=3 is for unbounded actions"):
        with_action_bound(env, 3)
    env.action_space = gym.spaces.Box(np.float32([-np.inf, 0, -9]), np.float32([np.inf, np.inf, 9]))
    bounded = with_action_bound(env, 3).action_space
    assert (bounded.low.tolist(), bounded.high.tolist()) == ([-3, 0, -9], [3, 3, 9])
