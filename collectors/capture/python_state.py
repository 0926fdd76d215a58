"""Reads the attributes of the objects that own some work, to see when a graph must be checked again.

Built-in classes keep all their state in attributes, so their graphs need no other check between batches.
A user's code may keep state anywhere, so `Graph` checks it by running it.
"""

import functools
from collections import deque
from dataclasses import is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from collectors.capture.consent import Owners, classes_of, hooks_of, is_torch_function, is_vouched_for

State = dict[tuple[str, str], Any]

MAX_DEPTH, MAX_ITEMS = 4, 64
_LIBRARIES = ("builtins", "collectors.", "gymnasium.", "logging", "numpy", "tensordict.", "torch")
HELD_TENSORS = "[...]"  # after an attribute's name, for the tensors inside it
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


def why_not_still_capturable(first: State, now: State) -> str | None:
    """No class has opted in for a function that was put on an owner or on its class later."""
    paths = {path for path, _ in first}
    for (path, name), value in now.items():
        if not isinstance(value, _Callable) or isinstance(value.function, nn.Module) or path not in paths:
            continue
        swapped = value.function != getattr(first.get((path, name)), "function", None)
        if swapped and not is_torch_function(value.function):
            return f"{path}.{name} was patched in, and a graph would not call it"
    return None


def python_state(owners: Owners) -> State:
    """Each owner's attributes, in a form that compares equal until one changes.

    A class lists in `unread_by_graphs` those that change all the time, and that its work never reads.
    """
    state: State = {}
    for path, owner in owners.items():
        attributes = attributes_of(owner)
        if isinstance(owner, nn.Module):
            attributes |= owner._parameters | owner._buffers | owner._modules
            state[path, "hooks"] = hooks_of(owner)
        for name, value in attributes.items():
            held: list[int] = []
            state[path, name] = described(value, held)
            if held:
                state[path, name + HELD_TENSORS] = held
    for kind in classes_of(owners):
        path, unread = f"{kind.__module__}.{kind.__qualname__}", _unread_in(kind)
        for name, value in vars(kind).items():
            if callable(value):
                state[path, name] = _Callable(value, None)
            elif isinstance(value, int | float) and name not in unread:
                state[path, name] = repr(value)
    return state


def first_change(before: State, after: State) -> str | None:
    if before == after:
        return None
    return ".".join(min(key for key in before | after if before.get(key, ()) != after.get(key, ())))


def attributes_of(owner: object) -> dict[str, Any]:
    kind: Any = type(owner)
    unread = _unread_in(kind)
    return {name: value for name, value in getattr(owner, "__dict__", {}).items() if name not in unread}


@functools.cache
def _unread_in(kind: Any) -> frozenset[str]:
    listed = frozenset(name for base in kind.__mro__ for name in vars(base).get("unread_by_graphs", ()))
    return listed | _MODULE_INTERNALS if issubclass(kind, nn.Module) else listed


class _Callable(NamedTuple):
    function: Any
    holds: Any


def described(value: Any, held: list[int], depth: int = 0) -> Any:
    """It looks into small containers, optimisers and a user's helpers. Their tensors are added to `held`."""
    if isinstance(value, Tensor):
        address = value.data_ptr() if value.layout is torch.strided else id(value)
        if depth:
            return held.append(address)
        return address, value.requires_grad and hooks_of(value)
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.size <= MAX_ITEMS else value.ctypes.data
    if isinstance(value, list | tuple | dict | set | deque):
        if depth == MAX_DEPTH or len(value) > MAX_ITEMS:
            return len(value)
        items = value.values() if isinstance(value, dict) else value
        return [described(item, held, depth + 1) for item in items]
    if isinstance(value, Optimizer):
        return described(value.param_groups, held)
    kind: Any = type(value)
    if isinstance(value, torch.Generator) or (is_dataclass(value) and kind.__dataclass_params__.frozen):
        return id(value), value  # compared by identity, and held so that its id is not reused
    opaque = kind.__module__.startswith(_LIBRARIES) or is_vouched_for(kind) or isinstance(value, nn.Module)
    inside = None if opaque else attributes_of(value)
    contents = described(inside, held, depth) if inside else None
    return _Callable(value, contents) if callable(value) else contents
