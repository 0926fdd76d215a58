"""Building, saving and loading an algorithm, whose state is in those of its attributes that are modules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Initialise weights from `seed`, and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _tensors(owner: object) -> dict[str, Tensor]:
    modules = {name: part for name, part in vars(owner).items() if isinstance(part, nn.Module)}
    return {
        key: tensor
        for name, module in modules.items()
        for key, tensor in module.state_dict(prefix=f"{name}.").items()
    }


def save_modules(owner: object) -> dict[str, Any]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in _tensors(owner).items()}


def load_modules(owner: object, saved: Mapping[str, Tensor]) -> None:
    """Copy in place, since a collector may share the storage. Nothing changes unless everything fits."""
    tensors = _tensors(owner)
    for name in {**tensors, **saved}:
        here, there = (list(side[name].shape) if name in side else "absent" for side in (tensors, saved))
        if here != there:
            raise ValueError(
                f"{name} is {there} in the checkpoint but {here} with these settings; "
                "keep the algorithm, networks and env that it was trained with"
            )
    for name, tensor in tensors.items():
        tensor.copy_(saved[name].to(tensor.device))
