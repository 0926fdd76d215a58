"""Describes spaces in plain data, so that a dataset can be checked against an env."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from collectors.replay.layout import Key

Description = dict[str, dict[str, Any]]


def leaves(space: gym.Space, key: Key) -> Iterator[tuple[Key, gym.Space]]:
    """The parts of a space, under the keys that they have in a batch."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for name, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            yield from leaves(part, (*key, str(name)))
    else:
        yield key, space


def batch_dtype(space: gym.Space) -> np.dtype:
    """The dtype that a collector gives a leaf's values."""
    if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        return np.dtype(np.int64)
    dtype = np.dtype(space.dtype)
    return np.dtype(np.float32) if dtype.kind == "f" else dtype


def describe(observation_space: gym.Space, action_space: gym.Space) -> Description:
    """What must agree for data to be usable. That leaves out the bounds of observations."""
    description = {}
    for key, space in (*leaves(observation_space, ("observation",)), *leaves(action_space, ("action",))):
        facts: dict[str, Any] = {"shape": list(space.shape or ()), "dtype": batch_dtype(space).name}
        if isinstance(space, gym.spaces.Discrete):
            facts |= {"n": int(space.n), "start": int(space.start)}
        elif isinstance(space, gym.spaces.MultiDiscrete):
            facts |= {"n": space.nvec.tolist(), "start": space.start.tolist()}
        elif isinstance(space, gym.spaces.Box) and key[0] == "action":
            # As text, since JSON has no infinity; to six digits, so that float64 agrees with float32.
            for name, bound in (("low", space.low), ("high", space.high)):
                facts[name] = " ".join(f"{value + 0.0:g}" for value in bound.astype(np.float32).flat)
        description[".".join(key)] = facts
    return description


def require_same(dataset: Mapping[str, Any], env: Description, source: object, env_id: str | None) -> None:
    def show(facts: Mapping[str, Any] | None) -> str:
        return "absent" if facts is None else f"({', '.join(f'{k}={v}' for k, v in facts.items())})"

    differences = [
        f"{name} is {show(dataset.get(name))} in the dataset but {show(env.get(name))} in the env"
        for name in {**dataset, **env}
        if dataset.get(name) != env.get(name)
    ]
    if differences:
        raise ValueError(
            f"the spaces of dataset {source} do not match the env's: {'; '.join(differences)}. "
            f"Use the env that it was recorded from{f', {env_id}' if env_id else ''}"
        )
