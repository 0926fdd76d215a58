"""The Python objects that own some work: whether a graph may stand in for them, and when they change."""

import dis
import functools
import sys
from collections import deque
from collections.abc import Mapping
from dataclasses import is_dataclass
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Owners = Mapping[str, object]  # by their dotted paths
State = dict[tuple[str, str], Any]

MAX_DEPTH, MAX_ITEMS = 4, 64
_LIBRARIES = ("builtins", "collectors.", "gymnasium.", "logging", "numpy", "tensordict.", "torch")
HELD_TENSORS = "[...]"  # after an attribute's name, for the tensors inside it
_PURE = {f.__name__ for f in (abs, bool, enumerate, float, int, len, list, max, min, range, sum, tuple, zip)}
_IMPURE = {"IMPORT_NAME", "STORE_ATTR", "STORE_GLOBAL"}
# Torch has no public way to list hooks.
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in MODULE_HOOKS]
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


def modules_of(owner: object, name: str) -> dict[str, object]:
    return dict(owner.named_modules(prefix=name)) if isinstance(owner, nn.Module) else {name: owner}


def opts_in(thing: object) -> bool:
    """Only a class's own body counts: a subclass may have Python state that its parent lacks.

    A package that says `capturable = True` vouches for the `nn.Module` classes in it.
    """
    kind: Any = type(thing)
    return vars(kind).get("capturable") is True or (isinstance(thing, nn.Module) and _is_vouched_for(kind))


@functools.cache
def _is_vouched_for(kind: Any) -> bool:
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


def why_not_still_capturable(first: State, now: State) -> str | None:
    """No class has opted in for a function that was put on an owner later, such as a wrapped method."""
    paths = {path for path, _ in first}
    for (path, name), value in now.items():
        if not isinstance(value, _Callable) or isinstance(value.function, nn.Module) or path not in paths:
            continue
        swapped = value.function != getattr(first.get((path, name)), "function", None)
        if swapped and _constants_of(value.function) is None:
            return f"{path}.{name} is now a function with Python state, which a replay would not call"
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
            state[path, "hooks"] = described_hooks(owner)
        for name, value in attributes.items():
            held: list[int] = []
            state[path, name] = described(value, held)
            if held:
                state[path, name + HELD_TENSORS] = held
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
        return address, value.requires_grad and described_hooks(value)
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
    opaque = kind.__module__.startswith(_LIBRARIES) or _is_vouched_for(kind) or isinstance(value, nn.Module)
    inside = _constants_of(value) if kind is FunctionType else None if opaque else attributes_of(value)
    contents = described(inside, held, depth) if inside else None
    return _Callable(value, contents) if callable(value) else contents


def _hooks(part: Any) -> list[Any]:
    if isinstance(part, Tensor):
        tables = [part._backward_hooks, part._post_accumulate_grad_hooks]
    else:
        tables = [getattr(part, name, None) for name in MODULE_HOOKS]
        tables += GLOBAL_HOOKS if isinstance(part, nn.Module) else ()
    return [hook for table in tables if table for hook in table.values()]


def described_hooks(part: Any) -> list[Any]:
    return [(hook, [described(x, []) for x in _constants_of(hook) or ()]) for hook in _hooks(part)]


def _constants_of(function: Any) -> list[Any] | None:
    """The numbers and tensors that a function refers to; None if it could reach anything else but torch."""
    if isinstance(function, BuiltinFunctionType) and function.__module__ == "torch":
        return []
    if not isinstance(function, FunctionType) or (names := _globals_in(function.__code__)) is None:
        return None
    values = [
        function.__globals__.get(name) for name in names if name in function.__globals__ or name not in _PURE
    ]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    values = [x for x in values if not (isinstance(x, ModuleType) and x.__name__.startswith("torch"))]
    return values if all(isinstance(x, Tensor | int | float) for x in values) else None


@functools.cache
def _globals_in(code: CodeType) -> list[str] | None:
    """Those that it reads; None if it imports, or sets a global or an attribute."""
    inner = [_globals_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    steps = list(dis.get_instructions(code))
    if None in inner or any(step.opname in _IMPURE for step in steps):
        return None
    own = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    return own + [name for names in inner for name in names or ()]
