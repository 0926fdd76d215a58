"""Which entries of a batch are kept, with their shapes and dtypes."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

Key = tuple[str, ...]
Arrays = Mapping[Key, np.ndarray]

REWARD, TERMINATED, TRUNCATED = ("next", "reward"), ("next", "terminated"), ("next", "truncated")
IS_INIT, TRAJ_IDS, MASK = ("is_init",), ("collector", "traj_ids"), ("collector", "mask")


@dataclass(frozen=True)
class Field:
    key: Key
    shape: tuple[int, ...]  # of one step
    dtype: np.dtype
    stacked: bool = False  # an observation whose first dimension is a sliding window of frames

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return self.shape[1:] if self.stacked else self.shape

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.frame_shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{'.'.join(self.key)} {self.dtype}{list(self.shape)}"

    def to_json(self) -> dict[str, Any]:
        return {"key": self.key, "shape": self.shape, "dtype": self.dtype.name, "stacked": self.stacked}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Field:
        dtype = np.dtype(saved["dtype"])
        if dtype.kind not in "biuf":
            raise ValueError(f"{dtype} is not a numeric dtype")
        return cls(tuple(saved["key"]), tuple(saved["shape"]), dtype, saved["stacked"])


@dataclass(frozen=True)
class ReplayLayout:
    observations: tuple[Field, ...]  # each has a twin under "next", which is not stored again
    columns: tuple[Field, ...]
    frame_stack: int

    @classmethod
    def of(cls, arrays: Arrays, frame_stack: int = 1, extra_keys: Sequence[Key] = ()) -> ReplayLayout:
        """The layout of `[envs, time, ...]` arrays."""

        def under(prefix: Key) -> list[tuple[Key, tuple[int, ...], np.dtype]]:
            found = [(k, a.shape[2:], a.dtype) for k, a in arrays.items() if k[: len(prefix)] == prefix]
            if not found:
                raise missing(prefix)
            return sorted(found)

        leaves = under(("observation",))
        least_dims = 1 if len(leaves) == 1 else 2  # beside stacked images, a vector is just a vector
        observations = tuple(
            Field(key, shape, dtype, frame_stack > 1 and len(shape) >= least_dims and shape[0] == frame_stack)
            for key, shape, dtype in leaves
        )
        if frame_stack > 1 and not any(field.stacked for field in observations):
            raise ValueError(
                f"frame_stack={frame_stack} needs an observation whose first dimension is {frame_stack}, "
                f"but got {', '.join(map(str, observations))}; use frame_stack=1 if it is not a stack"
            )
        columns = [
            Field(REWARD, (1,), np.dtype(np.float32)),
            Field(TERMINATED, (1,), np.dtype(bool)),
            Field(TRUNCATED, (1,), np.dtype(bool)),
        ]
        for prefix in (("action",), *extra_keys):
            columns += [Field(*leaf) for leaf in under(prefix) if leaf[0] not in [c.key for c in columns]]
        return cls(observations, tuple(columns), frame_stack)

    @cached_property
    def inputs(self) -> list[tuple[Key, tuple[int, ...], np.dtype]]:
        """What a batch must hold: the observations, their successors, then the columns."""
        observations = [(f.key, f.shape, f.dtype) for f in self.observations]
        successors = [(("next", *key), shape, dtype) for key, shape, dtype in observations]
        return observations + successors + [(f.key, f.shape, f.dtype) for f in self.columns]

    @cached_property
    def names(self) -> frozenset[str]:
        """Every part of every key that is read from a batch."""
        return frozenset().union(IS_INIT, TRAJ_IDS, MASK, *(key for key, _, _ in self.inputs))

    def __str__(self) -> str:
        fields = ", ".join(map(str, self.observations + self.columns[3:]))
        return f"{fields} with frame_stack={self.frame_stack}"

    def to_json(self) -> dict[str, Any]:
        return {
            "observations": [field.to_json() for field in self.observations],
            "columns": [field.to_json() for field in self.columns],
            "frame_stack": self.frame_stack,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> ReplayLayout:
        observations, columns = (tuple(map(Field.from_json, saved[n])) for n in ("observations", "columns"))
        return cls(observations, columns, saved["frame_stack"])


def missing(key: Key) -> ValueError:
    return ValueError(f"the batch has no {'.'.join(key)}; pass a batch laid out as a collector's")


def to_arrays(batch: Any, wanted: Container[str] | None = None) -> Arrays:
    """A batch's leaves as `[envs, time, ...]` numpy views. A batch of one dimension is one env's steps.

    With `wanted`, entries under any other name are passed over.
    """
    if isinstance(batch, dict):
        return batch
    if type(batch) is not TensorDict and not isinstance(batch, TensorDictBase):
        raise TypeError(f"expected a TensorDict or a dict of arrays, got {type(batch).__name__}")
    dims = len(batch.batch_size)
    if dims not in (1, 2):
        raise ValueError(f"a batch must have batch_size [envs, time] or [time], got {list(batch.batch_size)}")
    arrays: dict[Key, np.ndarray] = {}
    _gather(batch, (), arrays, wanted)
    return arrays if dims == 2 else {key: array[None] for key, array in arrays.items()}


def _gather(
    node: TensorDictBase, prefix: Key, arrays: dict[Key, np.ndarray], wanted: Container[str] | None
) -> None:
    for name, value in node.items():
        if wanted is None or name in wanted:
            key = prefix + (name,)  # noqa: RUF005 (unpacking is slower)
            kind = type(value)  # the exact types first, since isinstance is slow on both
            if kind is torch.Tensor or (kind is not TensorDict and isinstance(value, torch.Tensor)):
                arrays[key] = to_numpy(value)
            elif kind is TensorDict or isinstance(value, TensorDictBase):
                _gather(value, key, arrays, wanted)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # on another device, part of a graph, or bfloat16
        tensor = tensor.detach().cpu()
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def to_tensordict(arrays: Arrays, batch_size: tuple[int, ...]) -> TensorDict:
    """Nest arrays that are known to start with `batch_size`; checking that would double a sample's cost."""
    size = torch.Size(batch_size)
    root: dict[str, Any] = {}
    for key, array in arrays.items():
        node = root
        for name in key[:-1]:
            node = node.setdefault(name, {})
        node[key[-1]] = torch.from_numpy(array)
    return _wrap(root, size)


def _wrap(node: dict[str, Any], size: torch.Size) -> TensorDict:
    for name, value in node.items():
        if type(value) is dict:
            node[name] = _wrap(value, size)
    return TensorDict._new_unsafe(node, batch_size=size, nested=False)
