"""An env, a network and an algorithm as a user would write them, with outcomes that can be worked out."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch


class Ladder(gym.Env):
    """Observes 1, 2, 3, ... and pays `pay` plus the action at each of its `length` steps."""

    observation_space = gym.spaces.Box(0, np.inf, (1,))
    action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, length=3, pay=1.0, broken=False, die_once=None):
        self.length, self.pay, self.broken, self.die_once = length, pay, broken, die_once
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rung = 1
        self.top = self.length or int(self.np_random.choice([1, 41]))
        return np.float32([1]), {"height": 0.0}

    def step(self, action):
        self.steps += 1
        if self.broken or self.pay == np.inf:
            raise ValueError("a rung gave way")
        if self.die_once and self.steps == 17:
            try:
                Path(self.die_once).mkdir()
            except FileExistsError:
                pass
            else:
                os._exit(3)
        self.rung += 1
        reward = self.pay + float(action[0])
        return np.float32([self.rung]), reward, self.rung > self.top, False, {"height": 7.0}


gym.register("Ladder-v0", Ladder, disable_env_checker=True)


class Scaled(gym.RewardWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return reward * self.factor


class Features(torch.nn.Linear):
    def __init__(self, space, width):
        super().__init__(space.shape[0], width)


class DialPolicy(torch.nn.Module):
    in_keys, out_keys = ("observation",), ("action",)

    def __init__(self):
        super().__init__()
        self.level = torch.nn.Parameter(torch.zeros(1), requires_grad=False)

    def forward(self, observation):
        return self.level.expand(len(observation), 1)


class Dial:
    """Its action is the number of updates so far, up to `peak`, and falls from there."""

    @dataclass(frozen=True)
    class Settings:
        mishap: str | None
        mishap_at: int
        peak: int

    offline, policy_state, init_random_frames, replay = False, None, 0, None

    def __init__(self, setup, settings):
        self.settings, self.policy, self.updates = settings, DialPolicy(), 0

    def update(self, batch, clock):
        self.updates += 1
        self.policy.level.fill_(max(0, min(self.updates, 2 * self.settings.peak - self.updates)))
        loss = 1.0
        match self.settings.mishap if clock.frames == self.settings.mishap_at else None:
            case "nan_loss":
                loss = float("nan")
            case "nan_weights":
                self.policy.level.fill_(float("nan"))
            case "bug":
                raise ValueError("a bug in my algorithm")
            case "exit":
                raise SystemExit("my algorithm gave up")
            case str(names):
                for name in names.split("+"):
                    signal.raise_signal(signal.Signals[name])
        return {
            "loss/dial": loss,
            "train/updates": self.updates,
            "train/draw": torch.rand(()),
            "train/threads": torch.get_num_threads(),
        }

    def state_dict(self):
        return {"updates": self.updates, "level": self.policy.level.detach().clone()}

    def load_state_dict(self, state):
        self.updates = state["updates"]
        self.policy.level.copy_(state["level"])
