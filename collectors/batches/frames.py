"""Observations that stay on the policy's device once acting has sent them, to be transferred only once."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from collectors.batches.arrays import torch_dtype
from collectors.batches.layout import BatchLayout, Field, Key

# Gives the `[envs, time, ...]` tensors of the slot with this index, under their `resident` keys.
FrameMemory = Callable[[int], Mapping[Key, Tensor]]


def resident(key: Key) -> Key:
    """Where a slot holds the device's copy of an observation. No batch that is handed out has this key."""
    return ("resident", *key)


def indexable(fields: Mapping[Key, Field]) -> list[Key]:
    """Torch can copy the wider unsigned integers, but not index them."""
    return [key for key, (_, dtype) in fields.items() if dtype.kind != "u" or dtype.itemsize == 1]


def no_frames(slot: int) -> dict[Key, Tensor]:
    return {}


def new_frames(layout: BatchLayout, keys: Sequence[Key], device: torch.device) -> dict[Key, Tensor]:
    size, frames = (layout.envs, layout.steps), {}
    for key in keys:
        shape, dtype = layout.fields[key]
        frames[resident(key)] = torch.empty(size + shape, dtype=torch_dtype(dtype), device=device)
    return frames
