"""Plain Gymnasium envs, stepped one after another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from collectors.arrays import Arrays, HostArrays
from collectors.batches.layout import ACTION, OBSERVATION
from collectors.envs.interface import Ends, no_attribute
from collectors.envs.spaces import Leaves
from collectors.errors import SetupError


def _unbatcher(space: gym.Space) -> Callable[[np.ndarray], Any]:
    if isinstance(space, gym.spaces.Discrete):
        return np.ndarray.tolist  # envs check and compare a Python int faster than a numpy one
    return lambda actions: actions.astype(space.dtype)  # a copy, which the env may keep or change


class SeparateEnvs:
    spends_step_on_reset = False

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        self._envs = list(envs)
        self.count = len(envs)
        self.arrays: Arrays = HostArrays()
        self.observations = Leaves(envs[0].observation_space, OBSERVATION)
        self.actions = Leaves(envs[0].action_space, ACTION)
        for env in envs[1:]:
            if (
                Leaves(env.observation_space, OBSERVATION).fields != self.observations.fields
                or Leaves(env.action_space, ACTION).fields != self.actions.fields
            ):
                raise SetupError(
                    f"the envs' spaces differ: {envs[0].observation_space}, {envs[0].action_space} and "
                    f"{env.observation_space}, {env.action_space}; use one collector for each kind"
                )
        self._steps = [env.step for env in envs]
        self._unbatch = [_unbatcher(space) for space in self.actions.spaces]
        self._infos: Sequence[dict[str, Any]] = ()

    def _stack(self, observations: Sequence[Any]) -> list[np.ndarray]:
        space = self.observations
        if not space.nested:
            return [np.array(observations, space.dtypes[0])]
        leaves = zip(*map(space.split, observations), strict=True)
        return [np.array(leaf, dtype) for leaf, dtype in zip(leaves, space.dtypes, strict=True)]

    def reset(self, seeds: Sequence[int | None] | None = None) -> list[np.ndarray]:
        seeds = seeds or [None] * self.count
        return self._stack([env.reset(seed=seed)[0] for env, seed in zip(self._envs, seeds, strict=True)])

    def step(self, action: list[np.ndarray]) -> tuple[list[np.ndarray], Any, Ends | None]:
        if self.actions.nested:
            leaves = [unbatch(leaf) for unbatch, leaf in zip(self._unbatch, action, strict=True)]
            per_env = [self.actions.join(row) for row in zip(*leaves, strict=True)]
        else:
            per_env = self._unbatch[0](action[0])
        results = [step(per_env[index]) for index, step in enumerate(self._steps)]
        observations, rewards, terminated, truncated, self._infos = zip(*results, strict=True)
        if any(terminated) or any(truncated):
            return self._stack(observations), rewards, (np.array(terminated, bool), np.array(truncated, bool))
        return self._stack(observations), rewards, None

    def info(self, name: str, missing: np.ndarray) -> Any:
        return [info.get(name, missing) for info in self._infos]

    def restart(self, ended: np.ndarray, observation: list[np.ndarray]) -> list[np.ndarray]:
        for index in ended.nonzero()[0].tolist():
            first = self.observations.split(self._envs[index].reset()[0])
            for leaf, value in zip(observation, first, strict=True):
                leaf[index] = value
        return observation

    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        found = [env.get_wrapper_attr(name) for env in self._envs]
        return [value(*args, **kwargs) if callable(value) else value for value in found]

    def set_attr(self, name: str, value: Any) -> None:
        if not all(env.has_wrapper_attr(name) for env in self._envs):
            raise no_attribute(name)
        for env in self._envs:
            env.set_wrapper_attr(name, value)

    def close(self) -> None:
        for env in self._envs:
            env.close()
