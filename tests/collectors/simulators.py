"""Simulators with rsl_rl's interface and known right answers. Like real ones, they reuse their buffers."""

from typing import ClassVar

import numpy as np
import torch
from tensordict import TensorDict


class Clocks:
    """Even envs time out after `limit` steps, and odd ones fall after 2. Each step earns 1. No reset()."""

    opened: ClassVar[list["Clocks"]] = []
    num_actions = 1

    def __init__(self, num_envs, limit=5, device="cpu", render_mode=None):
        assert all(other.closed for other in self.opened), "only one can be open"
        self.opened.append(self)
        self.num_envs, self.device, self.max_episode_length = num_envs, device, limit
        self.render_mode, self.closed, self.largest_action = render_mode, False, 0.0
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self._falls = (torch.arange(num_envs) % 2 == 1).to(device)
        self._age = torch.zeros(num_envs, 1, device=device)

    def get_observations(self):
        self._age.copy_(self.episode_length_buf[:, None].float())
        groups = {"policy": self._age, "critic": torch.cat([self._age, self._falls[:, None].float()], 1)}
        return TensorDict(groups, [self.num_envs])

    def step(self, actions):
        assert not self.closed
        if self.device == "cpu":
            self.largest_action = max(self.largest_action, actions.abs().max().item())
        age = self.episode_length_buf + 1
        time_outs = age >= self.max_episode_length
        dones = time_outs | (self._falls & (age >= 2))
        self.episode_length_buf = age * ~dones
        rewards = torch.ones(self.num_envs, device=self.device)
        log = {"/limit": self.max_episode_length, "Metrics/falls": self._falls.float(), "note": "text"}
        return self.get_observations(), rewards, dones.long(), {"time_outs": time_outs, "log": log}

    def render(self):
        return np.full((16, 16, 3), 40 * int(self._age[0]), np.uint8) if self.render_mode else None

    def close(self):
        self.closed = True
