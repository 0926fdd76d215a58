"""Plain Gymnasium envs, stepped one after another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from collectors.batches.arrays import Arrays, HostArrays
from collectors.batches.layout import ACTION, OBSERVATION
from collectors.envs.first_results import check_reset, check_step
from collectors.envs.interface import Ends, no_attribute
from collectors.envs.spaces import FlatSpace
from collectors.errors import SetupError


def _unbatcher(space: gym.Space) -> Callable[[np.ndarray], Any]:
    if isinstance(space, gym.spaces.Discrete):
        return np.ndarray.tolist  # envs check and compare a Python int faster than a numpy one
    return lambda actions: actions.astype(space.dtype)  # a copy, which the env may keep or change


class _Rows(NamedTuple):
    """Spreads one env's nested observation over the `[envs, ...]` leaves."""

    space: FlatSpace
    leaves: list[np.ndarray]

    def __setitem__(self, index: int, observation: Any) -> None:
        for leaf, value in zip(self.leaves, self.space.split(observation), strict=True):
            leaf[index] = value


class SeparateEnvs:
    spends_step_on_reset = False

    def __init__(self, envs: Sequence[gym.Env]) -> None:
        self._envs = list(envs)
        self.count = len(envs)
        self.arrays: Arrays = HostArrays()
        self.observations = FlatSpace(envs[0].observation_space, OBSERVATION)
        self.actions = FlatSpace(envs[0].action_space, ACTION)
        for env in envs[1:]:
            if (
                FlatSpace(env.observation_space, OBSERVATION).fields != self.observations.fields
                or FlatSpace(env.action_space, ACTION).fields != self.actions.fields
            ):
                raise SetupError(
                    f"the envs' spaces differ: {envs[0].observation_space}, {envs[0].action_space} and "
                    f"{env.observation_space}, {env.action_space}; use one collector for each kind"
                )
        self._steps: list[tuple[int, Any]] = [
            (index, partial(self._first_step, index)) for index in range(self.count)
        ]
        self._layouts = [((self.count, *shape), dtype) for shape, dtype in self.observations.fields.values()]
        self._unbatch = [_unbatcher(space) for space in self.actions.spaces]
        self._rewards: list[Any] = [0.0] * self.count
        self._infos: list[dict[str, Any]] = [{}] * self.count

    def _new_observation(self) -> tuple[list[np.ndarray], Any]:
        """Empty leaves, and the object on which `[index] = observation` fills one env's rows."""
        if self.observations.nested:
            leaves = [np.empty(*layout) for layout in self._layouts]
            return leaves, _Rows(self.observations, leaves)
        leaf = np.empty(*self._layouts[0])
        return [leaf], leaf

    def reset(self, seeds: Sequence[int | None] | None = None) -> list[np.ndarray]:
        observation, rows = self._new_observation()
        for index, (env, seed) in enumerate(zip(self._envs, seeds or [None] * self.count, strict=True)):
            result = env.reset(seed=seed)
            check_reset(result, self.observations)
            rows[index] = result[0]
        return observation

    def _first_step(self, index: int, action: Any) -> Any:
        step = self._envs[index].step
        result = step(action)
        check_step(result, self.observations)
        self._steps[index] = index, step
        return result

    def step(self, action: list[np.ndarray]) -> tuple[list[np.ndarray], Any, Ends | None]:
        if self.actions.nested:
            leaves = [unbatch(leaf) for unbatch, leaf in zip(self._unbatch, action, strict=True)]
            per_env = [self.actions.join(row) for row in zip(*leaves, strict=True)]
        else:
            per_env = self._unbatch[0](action[0])
        observation, rows = self._new_observation()
        rewards, infos, ends = self._rewards, self._infos, None
        # Each result is used up at once: that is faster than gathering them and converting after.
        for index, step in self._steps:
            rows[index], rewards[index], terminated, truncated, infos[index] = step(per_env[index])
            if terminated or truncated:
                ends = ends or (np.zeros(self.count, bool), np.zeros(self.count, bool))
                ends[0][index], ends[1][index] = terminated, truncated
        return observation, rewards, ends

    def info(self, name: str, missing: np.ndarray) -> Any:
        return [info.get(name, missing) for info in self._infos]

    def restart(self, ended: np.ndarray, observation: list[np.ndarray]) -> list[np.ndarray]:
        rows: Any = _Rows(self.observations, observation) if self.observations.nested else observation[0]
        for index in ended.nonzero()[0].tolist():
            rows[index] = self._envs[index].reset()[0]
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
