"""Which strategies there are, and which one `auto` means."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from collectors.weights.interface import WeightPlan, WeightStrategy
from collectors.weights.shared import InProcessWeights, SharedWeights
from collectors.weights.snapshot import SnapshotWeights

STRATEGIES: dict[str, Callable[[WeightPlan], WeightStrategy]] = {
    "shared": lambda plan: InProcessWeights(plan) if plan.in_process else SharedWeights(plan),
    "snapshot": SnapshotWeights,
    "central": InProcessWeights,
    "copy": partial(SnapshotWeights, private=True),
}


def require_allowed(name: str, allowed: Sequence[str], setup: str) -> None:
    if name != "auto" and name not in allowed:
        problem = f"makes no sense for {setup}" if name in STRATEGIES else "is not a strategy"
        raise ValueError(f"weights={name} {problem}; use auto, {', '.join(allowed)}")


def choose(name: str, allowed: Sequence[str], prefers_central: bool) -> str:
    """`auto` is the first that a collector allows, unless the policy is better run centrally."""
    if name != "auto":
        return name
    return "central" if prefers_central and "central" in allowed else allowed[0]
