"""Decides whether an update, or acting, may be captured. A graph must never change the result."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from collectors.graphs import Graphs
from collectors.runtime.python_state import python_state
from runner.algorithms.blocks.state import find_parts

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def opts_in(thing: object) -> bool:
    """Only a class's own body counts: a subclass may have Python state that its parent lacks."""
    return vars(type(thing)).get("capturable") is True


def modules_of(algorithm: Any) -> dict[str, object]:
    """By their dotted paths, with the algorithm itself as `self`."""
    owners: dict[str, object] = {"self": algorithm}
    for name, part in find_parts(algorithm).items():
        if isinstance(part, nn.Module):
            owners |= dict(part.named_modules(prefix=f"self.{name}"))
    return owners


def graphs_for(algorithm: Any) -> Graphs:
    owners = modules_of(algorithm)
    foreign = {name: owner for name, owner in owners.items() if not _is_known_module(owner)}
    setup = algorithm.setup
    graphs = Graphs("the update", setup.graphs, setup.device, functools.partial(python_state, foreign))
    if cause := why_not_capturable(owners):
        graphs.run_eagerly(cause)
    return graphs


def why_not_capturable(owners: Mapping[str, object]) -> str | None:
    for name, owner in owners.items():
        if not (_is_known_module(owner) or opts_in(owner)):
            return f"{type(owner).__qualname__} does not say `capturable = True` in its own body"
        if any(getattr(owner, hooks, None) for hooks in HOOKS):
            return f"{name.removeprefix('self.')} has a hook, which a replay would not call"
    return None


def _is_known_module(owner: object) -> bool:
    return isinstance(owner, nn.Module) and type(owner).__module__.startswith(("torch.nn.", "runner."))
