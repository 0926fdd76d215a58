"""Action masks. A wrapper puts an env's into its observation, so that it goes wherever observations go."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from tensordict import TensorDictBase

from collectors.batches.arrays import Array
from collectors.envs.interface import name_of
from collectors.envs.results import as_array, shown
from collectors.envs.spaces import walk
from collectors.errors import InputError, SetupError

_DICTS = (Mapping, TensorDictBase)


class ActionMask(spaces.Box):
    """The space of a mask in a Dict observation: a flag for each action, one choice after another.

    An env's observation that is no Dict is `nested`: it becomes the entry "observation".
    """

    def __init__(self, env_name: str, key: str, observations: gym.Space, actions: gym.Space) -> None:
        if not isinstance(actions, spaces.Discrete | spaces.MultiDiscrete):
            raise SetupError(
                f"action_mask={key} needs Discrete or MultiDiscrete actions, but {env_name} has {actions}; "
                "leave it out"
            )
        counts = actions.n if isinstance(actions, spaces.Discrete) else actions.nvec
        self.counts: list[int] = np.ravel(counts).tolist()
        self.starts: list[int] = np.ravel(actions.start).tolist()
        self.offsets: list[int] = np.cumsum([0, *self.counts[:-1]]).tolist()
        self.env_name, self.key = env_name, key
        self.nested = not isinstance(observations, spaces.Dict)
        self.in_info = key not in (observations.spaces if isinstance(observations, spaces.Dict) else ())
        self.entry = "action_mask" if self.nested else key
        super().__init__(0, 1, (sum(self.counts),), np.bool_)  # type: ignore[arg-type]

    @property
    def source(self) -> str:
        return f"{'info' if self.in_info else 'observation'}[{self.key!r}]"

    def put_in(self, observation: Any, mask: Any) -> dict[str, Any]:
        return {**({"observation": observation} if self.nested else observation), self.entry: mask}

    def find(self, observation: Any, info: Any) -> Any:
        holder = info if self.in_info else observation
        return holder.get(self.key, None) if isinstance(holder, _DICTS) else None

    def flags(self, given: Any, *rows: int) -> Array:
        """The mask of one env, or of `rows` of them, as new `[*rows, actions]` booleans. None allows none."""
        shape = (*rows, *self.shape)
        if given is None:
            return np.zeros(shape, bool)
        parts = _arrays(given) if isinstance(given, tuple | list) else []
        if len(self.counts) > 1 and [part.shape for part in parts] == [(*rows, n) for n in self.counts]:
            mask: Any = (torch.cat if isinstance(parts[0], torch.Tensor) else np.concatenate)(parts, -1)
        else:
            mask = given if isinstance(given, torch.Tensor) else as_array(given)
        if mask.shape[: len(rows)] == rows and self._fits(tuple(mask.shape[len(rows) :])):
            if isinstance(mask, torch.Tensor) and rows:  # its values are not read, as that would be a wait
                return (mask > 0).reshape(shape)
            mask = mask.numpy(force=True) if isinstance(mask, torch.Tensor) else mask
            if mask.dtype.kind in "biuf" and ((flags := mask.astype(bool)) == mask).all():
                return flags.reshape(shape)
        each = f", or an array for each choice of {self.counts}" * (len(self.counts) > 1)
        raise SetupError(
            f"{self.env_name} gave {shown(given)} as {self.source}; an action mask is an array of shape "
            f"{shape}{each}, with 1 or True where an action is legal and 0 or False elsewhere"
        )

    def _fits(self, shape: tuple[int, ...]) -> bool:
        """It is flat, or has a row for each of several choices of one size."""
        return shape == self.shape or (
            len(shape) > 1 and [shape[-1]] * int(np.prod(shape[:-1])) == self.counts
        )

    def for_acting(self, observation: Any, info: Any) -> dict[str, Any]:
        """What a policy takes, from one env's results, whether or not it has the wrapper."""
        if isinstance(observation, _DICTS) and self.entry in observation:
            given, observation = observation[self.entry], dict(observation)
        elif (given := self.find(observation, info)) is None:
            remedy = "call policy(observation, info)" if self.in_info else "give the whole observation"
            raise InputError(f"the policy needs the action mask in {self.source}; {remedy}")
        elif self.nested:
            observation = {"observation": observation}
        elif not isinstance(observation, _DICTS):
            raise InputError(f"the observation is {shown(observation)}; give a dict, as the env does")
        flags = self.flags(given)
        if not np.logical_or.reduceat(flags, self.offsets).all():
            raise InputError(f"{self.env_name} has no legal action, as {self.source} is {shown(given)}")
        return {**observation, self.entry: flags}

    def require(self, observation: Any, info: Any) -> None:
        """Of what `reset` gave."""
        if self.find(observation, info) is None:
            names = [list(x.keys()) if isinstance(x, _DICTS) else [] for x in (observation, info)]
            raise SetupError(
                f"action_mask={self.key}, but {self.env_name}'s reset() gave no such entry: its observation "
                f"has {names[0] or 'none'}, and its info {names[1] or 'none'}; name one of them, or return "
                "the mask from both reset() and step()"
            )


