"""Refuses settings whose tensors cannot fit, before any is allocated.

Each figure is the least that the built-in networks need, so nothing that could run is refused.
"""

from itertools import pairwise
from typing import Any

import torch

from collectors.errors import InputError
from collectors.runtime.shared_memory import format_bytes, require_memory
from runner.algorithms.blocks import settings as rules

_FLOAT = 4
_COPIES = 3  # of a weight: itself, its gradient, and at least one moment of the optimiser


def require_fit(settings: Any, device: torch.device, samples: bool) -> None:
    """With `samples`, a minibatch is drawn from replay, and so can be larger than all the data."""
    key = "hidden" if rules.optional(settings, "critic_hidden") is None else "critic_hidden"
    hidden, critics = getattr(settings, key), count_in(settings, "critics")
    weights = critics * sum(a * b for a, b in pairwise([1, *hidden, 1]))
    names = [key, "critics"]
    if getattr(settings, "recurrent", None):
        weights += 3 * count_in(settings, "recurrent_size") ** 2
        names.append("recurrent_size")
    _require(weights * _COPIES * _FLOAT, "the networks", settings, names, device)
    if samples:
        rows = settings.minibatch_size * critics * count_in(settings, "sampled_actions")
        names = ["minibatch_size", key, "critics", "sampled_actions"]
        _require(rows * (sum(hidden) * _FLOAT // 2 + _FLOAT), "one update", settings, names, device)


def count_in(settings: Any, name: str, default: int = 1) -> int:
    value = getattr(settings, name, None)
    return (
        value if isinstance(value, int) and value > 0 else default
    )  # a subclass may mean something else by the name


def _require(nbytes: int, what: str, settings: Any, names: list[str], device: torch.device) -> None:
    given = ", ".join(f"algo.{name}={getattr(settings, name)}" for name in names if hasattr(settings, name))
    what, remedy = f"with {given}, {what}", "use smaller sizes"
    if device.type != "cuda":
        require_memory(nbytes, what, remedy)
    elif nbytes > (limit := torch.cuda.get_device_properties(device).total_memory):
        raise InputError(
            f"{what} would take {format_bytes(nbytes)}, and the limit is the {format_bytes(limit)} of "
            f"{device}; {remedy}"
        )
