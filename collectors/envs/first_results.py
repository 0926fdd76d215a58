"""Checks of what an env first returns. numpy would broadcast or round most mistakes without a word."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from collectors.envs.spaces import FlatSpace
from collectors.errors import SetupError


def check_reset(result: Any, observations: FlatSpace) -> None:
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping | None)):
        raise SetupError(f"the env's reset() gave {_shown(result)}; return (observation, info)")
    _check_observation("reset", result[0], observations)


def check_step(result: Any, observations: FlatSpace) -> None:
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise SetupError(
            f"the env's step() gave {_shown(result)}; "
            "return (observation, reward, terminated, truncated, info)"
        )
    _check_observation("step", result[0], observations)
    reward = np.asarray(result[1])
    if reward.shape or reward.dtype.kind not in "biuf":
        raise SetupError(f"the env's step() gave the reward {_shown(result[1])}; return one number")


def _check_observation(method: str, observation: Any, observations: FlatSpace) -> None:
    def misfit(value: Any, space: Any) -> SetupError:
        return SetupError(
            f"the env's {method}() gave the observation {_shown(value)}, which does not fit {space}; "
            "correct it or the observation_space"
        )

    try:
        arrays = list(map(np.asarray, observations.split(observation)))
    except (LookupError, TypeError, ValueError):
        raise misfit(observation, observations.space) from None
    for array, space, dtype in zip(arrays, observations.spaces, observations.dtypes, strict=True):
        if array.shape != space.shape or array.dtype.kind not in "biuf":
            raise misfit(array, space)
        if dtype.kind != "f" and array.dtype != dtype and (array.astype(dtype) != array).any():
            raise misfit(array, space)


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size > 8:
        return f"a {value.dtype} array of shape {value.shape}"
    return f"{value!r:.200}"
