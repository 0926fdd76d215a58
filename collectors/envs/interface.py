"""What the stepping loop asks of a group of envs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from collectors.batches.arrays import Array, Arrays
from collectors.batches.layout import FLOAT32, Key
from collectors.envs.env_log import EnvLog
from collectors.envs.spaces import FlatSpace

Ends = tuple[Array, Array]  # terminated and truncated, each [envs]


class Envs(Protocol):
    """Observations and actions are lists of `[envs, ...]` leaves. Each observation is a new array."""

    count: int
    observations: FlatSpace
    actions: FlatSpace
    arrays: Arrays
    spends_step_on_reset: bool

    @property
    def capturable_layers(self) -> Mapping[str, object]:
        """The env and its wrappers by name, if a graph may hold their steps; otherwise nothing."""

    def reset(self, seeds: Sequence[int | None] | None = None) -> list[Array]: ...

    def step(self, action: list[Array]) -> tuple[list[Array], Any, Ends | None]:
        """The true successors, the rewards, and the flags unless it is known that no episode ended."""

    def info(self, name: str, missing: np.ndarray) -> Any:
        """One entry of the last step's `info`, per env. Where an episode ended, never the next one's."""

    def restart(self, ended: Array, observation: list[Array]) -> list[Array]:
        """`observation`, with new episodes begun in the envs that `ended` marks."""

    def check_rollout(self, batch: Mapping[Key, Array]) -> None:
        """The checks that would cost too much at each step, on the `[envs, time]` arrays just filled."""

    def error_at(self, step: int, problem: str, index: int) -> Exception:
        """For a fault that the caller has found in one env. It names the env and the step."""

    def take_checks(self) -> Any:
        """In a graph of steps: what they left for `check_rollout`, which a replay would not leave again."""

    def restore_checks(self, noted: Any) -> None:
        """After that graph has run, with what `take_checks` gave."""

    def take_log(self) -> EnvLog | None:
        """What a simulator has logged since the last call."""

    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]: ...

    def set_attr(self, name: str, value: Any) -> None: ...

    def close(self) -> None: ...


def info_defaults(info_keys: Sequence[str] | Mapping[str, Any]) -> dict[str, np.ndarray]:
    """What is recorded for each entry at a step that lacks it. That also fixes its shape and dtype."""
    given = info_keys if isinstance(info_keys, Mapping) else dict.fromkeys(info_keys, np.nan)
    arrays = {name: np.asarray(value) for name, value in given.items()}
    return {
        name: array.astype(FLOAT32) if array.dtype.kind == "f" else array for name, array in arrays.items()
    }


def name_of(env: Any) -> str:
    """Its id; or its class, if it was never registered and so has none with a version."""
    spec: Any = getattr(env.unwrapped, "spec", None)
    return type(env.unwrapped).__name__ if getattr(spec, "version", None) is None else spec.id


def no_attribute(name: str) -> AttributeError:
    return AttributeError(f"neither the env nor any of its wrappers has an attribute {name!r}")
