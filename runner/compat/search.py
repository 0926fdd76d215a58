"""Finds the parts that a subclass keeps inside containers and helper objects."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from runner.algorithms.blocks.descent import Descent

MAX_DEPTH = 5
_OPAQUE = ("builtins", "collectors", "runner", "torch", "tensordict", "gymnasium", "logging")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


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
