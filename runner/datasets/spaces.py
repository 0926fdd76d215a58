"""Describes spaces in plain data, so that a dataset can be checked against an env."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from collectors.batches.layout import ACTION, OBSERVATION
from collectors.envs.spaces import FlatSpace
from collectors.errors import InputError

Description = dict[str, dict[str, Any]]


def describe(observation_space: gym.Space, action_space: gym.Space) -> Description:
    """What must agree for data to be usable. That leaves out the bounds of observations."""
    both = FlatSpace(observation_space, OBSERVATION), FlatSpace(action_space, ACTION)
    description = {}
    for (key, field), space in (
        pair for flat in both for pair in zip(flat.fields.items(), flat.spaces, strict=True)
    ):
        facts: dict[str, Any] = {"shape": list(field.shape), "dtype": field.dtype.name}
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
        raise InputError(
            f"the spaces of dataset {source} do not match the env's: {'; '.join(differences)}. "
            f"Use the env that it was recorded from{f', {env_id}' if env_id else ''}"
        )
