"""The one way to refuse a setting: by name, with its value and what to use instead."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from collectors.errors import InputError, InputTypeError, SetupError

MAX_WORKERS = 1024
MAX_ENVS = 1_000_000


def require(name: str, value: Any, allowed: bool, wanted: str, problem: str = "is not allowed") -> None:
    if not allowed:
        raise InputError(f"{name}={value} {problem}; use {wanted}")


def require_one_of(name: str, value: Any, options: Collection[Any]) -> None:
    require(name, value, value in options, f"one of {', '.join(map(str, options))}", "is not an option")


def require_count(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise InputTypeError(f"{name}={value!r} must be a whole number")
    require(name, value, int(value) >= least, f"{least} or more", "is too small")
    require(name, value, int(value) <= most, f"{most} or less", f"is over the limit of {most:,}")
    return int(value)


def require_fraction(name: str, value: Any) -> float:
    if not isinstance(value, Real):
        raise InputTypeError(f"{name}={value!r} must be a number from 0 to 1")
    require(name, value, 0 <= float(value) <= 1, "a number from 0 to 1")
    return float(value)


def divide(name: str, value: int, by_name: str, by: int) -> int:
    """`value // by`, refusing a remainder and naming the nearest values that leave none."""
    if value % by:
        below = value - value % by
        nearest = f"{below} or {below + by}" if below else f"{by}"
        raise SetupError(f"{name}={value} is not a multiple of {by_name}={by}; use {nearest}")
    return value // by
