"""A strategy has two halves: one publishes beside the learner, and one receives where the policy acts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from collectors.policy.copy_rule import Placed
from collectors.policy.tensors import Weights
from collectors.runtime.counters import Counters


@dataclass(frozen=True)
class Plan:
    """What a strategy is built from."""

    placed: Sequence[Placed]  # one per worker; the policy is None where workers build their own
    weights: Weights  # the values to start from
    in_process: bool
    asynchronous: bool
    counters: Counters


class Receiver(Protocol):
    def open(self, built: Any) -> Any:
        """The policy to act with. `built` is what the worker's `policy_factory` made, or None."""

    def acquire(self, enclosure: Any) -> Any:
        """Take up the weights for one rollout, and return their version as `Stepper.run` takes it."""

    def release(self) -> None: ...


class Strategy(Protocol):
    enclosure: Any  # sent along with each order, where workers share no memory with the learner

    def receiver(self, worker: int) -> Receiver: ...

    def publish(self, weights: Weights, version: int) -> None: ...

    def published(self) -> Weights: ...
