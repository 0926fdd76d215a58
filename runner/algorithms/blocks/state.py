"""Building, saving and loading an algorithm, whose state is in those of its attributes that are modules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from collectors.errors import InputError
from runner.algorithms.blocks.descent import Descent
from runner.networks.memory import Memory
from runner.networks.mlp import MLP
from runner.storage import migrations


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Initialise weights from `seed`, and leave the caller's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _modules(owner: object) -> dict[str, nn.Module]:
    return {name: part for name, part in vars(owner).items() if isinstance(part, nn.Module)}


def _tensors(owner: object) -> dict[str, Tensor]:
    return {
        key: tensor
        for name, module in _modules(owner).items()
        for key, tensor in module.state_dict(prefix=f"{name}.").items()
    }


def save_modules(owner: object) -> dict[str, Any]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in _tensors(owner).items()}


def load_modules(owner: object, saved: Mapping[str, Tensor]) -> None:
    """Copy in place, since a collector or a graph may use the storage. Nothing changes unless all fits."""
    tensors, saved = _tensors(owner), upgraded(owner, saved)
    check_fit(tensors, saved)
    for name, tensor in tensors.items():
        tensor.copy_(saved[name].to(tensor.device))


def check_fit(tensors: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    for name in {**tensors, **saved}:
        here, there = (list(side[name].shape) if name in side else "absent" for side in (tensors, saved))
        if here != there:
            raise InputError(
                f"{name} is {there} in the checkpoint but {here} with these settings; "
                "keep the algorithm, networks and env that it was trained with"
            )


def upgraded(owner: object, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    state, modules = dict(saved), {}
    for name, module in _modules(owner).items():
        modules.update(module.named_modules(prefix=name, remove_duplicate=False))
    cells = {
        m.cell for name, m in modules.items() if isinstance(m, Memory) and f"{name}.cell.bias_ih" not in state
    }
    for name, module in modules.items():
        if isinstance(module, MLP):
            migrations.upgrade_mlp(module, state, f"{name}.")
        elif isinstance(module, Memory):
            migrations.upgrade_memory(module, state, f"{name}.")
        elif isinstance(module, Descent):
            migrations.upgrade_descent(module, state, f"{name}.", cells)
    return state


class Parts:
    """What an algorithm is made of, for saving and capturing it: those of its attributes that are modules."""

    def __init__(self, algorithm: object) -> None:
        self.algorithm = algorithm

    def find(self) -> dict[str, Any]:
        return _modules(self.algorithm)

    def before_update(self) -> None:
        """The algorithm has been built whole."""

    def after_update(self) -> None:
        """Its optimisers have taken a step or more."""

    def state_dict(self) -> dict[str, Any]:
        return {"tensors": save_modules(self.algorithm)}

    def load_state_dict(self, state: Mapping[str, Any]) -> bool:
        """Returns whether every tensor stayed in place."""
        load_modules(self.algorithm, state["tensors"])
        return True
