"""Gymnasium's pendulum as batched tensor arithmetic: an env that never leaves its device."""

from __future__ import annotations

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

_MAX_SPEED, _MAX_TORQUE, _GRAVITY, _DT = 8.0, 2.0, 10.0, 0.05


class TensorPendulum(VectorEnv):
    def __init__(
        self, num_envs: int, device: str | torch.device = "cpu", max_episode_steps: int = 200
    ) -> None:
        self.num_envs, self.device, self.max_episode_steps = num_envs, torch.device(device), max_episode_steps
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        bound = np.array([1, 1, _MAX_SPEED], np.float32)
        self.single_observation_space = gym.spaces.Box(-bound, bound)
        self.single_action_space = gym.spaces.Box(-_MAX_TORQUE, _MAX_TORQUE, (1,), np.float32)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._generator = torch.Generator()
        self._generator.seed()

    def _start_episodes(self) -> None:
        # Drawn on the host, so that a seed gives the same episodes on every device.
        start = (torch.rand(2, self.num_envs, generator=self._generator) * 2 - 1).to(self.device)
        self._angle, self._speed, self._age = start[0] * math.pi, start[1], 0

    def _observe(self) -> torch.Tensor:
        return torch.stack([self._angle.cos(), self._angle.sin(), self._speed], -1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._generator.manual_seed(seed)
        self._start_episodes()
        return self._observe(), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        torque = actions[:, 0].clamp(-_MAX_TORQUE, _MAX_TORQUE)
        from_upright = (self._angle + math.pi) % math.tau - math.pi
        cost = from_upright**2 + 0.1 * self._speed**2 + 0.001 * torque**2
        push = 1.5 * _GRAVITY * self._angle.sin() + 3 * torque
        self._speed = (self._speed + push * _DT).clamp(-_MAX_SPEED, _MAX_SPEED)
        self._angle = self._angle + self._speed * _DT
        self._age += 1
        observation = final = self._observe()
        out_of_time = self._age == self.max_episode_steps
        if out_of_time:
            self._start_episodes()
            observation = self._observe()
        truncated = torch.full((self.num_envs,), out_of_time, device=self.device)
        return observation, -cost, torch.zeros_like(truncated), truncated, {"final_obs": final}


gym.register(
    "TensorPendulum-v0",
    entry_point="gymnasium.envs.classic_control.pendulum:PendulumEnv",
    vector_entry_point=f"{__name__}:TensorPendulum",
    max_episode_steps=200,
)
