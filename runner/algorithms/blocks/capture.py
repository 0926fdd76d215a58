"""Decides whether an algorithm's update may be captured. A graph must never change the result."""

from __future__ import annotations

import functools
from collections import deque
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from collectors.graphs import Graphs
from runner.algorithms.blocks.state import find_parts

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def opts_in(thing: object) -> bool:
    """Only a class's own body counts: a subclass may have Python state that its parent lacks."""
    return vars(type(thing)).get("capturable") is True


def graphs_for(algorithm: Any) -> Graphs:
    owners: dict[str, object] = {"self": algorithm}
    for name, part in find_parts(algorithm).items():
        if isinstance(part, nn.Module):
            owners |= dict(part.named_modules(prefix=f"self.{name}"))
    foreign = {name: owner for name, owner in owners.items() if not _is_known_module(owner)}
    setup = algorithm.setup
    graphs = Graphs("the update", setup.graphs, setup.device, functools.partial(_python_state, foreign))
    for name, owner in owners.items():
        if name in foreign and not opts_in(owner):
            graphs.run_eagerly(f"{type(owner).__qualname__} does not say `capturable = True` in its own body")
        elif any(getattr(owner, hooks, None) for hooks in HOOKS):
            graphs.run_eagerly(f"{name.removeprefix('self.')} has a hook, which a replay would not call")
    return graphs


def _is_known_module(owner: object) -> bool:
    return isinstance(owner, nn.Module) and type(owner).__module__.startswith(("torch.nn.", "runner."))


def _python_state(owners: dict[str, object]) -> dict[str, Any]:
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
