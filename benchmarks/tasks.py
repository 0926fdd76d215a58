"""The envs and policies that collectors are timed on, and the bare loops that only step them."""

import time
import warnings
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from collectors import EnvRecipe

CARTPOLE, CHEETAH, PONG = "CartPole-v1", "HalfCheetah-v5", "ALE/Pong-v5"
STEPS = 128
Work = Callable[[], int]  # does a batch's worth, and returns its frames


def make_env(env_id: str, **kwargs: Any) -> gym.Env:
    with warnings.catch_warnings(action="ignore"):
        return EnvRecipe(env_id, kwargs=kwargs).make()


class Sleeper(gym.Env):
    """Has CartPole's sizes. Once `uneven`, a step's length is drawn from an exponential distribution."""

    STEP_SECONDS = 0.02
    observation_space = gym.spaces.Box(-1, 1, (4,))
    action_space = gym.spaces.Discrete(2)
    uneven = False

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action: Any) -> Any:
        time.sleep(self.STEP_SECONDS * (self.np_random.exponential() if self.uneven else 1))
        return np.zeros(4, np.float32), 0.0, False, False, {}


class Plain(nn.Module):
    """A 64-64 MLP. `ballast_mb` adds weights that it holds but does not use."""

    def __init__(self, env_id: str, ballast_mb: int = 0) -> None:
        super().__init__()
        torch.manual_seed(0)
        with make_env(env_id) as env:
            self.discrete = isinstance(env.action_space, gym.spaces.Discrete)
            sizes = [gym.spaces.flatdim(env.observation_space), 64, 64, gym.spaces.flatdim(env.action_space)]
        layers = [layer for size in pairwise(sizes) for layer in (nn.Linear(*size), nn.Tanh())]
        self.net = nn.Sequential(*layers[:-1])
        self.ballast = nn.Parameter(torch.ones(ballast_mb * 250_000 + 1))

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        output = self.net(observation.float())
        return output.argmax(-1) if self.discrete else output


def bare_loop(env_id: str, count: int) -> Work:
    """Calls the policy once per step, steps each env, and records nothing."""
    policy, envs = Plain(env_id), [make_env(env_id) for _ in range(count)]
    observations = np.array([env.reset(seed=index)[0] for index, env in enumerate(envs)], np.float32)
    tensor = torch.from_numpy(observations)

    @torch.no_grad()
    def work() -> int:
        for _ in range(STEPS):
            actions = policy(tensor).tolist() if policy.discrete else policy(tensor).numpy()
            for index, env in enumerate(envs):
                observation, _, terminated, truncated, _ = env.step(actions[index])
                observations[index] = env.reset()[0] if terminated or truncated else observation
        return STEPS * count

    return work


def vector_loop(env: Any, policy: nn.Module) -> Work:
    """The bare loop of a vector env, over arrays or tensors."""
    observation = env.reset()[0]
    on_host = isinstance(observation, np.ndarray)

    @torch.no_grad()
    def work() -> int:
        nonlocal observation
        for _ in range(STEPS):
            action = policy(torch.from_numpy(observation)).numpy() if on_host else policy(observation)
            observation = env.step(action)[0]
        return STEPS * len(observation)

    return work


def batches_of(collector: Iterable[Any]) -> Work:
    batches = iter(collector)
    return lambda: next(batches).numel()
