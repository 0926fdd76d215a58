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
_MULTIPLIER, _INCREMENT, _PERIOD = 1664525, 1013904223, 2**32  # a linear congruential generator


class TensorPendulum(VectorEnv):
    """Its state is written in place and no value is read back, so a CUDA graph can hold its steps."""

    capturable = True

    def __init__(
        self, num_envs: int, device: str | torch.device = "cpu", max_episode_steps: int = 200
    ) -> None:
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.num_envs, self.device, self.max_episode_steps = num_envs, torch.device(device), max_episode_steps
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        bound = np.array([1, 1, _MAX_SPEED], np.float32)
        self.single_observation_space = gym.spaces.Box(-bound, bound)
        self.single_action_space = gym.spaces.Box(-_MAX_TORQUE, _MAX_TORQUE, (1,), np.float32)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._generator = torch.Generator()
        self._generator.seed()
        self._state = torch.zeros(2, num_envs, device=self.device)  # angles and speeds
        self._age = torch.zeros((), dtype=torch.int64, device=self.device)
        # Later starts come from integer arithmetic, so that a seed gives the same episodes on every device.
        self._noise = torch.zeros(2, num_envs, dtype=torch.int64, device=self.device)
        self._widest = torch.tensor([[math.pi], [1.0]]).to(self.device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._generator.manual_seed(seed)
        shape, generator = self._state.shape, self._generator
        self._state.copy_((torch.rand(shape, generator=generator) * 2 - 1).to(self.device) * self._widest)
        self._noise.copy_(torch.randint(_PERIOD, shape, generator=generator).to(self.device))
        self._age.zero_()
        return _observe(self._state), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        angle, speed = self._state[0], self._state[1]
        torque = actions[:, 0].clamp(-_MAX_TORQUE, _MAX_TORQUE)
        from_upright = (angle + math.pi) % math.tau - math.pi
        cost = from_upright**2 + 0.1 * speed**2 + 0.001 * torque**2
        push = 1.5 * _GRAVITY * angle.sin() + 3 * torque
        speed = (speed + push * _DT).clamp(-_MAX_SPEED, _MAX_SPEED)
        reached = torch.stack([angle + speed * _DT, speed])

        out_of_time = self._age.add_(1) >= self.max_episode_steps
        self._age.mul_(~out_of_time)
        self._noise.copy_((self._noise * _MULTIPLIER + _INCREMENT) & (_PERIOD - 1))
        start = (self._noise.float() * (2 / _PERIOD) - 1) * self._widest
        self._state.copy_(torch.where(out_of_time, start, reached))
        truncated, info = out_of_time.repeat(self.num_envs), {"final_obs": _observe(reached)}
        return _observe(self._state), -cost, torch.zeros_like(truncated), truncated, info


def _observe(state: torch.Tensor) -> torch.Tensor:
    return torch.stack([state[0].cos(), state[0].sin(), state[1]], -1)


gym.register(
    "TensorPendulum-v0",
    entry_point="gymnasium.envs.classic_control.pendulum:PendulumEnv",
    vector_entry_point=f"{__name__}:TensorPendulum",
    max_episode_steps=200,
)
