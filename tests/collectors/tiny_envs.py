"""Tiny envs whose right answers can be worked out by hand."""

import os
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper


class Counter(gym.Env):
    """Observes 1 after a reset, then 2, 3, ..., and pays `pay` per step. An episode has `length` steps."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float64)
    action_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)

    def __init__(self, length=3, truncates=False, delay=0.0):
        self.length, self.truncates, self.delay, self.pay = length, truncates, delay, 1.0
        self.count = np.ones(1)  # handed out again and again, as careless envs do
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 1
        return self.count, {"count": -1}

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        self.steps += 1
        self.count += 1
        over = bool(self.count[0] > self.length)
        info = {"count": int(self.count[0]), **({"score": 10.0} if over else {})}
        return self.count, self.pay, over and not self.truncates, over and self.truncates, info

    def add(self, a, b=0):
        return a + b + self.length


class Faulty(Counter):
    """Fails at its fifth step. With `once`, a file's path, only the first env to get there does."""

    def __init__(self, fault, once=None, **kwargs):
        super().__init__(**kwargs)
        self.fault, self.once = fault, once

    def step(self, action):
        if self.steps == 4 and self._is_first():
            if self.fault == "raise":
                raise KeyError("the fifth step broke")
            if self.fault == "exit":
                os._exit(7)
            time.sleep(1000)
        return super().step(action)

    def _is_first(self):
        try:
            return self.once is None or Path(self.once).touch(exist_ok=False) is None
        except FileExistsError:
            return False


class Mirror(gym.Env):
    """Every kind of space. The next observation holds the action, which must lie in its space."""

    def __init__(self):
        self.action_space = spaces.Dict(
            box=spaces.Box(-2, 3, (2,), np.float64),
            pair=spaces.Tuple((spaces.Discrete(3, start=5), spaces.MultiBinary(4))),
            many=spaces.MultiDiscrete([2, 7]),
        )
        self.observation_space = spaces.Dict(
            echo=self.action_space, image=spaces.Box(0, 255, (4, 4, 3), np.uint8)
        )

    def reset(self, *, seed=None, options=None):
        self.age = 0
        echo = {"box": np.zeros(2), "pair": (5, np.zeros(4, np.int8)), "many": np.zeros(2, np.int64)}
        return self._observe(echo), {}

    def _observe(self, echo):
        return {"echo": echo, "image": np.full((4, 4, 3), self.age, np.uint8)}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.age += 1
        return self._observe(action), 0.0, self.age == 3, False, {}


class Camera(gym.Env):
    """No two images are alike, and episodes of 5 steps depend on the actions."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (3, 8, 8), np.uint8), depth=spaces.Box(0, 999, (1,), np.uint16)
    )
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._observe(0), {}

    def step(self, action):
        self.age += 1
        return self._observe(action), float(action), self.age == 5, False, {}

    def _observe(self, action):
        image = self.np_random.integers(250, size=(3, 8, 8), dtype=np.uint8) + np.uint8(action)
        return {"image": image, "depth": np.array([300 + self.age], np.uint16)}


class Pixels(gym.ObservationWrapper):
    observation_space = Camera.observation_space["image"]

    def __init__(self):
        super().__init__(Camera())

    def observation(self, observation):
        return observation["image"]


class TidyCounter(Counter):
    """Gymnasium's same-step mode keeps a final observation by reference, so a reset must not overwrite it."""

    def reset(self, *, seed=None, options=None):
        self.count = np.ones(1)
        return super().reset(seed=seed)


def counters(lengths, **kwargs):
    return [partial(Counter, length, **kwargs) for length in lengths]


def vector_of_counters(lengths, mode):
    """With the mode "opaque", a next-step env that gives no way to reset single envs."""
    envs = [partial(TidyCounter, length) for length in lengths]
    if mode == "opaque":
        return VectorWrapper(SyncVectorEnv(envs, autoreset_mode=AutoresetMode.NEXT_STEP))
    return SyncVectorEnv(envs, autoreset_mode=AutoresetMode[mode.upper()])


gym.register("onecopy-tests/Counter-v0", TidyCounter)
