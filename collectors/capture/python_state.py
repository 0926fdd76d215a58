"""The Python objects that own some work: whether a graph may stand in for them, and when they change."""

from __future__ import annotations

import functools
import inspect
import sys
from collections import deque
from collections.abc import Mapping
from dataclasses import is_dataclass
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

Owners = Mapping[str, object]  # by their dotted paths
State = dict[tuple[str, str], Any]

MAX_DEPTH, MAX_ITEMS = 4, 64
_LIBRARIES = ("builtins", "collectors.", "gymnasium.", "logging", "numpy", "tensordict.", "torch")
# Torch has no public way to list hooks.
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


def modules_of(owner: object, name: str) -> dict[str, object]:
    return dict(owner.named_modules(prefix=name)) if isinstance(owner, nn.Module) else {name: owner}


def opts_in(thing: object) -> bool:
    """Only a class's own body counts: a subclass may have Python state that its parent lacks.

    A package that says `capturable = True` vouches for the `nn.Module` classes in it.
    """
    kind = type(thing)
    return vars(kind).get("capturable") is True or (isinstance(thing, nn.Module) and _is_vouched_for(kind))


@functools.cache
def _is_vouched_for(kind: type) -> bool:
    package = sys.modules.get(kind.__module__.rpartition(".")[0])
    return kind.__module__.startswith("torch.nn.") or getattr(package, "capturable", None) is True


def why_not_capturable(owners: Owners, trusted: bool = False) -> str | None:
    """With `trusted`, their classes need not opt in."""
    for name, owner in owners.items():
        if not (trusted or opts_in(owner)):
            return f"{type(owner).__qualname__} does not say `capturable = True` in its own body"
        tensors = owner.parameters(recurse=False) if isinstance(owner, nn.Module) else ()
        if not all(_constants_of(hook) is not None for part in (owner, *tensors) for hook in _hooks(part)):
            return f"{name.removeprefix('self.')} has a hook with Python state, which a replay would not call"
    return None


def python_state(owners: Owners) -> State:
    """Each owner's attributes, in a form that compares equal until one changes.

    A class lists in `unread_by_graphs` those that change all the time, and that its work never reads.
    """
    state: State = {}
    for path, owner in owners.items():
        attributes = _attributes(owner)
        if isinstance(owner, nn.Module):
            attributes |= owner._parameters | owner._buffers | owner._modules
            state[path, "hooks"] = _described_hooks(owner)
        for name, value in attributes.items():
            state[path, name] = _described(value)
    return state


def _attributes(owner: object) -> dict[str, Any]:
    unread = _unread_in(type(owner))
    return {name: value for name, value in getattr(owner, "__dict__", {}).items() if name not in unread}


@functools.cache
def _unread_in(kind: type) -> frozenset[str]:
    listed = frozenset(name for base in kind.__mro__ for name in vars(base).get("unread_by_graphs", ()))
    return listed | _MODULE_INTERNALS if issubclass(kind, nn.Module) else listed


def first_change(before: State, after: State) -> str | None:
    if before == after:
        return None
    return ".".join(min(key for key in before | after if before.get(key) != after.get(key)))


def _described(value: Any, depth: int = 0) -> Any:
    """Numbers are looked for in small containers, in optimisers and in a user's helper objects too."""
    if isinstance(value, Tensor):
        return None if depth else (value.data_ptr(), value.requires_grad and _described_hooks(value))
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, list | tuple | dict | set | deque):
        if depth == MAX_DEPTH or len(value) > MAX_ITEMS:
            return len(value)
        return [
            _described(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)
        ]
    if isinstance(value, Optimizer):
        return _described(value.param_groups)
    kind = type(value)
    if callable(value) or (is_dataclass(value) and kind.__dataclass_params__.frozen):
        return _Identity(value)
    if kind.__module__.startswith(_LIBRARIES) or _is_vouched_for(kind):
        return None
    return _described(_attributes(value), depth)


class _Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _hooks(part: Any) -> list[Any]:
    if isinstance(part, Tensor):
        tables = [part._backward_hooks, part._post_accumulate_grad_hooks]
    else:
        tables = [getattr(part, name, None) for name in _MODULE_HOOKS]
    return [hook for table in tables if table for hook in table.values()]


def _described_hooks(part: Any) -> list[Any]:
    return [(hook, [*map(_described, _constants_of(hook) or ())]) for hook in _hooks(part)]


def _constants_of(hook: Any) -> list[Any] | None:
    """The numbers and tensors that a hook refers to; None if it could reach anything else but torch."""
    if isinstance(hook, BuiltinFunctionType) and hook.__module__ == "torch":
        return []
    if not isinstance(hook, FunctionType):
        return None
    names = inspect.getclosurevars(hook)
    values = [*names.nonlocals.values(), *names.globals.values(), *(hook.__defaults__ or ())]
    values = [x for x in values if not (isinstance(x, ModuleType) and x.__name__.startswith("torch"))]
    return values if all(isinstance(x, Tensor | int | float) for x in values) else None
