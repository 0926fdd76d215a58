"""Building, saving and loading an algorithm, whose state is in those of its attributes that are modules."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from collectors.errors import InputError
from runner.algorithms.blocks.descent import Descent
from runner.networks.memory import Memory
from runner.networks.mlp import MLP
from runner.storage import migrations

MAX_DEPTH = 5
_OPAQUE = ("builtins", "collectors", "runner", "torch", "tensordict", "gymnasium", "logging")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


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


def find_parts(owner: object) -> dict[str, Any]:
    """Modules, tensors that learn, optimisers and schedulers, each once, by their dotted paths from `owner`.

    It looks inside containers, modules and a user's helper objects, but not at what a module has registered.
    """
    parts: dict[str, Any] = {}
    seen, level = {id(owner)}, list(vars(owner).items())
    for _ in range(MAX_DEPTH):
        below = []
        for name, value in sorted(level, key=lambda item: not isinstance(item[1], nn.Module)):
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, nn.Module):
                seen.update(map(id, [*value.modules(), *value.parameters()]))
            learns = isinstance(value, Tensor) and value.requires_grad and value.is_leaf
            if learns or isinstance(value, nn.Module | Optimizer | LRScheduler):
                parts[name] = value
            below += [
                (f"{name}.{key}", item)
                for key, item in _contents(value)
                if not isinstance(item, int | float | str)
            ]
        level = below
    return parts


def _contents(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, nn.Module):
        return [
            (f"{path}.{name}".lstrip("."), item)
            for path, module in value.named_modules()
            if not isinstance(module, Descent)
            for name, item in vars(module).items()
            if name not in _MODULE_INTERNALS
        ]
    if isinstance(value, dict | list | tuple):
        return value.items() if isinstance(value, dict) else enumerate(value)
    package = type(value).__module__.partition(".")[0]
    opaque = package in _OPAQUE or isinstance(value, type | Tensor | Optimizer | LRScheduler)
    return () if opaque else getattr(value, "__dict__", {}).items()
