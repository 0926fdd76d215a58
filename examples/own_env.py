"""Train on an env of your own, with no registration, and use the policy.

Like each example that calls `train`, it takes further overrides: python examples/own_env.py seed=1
"""

import sys

import gymnasium as gym
import numpy as np

from runner import train


class Grid(gym.Env):
    """Walk to a target on a square grid. Reaching it gives a reward of 1, and each step costs 0.01."""

    action_space = gym.spaces.Discrete(4)
    moves = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])

    def __init__(self, size):
        self.size = size
        self.observation_space = gym.spaces.Box(-size, size, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.target = self.np_random.integers(self.size, size=(2, 2))
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.position = (self.position + self.moves[action]).clip(0, self.size - 1)
        self.steps += 1
        arrived = bool((self.position == self.target).all())
        return self.observe(), arrived - 0.01, arrived, self.steps == 4 * self.size, {}

    def observe(self):
        return (self.target - self.position).astype(np.float32)


settings = ["collector=multisync", "total_frames=16384", "algo.lr=3e-3", "algo.minibatch_size=256"]
result = train(*settings, *sys.argv[1:], env=lambda: Grid(size=5))

print("return:", result.summary["eval/return_mean"])
print("with the target at (3, 0), it moves by", Grid.moves[result.policy(np.float32([3, 0]))])
