"""Fields of a `Settings` dataclass that know which values make sense."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import field, fields
from typing import Any

from collectors.runtime.checks import require

MAX_REPEATS = 1_000_000


def rule(wanted: str, accepts: Callable[[Any], bool], optional: bool = False) -> Any:
    if optional:
        return rule(f"{wanted}, or null", lambda value: value is None or accepts(value))
    return field(kw_only=True, metadata={"wanted": wanted, "accepts": accepts})


def positive(optional: bool = False) -> Any:
    return rule("a finite number above 0", lambda value: 0 < value < math.inf, optional)


def at_least(low: float, optional: bool = False) -> Any:
    return rule(f"a finite number of {low} or more", lambda value: low <= value < math.inf, optional)


def repeats() -> Any:
    """For how often work is done over. No memory limits it, so a slip would look like a hang."""
    return rule(
        f"a number above 0, up to the limit of {MAX_REPEATS:,}", lambda value: 0 < value <= MAX_REPEATS
    )


def finite(optional: bool = False) -> Any:
    return rule("a finite number", math.isfinite, optional)


def fraction() -> Any:
    return rule("a number from 0 to 1", lambda value: 0 <= value <= 1)


def flag() -> Any:
    return rule("true or false", lambda value: isinstance(value, bool))


def one_of(choices: Iterable[str], optional: bool = False) -> Any:
    names = list(choices)
    return rule(f"one of {', '.join(names)}", lambda value: value in names, optional)


def layer_sizes(optional: bool = False) -> Any:
    return rule("a list of sizes above 0, such as [64,64]", lambda sizes: all(n > 0 for n in sizes), optional)


def factory() -> Any:
    return rule("a _target_ that builds a torch.nn.Module", callable, optional=True)


def with_default(setting: Any, default: Any) -> Any:
    """Gives a field a default, so that a config file may leave it out."""
    return field(default=default, kw_only=True, metadata=setting.metadata)


def optional(settings: Any, name: str) -> Any:
    """Returns a setting that not every class has, or None if this class lacks it."""
    return getattr(settings, name, None)


def check(settings: Any, node: str = "algo") -> None:
    """Refuse, by name, the first setting that breaks its rule."""
    for setting in fields(settings):
        value, rule = getattr(settings, setting.name), setting.metadata
        if "accepts" in rule:
            require(f"{node}.{setting.name}", repr(value), rule["accepts"](value), rule["wanted"])