def _arrays(parts: Any) -> list[Array]:
    return [part if isinstance(part, torch.Tensor) else as_array(part) for part in parts]


def mask_in(space: gym.Space) -> ActionMask | None:
    parts = space.spaces.values() if isinstance(space, spaces.Dict) else ()
    return next((part for part in parts if isinstance(part, ActionMask)), None)


def with_action_mask(env: Any, key: str = "action_mask") -> Any:
    """A wrapper, for one env or a vector env. `key` is an entry of the observation, or else of `info`."""
    return _MaskedVector(env, key) if isinstance(env, VectorEnv) else _MaskedEnv(env, key)


def _masked_space(env: Any, key: str, observations: Any, actions: gym.Space) -> tuple[ActionMask, gym.Space]:
    mask = ActionMask(name_of(env), key, observations, actions)
    if not mask.in_info:
        sizes = [int(np.prod(leaf.shape or ())) for _, leaf in walk(observations[key])]
        if sum(sizes) != mask.shape[0]:
            raise SetupError(
                f"action_mask={key}, but that entry of {mask.env_name}'s observation is {observations[key]}, "
                f"and {actions} needs {mask.shape[0]} flags; name the entry that marks the legal actions"
            )
    return mask, spaces.Dict(list(mask.put_in(observations, mask).items()))


def _has(result: Any, length: int) -> bool:
    """Any other result is passed on as it is, for the collector's checks to describe."""
    return isinstance(result, tuple | list) and len(result) == length


def _observed(mask: ActionMask, observation: Any, info: Any) -> Any:
    if not (mask.nested or isinstance(observation, _DICTS)):
        return observation
    return mask.put_in(observation, mask.flags(mask.find(observation, info)))


class _MaskedEnv(gym.Wrapper):
    def __init__(self, env: gym.Env, key: str) -> None:
        super().__init__(env)
        self._mask, self.observation_space = _masked_space(env, key, env.observation_space, env.action_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if not _has(result := self.env.reset(seed=seed, options=options), 2):
            return result
        self._mask.require(*result)
        return _observed(self._mask, *result), result[1]

    def step(self, action: Any) -> Any:
        if not _has(result := self.env.step(action), 5):
            return result
        return _observed(self._mask, result[0], result[4]), *result[1:]


def _is_per_env(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object)


class _MaskedVector(VectorWrapper):
    capturable = True

    def __init__(self, env: VectorEnv, key: str) -> None:
        super().__init__(env)
        self._mask, space = _masked_space(env, key, env.single_observation_space, env.single_action_space)
        self.single_observation_space, self.observation_space = space, batch_space(space, env.num_envs)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if not _has(result := self.env.reset(seed=seed, options=options), 2):
            return result
        self._mask.require(*result)
        return self._observed(*result), result[1]

    def step(self, actions: Any) -> Any:
        if not _has(result := self.env.step(actions), 5):
            return result
        observation, reward, terminated, truncated, info = result
        observation = self._observed(observation, info)
        if isinstance(info, Mapping) and info.get("final_obs") is not None:
            info = {**info, "final_obs": self._final(info, observation[self._mask.entry])}
        return observation, reward, terminated, truncated, info

    def _observed(self, observation: Any, info: Any) -> Any:
        mask = self._mask
        if not (mask.nested or isinstance(observation, _DICTS)):
            return observation
        return mask.put_in(observation, self._flags(mask.find(observation, info)))

    def _flags(self, given: Any) -> Array:
        if _is_per_env(given) and len(given) == self.num_envs:
            return np.stack([self._mask.flags(row) for row in given])
        return self._mask.flags(given, self.num_envs)

    def _final(self, info: Any, newest: Array) -> Any:
        """An env that resets within a step has its last observation and `info` under names of their own."""
        mask, final, final_info = self._mask, info["final_obs"], info.get("final_info")
        flags = None
        if mask.in_info:
            if _is_per_env(final_info):
                given = [mask.find(None, one) for one in final_info]
            else:
                given = mask.find(None, final_info)
            flags = newest & False if given is None else self._flags(given)
        if not _is_per_env(final):
            return self._observed(final, None) if flags is None else mask.put_in(final, flags)
        if flags is None:
            return [row if row is None else _observed(mask, row, None) for row in final]
        return [row if row is None else mask.put_in(row, one) for row, one in zip(final, flags, strict=False)]
