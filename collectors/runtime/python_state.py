"""The Python values that captured work could read or change, as a replay would not."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor


def python_state(owners: Mapping[str, object]) -> dict[str, Any]:
    """Each owner's attributes, in a form that compares equal until one changes."""
    state: dict[str, Any] = {}
    for owner_name, owner in owners.items():
        for name, value in vars(owner).items():
            if isinstance(value, list | dict | set | deque):
                state[f"{owner_name}.{name}"] = len(value)
            elif isinstance(value, int | float | str) and name != "training":
                state[f"{owner_name}.{name}"] = repr(value)
            elif isinstance(value, Tensor) or name == "settings":
                state[f"{owner_name}.{name}"] = _Identity(value)
    return state


@dataclass(eq=False)
class _Identity:
    """Holding the value also keeps alive the memory that a graph reads."""

    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value
