"""Vector envs in each autoreset mode, over numpy arrays or over tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from collectors.batches.arrays import Array, Arrays, DeviceArrays, HostArrays
from collectors.batches.layout import ACTION, BOOL, OBSERVATION
from collectors.envs.interface import Ends, no_attribute
from collectors.envs.spaces import FlatSpace
from collectors.errors import SetupError
from collectors.runtime.devices import canonical


def _comes_from(env: Any, package: str) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(env).__mro__)


class VectorEnvs:
    def __init__(self, env: VectorEnv, cuts_episodes: bool) -> None:
        self._env: Any = env
        self._core: Any = env.unwrapped
        self.count = env.num_envs
        self.arrays: Arrays = HostArrays()
        self.observations = FlatSpace(env.single_observation_space, OBSERVATION)
        self.actions = FlatSpace(env.single_action_space, ACTION)
        # The attribute comes first, since instances of one class may share their metadata dict.
        mode = getattr(self._core, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._holds_envs = isinstance(self._core, SyncVectorEnv | AsyncVectorEnv)
        self._is_envpool = _comes_from(self._core, "envpool")
        self._is_ale = _comes_from(self._core, "ale_py")
        self._cuts_episodes = cuts_episodes
        # An env that ignores `reset_mask` resets every row without a word, so it is sent only to those known
        # to obey it. Vector wrappers count on the reset step, as does AsyncVectorEnv without shared memory.
        obeys_mask = self._mode is AutoresetMode.DISABLED or (
            (self._holds_envs or self._is_envpool or self._is_ale)
            and env is self._core
            and (self._mode is AutoresetMode.SAME_STEP or getattr(env, "shared_memory", True))
        )
        if cuts_episodes and not obeys_mask:
            raise SetupError(
                f"max_frames_per_traj needs to reset single envs, which {type(env).__name__} cannot do; "
                "set the env's own max_episode_steps instead"
            )
        # For a compiled env a second call costs more than the step that it would save.
        resets_by_mask = obeys_mask and (self._holds_envs or cuts_episodes)
        self.spends_step_on_reset = self._mode is AutoresetMode.NEXT_STEP and not resets_by_mask
        self._info: dict[str, Any] = {}
        self._ended: Array = None
        self._after_reset: list[Array] = []

    def _leaves(self, observation: Any) -> list[Array]:
        copy, space = self.arrays.copy, self.observations
        return [copy(leaf, dtype) for leaf, dtype in zip(space.split(observation), space.dtypes, strict=True)]

    def reset(self, seeds: Sequence[int | None] | None = None) -> list[Array]:
        seed: Any = None
        if seeds and seeds[0] is not None and not self._is_envpool:  # EnvPool is seeded when it is built
            seed = list(seeds) if self._holds_envs else np.array(seeds) if self._is_ale else seeds[0]
        observation, _ = self._env.reset(seed=seed)
        first = self.observations.split(observation)[0]
        if isinstance(first, torch.Tensor):
            self.arrays = DeviceArrays(canonical(first.device))
        return self._leaves(observation)

    def step(self, action: list[Array]) -> tuple[list[Array], Any, Ends | None]:
        arrays = self.arrays
        action = [
            arrays.copy(leaf, space.dtype) for leaf, space in zip(action, self.actions.spaces, strict=True)
        ]
        observation, reward, terminated, truncated, self._info = self._env.step(self.actions.join(action))
        leaves = self._leaves(observation)
        if not (arrays.any(terminated) or arrays.any(truncated)):
            self._ended = None
            return leaves, reward, None
        ends = arrays.copy(terminated, BOOL), arrays.copy(truncated, BOOL)
        if self._mode is AutoresetMode.SAME_STEP:
            self._ended, self._after_reset = ends[0] | ends[1], leaves
            leaves = self._with_final(leaves)
        return leaves, reward, ends

    def _with_final(self, leaves: list[Array]) -> list[Array]:
        final = self._info["final_obs"]
        if not (isinstance(final, np.ndarray) and final.dtype == object):
            pairs = zip(self._leaves(final), leaves, strict=True)
            return [self.arrays.where(self._ended, last, leaf) for last, leaf in pairs]
        leaves = [leaf.copy() for leaf in leaves]
        for index in self._ended.nonzero()[0]:
            for leaf, value in zip(leaves, self.observations.split(final[index]), strict=True):
                leaf[index] = value
        return leaves

    def info(self, name: str, missing: np.ndarray) -> Any:
        def read(info: Mapping[str, Any]) -> Array:
            values = self.arrays.copy(
                np.broadcast_to(missing, (self.count, *missing.shape)).copy(), missing.dtype
            )
            if name not in info:
                return values
            found = self.arrays.copy(info[name], missing.dtype)
            return self.arrays.where(info[f"_{name}"], found, values) if f"_{name}" in info else found

        if self._ended is not None and "final_info" in self._info:
            return self.arrays.where(self._ended, read(self._info["final_info"]), read(self._info))
        return read(self._info)

    def restart(self, ended: Array, observation: list[Array]) -> list[Array]:
        if self.spends_step_on_reset:
            return observation
        if self._ended is not None:  # these rows have reset themselves
            observation, ended = self._after_reset, ended & ~self._ended
            if not (self._cuts_episodes and self.arrays.any(ended)):
                return observation
        first = self._leaves(self._env.reset(options={"reset_mask": ended})[0])
        if self._is_envpool:  # it returns the reset rows alone
            for leaf, rows in zip(observation, first, strict=True):
                leaf[ended] = rows
            return observation
        return [self.arrays.where(ended, new, leaf) for new, leaf in zip(first, observation, strict=True)]

    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        self._require(name)
        if self._holds_envs:
            return list(self._core.call(name, *args, **kwargs))
        value = getattr(self._core, name)
        return [value(*args, **kwargs) if callable(value) else value]

    def set_attr(self, name: str, value: Any) -> None:
        self._require(name)
        if self._holds_envs:
            self._core.set_attr(name, [value] * self.count)
        else:
            setattr(self._core, name, value)

    def _require(self, name: str) -> None:
        """Ask first, since an AsyncVectorEnv's processes end at any exception."""
        if not (
            all(self._core.call("has_wrapper_attr", name)) if self._holds_envs else hasattr(self._core, name)
        ):
            raise no_attribute(name)

    def close(self) -> None:
        self._env.close()
