"""Tensors in nested containers, as the observations of Dict and Tuple spaces are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from torch import Tensor

Observation = Any  # a tensor, or a mapping from names to observations


def subspaces(space: gym.Space) -> dict[str, gym.Space] | None:
    """The parts of a Dict or Tuple space, under their names in a batch; None for any other space."""
    if isinstance(space, gym.spaces.Dict):
        return {str(name): part for name, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return {str(index): part for index, part in enumerate(space)}
    return None


def map_tensors(function: Callable[[Tensor], Tensor], nest: Any) -> Any:
    """Apply `function` throughout named tuples and mappings. A TensorDict becomes a plain dict."""
    if isinstance(nest, Tensor):
        return function(nest)
    if nest is None:
        return None
    if isinstance(nest, tuple):
        return type(nest)(*[map_tensors(function, part) for part in nest])
    return {name: map_tensors(function, part) for name, part in nest.items()}


def merge_time(nest: Any) -> Any:
    """`[envs, time, ...]` to `[envs * time, ...]`."""
    return map_tensors(lambda tensor: tensor.flatten(0, 1), nest)


def pick(nest: Any, index: Tensor | int) -> Any:
    """The given rows of every tensor."""
    if isinstance(index, int):
        return map_tensors(lambda tensor: tensor[index], nest)
    return map_tensors(lambda tensor: tensor.index_select(0, index), nest)
