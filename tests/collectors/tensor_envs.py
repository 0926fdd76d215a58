"""A tensor env whose right answers can be worked out by hand."""

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv


class Walk(VectorEnv):
    """Env i observes 0, 1, ... and is rewarded with what it reaches, for i + 2 steps.

    Even envs then terminate with a success, and odd ones are truncated.
    """

    capturable = True
    single_observation_space = spaces.Box(0, np.inf, (1,), np.float32)

    def __init__(self, num_envs, device="cpu", autoreset="SameStep", discrete=False):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode(autoreset)}
        self.single_action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,), np.float32)
        self.length = (torch.arange(num_envs) + 2.0).to(device)
        self.even, self.place = (torch.arange(num_envs) % 2 == 0).to(device), torch.zeros_like(self.length)

    def reset(self, *, seed=None, options=None):
        self.place.mul_(~options["reset_mask"] if options else 0)
        return self.place[:, None], {}

    def step(self, actions):
        assert actions.device == self.place.device
        reached = (self.place + 1) * (self.place < self.length)
        done, same_step = reached == self.length, self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
        self.place.copy_(reached * ~done if same_step else reached)
        info = {"final_obs": reached[:, None], "is_success": self.even, "size": self.length}
        return self.place[:, None], reached, done & self.even, done & ~self.even, info


class Glitches(Walk):
    """At every `every`-th step, the last env's observation is infinite."""

    capturable = True

    def __init__(self, num_envs, device="cpu", every=7, **kwargs):
        super().__init__(num_envs, device, **kwargs)
        self.every, self.steps = every, torch.zeros((), device=device)
        self.last = (torch.arange(num_envs) == num_envs - 1)[:, None].to(device)

    def step(self, actions):
        observation, *result, info = super().step(actions)
        due = self.last & (self.steps.add_(1) % self.every == 0)
        info["final_obs"] = info["final_obs"].masked_fill(due, torch.inf)
        return observation.masked_fill(due, torch.inf), *result, info
