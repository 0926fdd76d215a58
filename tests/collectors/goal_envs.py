"""Goal envs whose every observation says where it came from."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

LENGTHS = (1, 7, 3, 12, 5)


class Trail(gym.Env):
    """Achieves (name of the episode, steps taken), and wants a goal that it never reaches.

    The observation is the episode's length. One of odd length ends in a fall, and the others time out.
    """

    observation_space = Dict(
        {key: Box(-np.inf, np.inf, (2,)) for key in ("achieved_goal", "desired_goal")}
        | {"observation": Box(0, 99, (1,))}
    )

    def __init__(self, continuous=False):
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def observe(self):
        return {
            "achieved_goal": np.float32([self.name, self.t]),
            "desired_goal": np.float32([self.name, -1]),
            "observation": np.float32([self.length]),
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name, self.t, self.length = (
            self.np_random.integers(2**24),
            0,
            int(self.np_random.choice(LENGTHS)),
        )
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        seen, over, info = self.observe(), self.t == self.length, {"effort": self.t}
        reward = float(self.compute_reward(seen["achieved_goal"], seen["desired_goal"], info))
        return seen, reward, over and self.length % 2 == 1, over and self.length % 2 == 0, info

    def compute_reward(self, achieved, desired, info):
        return np.where((achieved == desired).all(-1), 5.0, -1.0)


class EndsAtGoal(Trail):
    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) == 0)  # one answer for a whole batch, as a maze gives


class CostsEffort(Trail):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - info["effort"]


for kind in (Trail, EndsAtGoal, CostsEffort):
    gym.register(f"{kind.__name__}-v0", f"{__name__}:{kind.__name__}")
