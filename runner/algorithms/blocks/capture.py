"""Decides whether an algorithm's update may be captured. A graph must never change the result."""

from __future__ import annotations

import functools
from collections import deque
from typing import Any

from torch import nn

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
    setup = algorithm.setup
    graphs = Graphs("the update", setup.graphs, setup.device, functools.partial(_python_state, owners))
    for name, owner in owners.items():
        cls = type(owner)
        ours = isinstance(owner, nn.Module) and cls.__module__.startswith(("torch.nn.", "runner."))
        if not (ours or opts_in(owner)):
            graphs.run_eagerly(f"{cls.__qualname__} does not say `capturable = True` in its own body")
        elif any(getattr(owner, hooks, None) for hooks in HOOKS):
            graphs.run_eagerly(f"{name.removeprefix('self.')} has a hook, which a replay would not call")
    return graphs


def _python_state(owners: dict[str, object]) -> dict[str, Any]:
    return {
        f"{owner_name}.{name}": len(value) if isinstance(value, list | dict | set | deque) else repr(value)
        for owner_name, owner in owners.items()
        for name, value in vars(owner).items()
        if isinstance(value, int | float | str | list | dict | set | deque) and name != "training"
    }
