"""Tiny envs whose best return is known. Use one as `env.id=tests.runner.tiny_envs:Name-v0`."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

LENGTH = 4


class Puzzle(gym.Env):
    """Each step shows one of two secrets, and pays up to 1 for the answer to it. The best return is 4."""

    def __init__(self, shows="vector", takes="discrete"):
        self.observation_space, self.clues = CLUES[shows]
        self.action_space, self.answers = ANSWERS[takes]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.new_clue(), {}

    def new_clue(self):
        self.secret = int(self.np_random.integers(2))
        return self.clues[self.secret]

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside {self.action_space}"
        miss = np.abs(np.asarray(action, float) - self.answers[self.secret])
        reward = 1 - float(miss.mean() if isinstance(self.action_space, Box) else (miss > 0).mean())
        self.steps += 1
        return self.new_clue(), reward, self.steps == LENGTH, False, {}


class Recall(gym.Env):
    """The secret shows at the first step only, and the last pays 1 for it. Without memory the mean is 0.5."""

    observation_space = Box(-1.0, 1.0, (2,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.secret, self.steps = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.secret - 1, 0]), {}

    def step(self, action):
        self.steps += 1
        over = self.steps == LENGTH
        return np.float32([0, self.steps / LENGTH]), float(over and action == self.secret), over, False, {}


def picture(secret):
    """A bright square in the left or the right half, channels first."""
    image = np.zeros((3, 8, 10), np.uint8)
    image[:, 2:6, 5 * secret : 5 * secret + 4] = 255
    return image


VECTOR = Box(-1.0, 1.0, (2,))
SIGNS = [np.float32([1, -1]), np.float32([-1, 1])]
CLUES = {
    "vector": (VECTOR, SIGNS),
    "discrete": (Discrete(2, start=5), [5, 6]),
    "multi_discrete": (MultiDiscrete([2, 3]), [np.int64([0, 2]), np.int64([1, 2])]),
    "multi_binary": (MultiBinary(2), [np.int8([1, 0]), np.int8([1, 1])]),
    "booleans": (Box(0, 1, (2,), bool), [np.array([True, False]), np.array([True, True])]),
    "image": (Box(0, 255, (3, 8, 10), np.uint8), [picture(0), picture(1)]),
    "image_channels_last": (
        Box(0, 255, (8, 10, 3), np.uint8),
        [picture(s).transpose(1, 2, 0) for s in (0, 1)],
    ),
    "image_stack": (
        Box(0, 255, (2, 8, 10, 3), np.uint8),
        [np.stack([picture(0), picture(s)]).transpose(0, 2, 3, 1) for s in (0, 1)],
    ),
    "nested": (
        Dict(still=VECTOR, pair=Tuple([Discrete(2), VECTOR])),
        [{"still": SIGNS[0], "pair": (secret, SIGNS[1])} for secret in (0, 1)],
    ),
}
ANSWERS = {
    "discrete": (Discrete(3, start=-1), [-1, 1]),
    "box": (Box(2.0, 4.0, (1,)), [2.5, 3.5]),
    "multi_discrete": (MultiDiscrete([2, 3], start=[1, 0]), [[1, 2], [2, 0]]),
    "multi_binary": (MultiBinary(2), [[0, 1], [1, 0]]),
}

gym.register("Puzzle-v0", Puzzle)
gym.register("ContinuousPuzzle-v0", Puzzle, kwargs={"takes": "box"})
gym.register("ImagePuzzle-v0", Puzzle, kwargs={"shows": "image"})
gym.register("Recall-v0", Recall)
gym.register("Camera-v0", "tests.collectors.tiny_envs:Camera")
