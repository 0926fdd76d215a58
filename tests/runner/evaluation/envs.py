"""Envs that an evaluation can get wrong."""

import os
import random
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from tests.runner.user_code import Ladder


class Reading(gym.Env):
    """One step, which shows 99 or 101, and rewards saying which."""

    observation_space, action_space = gym.spaces.Box(0, 200, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.high = int(self.np_random.integers(2))
        return np.float32([99 + 2 * self.high]), {}

    def step(self, action):
        return np.float32([100]), float(action == self.high), True, False, {}


class Levels(Ladder):
    """Its episodes have these lengths in turn, and those shorter than `solved_below` are successes."""

    def __init__(self, lengths=(2, 50), solved_below=None, told="at the end"):
        super().__init__()
        self.lengths, self.solved_below, self.told, self.episodes = lengths, solved_below, told, 0

    def reset(self, **kwargs):
        self.length, self.episodes = self.lengths[self.episodes % len(self.lengths)], self.episodes + 1
        return super().reset(**kwargs)

    def step(self, action):
        observation, _, ended, cut, _ = super().step(action)
        solved = bool(self.solved_below) and ended and self.length < self.solved_below
        tells = self.solved_below and {"at the end": ended, "always": True, "if solved": solved}[self.told]
        return observation, 1.0, ended, cut, {"is_success": solved} if tells else {}


class Careless(Ladder):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.rand() + random.random(), *rest


class Exclusive(Ladder):
    """Like a robot, or a simulator with one licence."""

    def __init__(self, token):
        self.token = Path(token)
        self.token.mkdir()
        super().__init__()

    def close(self):
        self.token.rmdir()


class Fragile(Ladder):
    """Fails in this way, each time or only the first time that `once` can be made."""

    def __init__(self, way=None, once=None):
        super().__init__()
        self.way, self.once = way, once

    def step(self, action):
        if self.way and not (self.once and Path(self.once).exists()):
            if self.once:
                Path(self.once).touch()
            ways = {
                "raises": lambda: 1 / 0,
                "crashes": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "hangs": lambda: time.sleep(1000),
            }
            ways[self.way]()
        return super().step(action)


for kind in (Reading, Levels, Careless, Exclusive, Fragile):
    gym.register(f"{kind.__name__}-v0", kind, disable_env_checker=True)


def named(name):
    return f"env.id={__name__}:{name}-v0"
