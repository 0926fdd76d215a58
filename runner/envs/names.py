"""The `env.id` of an env that was given as a Python object. A report takes each id for a task."""

import dataclasses
import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from collectors.errors import InputTypeError

NOT_OF_THE_TASK = re.compile(r"(?i)(^|_)seed$|^(device|render_mode)$")
MAX_DEPTH = 8  # of values within values, which may also go round in a circle


def name_of_env(env: Callable[..., Any]) -> str:
    """`<Maze>`. A lambda's or a partial's name says too little, and gets a digest: `<Maze 3fa2c1>`."""
    if not callable(env):
        remedy = f'the overrides "env=gym", "env.id={env}"' if isinstance(env, str) else "env=lambda: MyEnv()"
        raise InputTypeError(
            f"env must be a class or a function that builds a new env at each call, not {env!r}; use {remedy}"
        )
    name = getattr(getattr(env, "func", env), "__name__", type(env).__name__).strip("<>")
    if name == "lambda" or isinstance(env, functools.partial):
        # Not the values themselves: one may be a password, and the id goes to every logger.
        name += f" {hashlib.sha256(repr(_outline(env)).encode()).hexdigest()[:6]}"
    return f"<{name}>"


def _outline(value: Any, names: tuple[Any, ...] = (), depth: int = 0) -> Any:
    """Plain data that is the same in every process. `names` are the attributes and keys that a lambda reads.

    Only they count of an object that has them, since the rest may be the method's settings.
    """

    def inner(part: Any, names: tuple[Any, ...] = names) -> Any:
        return _outline(part, names, depth + 1)

    if value is None or isinstance(value, int | float | str | bytes | PurePath | Enum):
        return str(value)
    if depth > MAX_DEPTH:
        return None
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return hashlib.sha256(value.tobytes()).hexdigest() if value.ndim else inner(value.item())
    if isinstance(value, list | tuple):
        return [inner(part) for part in value]
    if isinstance(value, set | frozenset):
        return sorted(repr(inner(part)) for part in value)
    if isinstance(value, functools.partial):
        return inner([value.func, value.args, value.keywords], ())
    if isinstance(value, CodeType):
        return inner([value.co_names, value.co_consts])
    if isinstance(value, FunctionType) and value.__name__ == "<lambda>":
        code, around = value.__code__, inspect.getclosurevars(value)
        defaults = {name: x.default for name, x in inspect.signature(value).parameters.items()}
        variables = {**defaults, **around.globals, **around.nonlocals}
        read = (*code.co_names, *(x for x in code.co_consts if isinstance(x, str)))
        return [inner(code), [(key, inner(variables[key], read)) for key in _of_the_task(variables)]]
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__
    fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    keys = [key for key in fields if isinstance(key, str) and key in names]
    if not keys and (isinstance(value, dict) or dataclasses.is_dataclass(value)):
        keys = [*fields]
    return [type(value).__name__, [(inner(key), inner(fields[key])) for key in _of_the_task(keys)]]


def _of_the_task(keys: Iterable[Any]) -> list[Any]:
    return sorted((key for key in keys if not NOT_OF_THE_TASK.search(str(key))), key=str)
