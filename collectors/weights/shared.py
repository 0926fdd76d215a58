"""`shared`: the policy acts from the learner's own storage, or from the one copy that the copy rule made."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from collectors.policy.packing import pack, unpack
from collectors.policy.tensors import Weights, send_weights, weights_of
from collectors.runtime.devices import synchronize
from collectors.runtime.shared_memory import SharedBlock
from collectors.weights.interface import WeightPlan, WeightReceiver
from collectors.weights.sharing import SharedInPlace


@dataclass
class _SharedReceiver:
    version: SharedBlock
    weights_move_meanwhile: bool = False
    policy: Any = None
    packed: tuple[bytes, SharedInPlace] | None = None

    def open(self, built: Any) -> Any:
        self._version = self.version.array((1,), np.int64)
        return unpack(self.packed[0], self.packed[1].weights) if self.packed else self.policy

    def acquire(self, weights_ref: None) -> Any:
        return self._version if self.weights_move_meanwhile else int(self._version[0])

    def release(self) -> None:
        """Nothing was reserved."""


class InProcessWeights:
    """The placed policies themselves act, in the learner's process."""

    def __init__(self, plan: WeightPlan) -> None:
        self._plan = plan
        self._distinct = list(dict.fromkeys(plan.placed))
        self._block = SharedBlock.allocate(8)
        self._version = self._block.array((1,), np.int64)

    def receiver(self, worker: int) -> WeightReceiver:
        return _SharedReceiver(
            self._block, policy=self._plan.placed[worker].policy if self._plan.in_process else None
        )

    def reference(self) -> None:
        """There is only one set of weights."""

    def publish(self, weights: Weights, version: int) -> None:
        for placed in self._distinct:
            self._plan.counters.weight_bytes_copied += send_weights(weights, weights_of(placed.policy))
        self._version[0] = version

    def published(self) -> Weights:
        return weights_of(self._distinct[0].policy)


class SharedWeights(InProcessWeights):
    """Workers map the storage of the placed policies."""

    def __init__(self, plan: WeightPlan) -> None:
        super().__init__(plan)
        structures = {placed: pack(placed.policy) for placed in self._distinct}
        self._packed = {
            p: (structure, SharedInPlace(weights_of(p.policy))) for p, structure in structures.items()
        }
        for placed in structures:
            synchronize(placed.device)

    def receiver(self, worker: int) -> WeightReceiver:
        return _SharedReceiver(
            self._block, self._plan.asynchronous, packed=self._packed[self._plan.placed[worker]]
        )

    def publish(self, weights: Weights, version: int) -> None:
        # Usually nothing moves. But a buffer that was assigned anew has left the shared storage.
        for placed, (_, memory) in self._packed.items():
            self._plan.counters.weight_bytes_copied += send_weights(weights, memory.weights)
            synchronize(placed.device)
        self._version[0] = version

    def published(self) -> Weights:
        return self._packed[self._plan.placed[0]][1].weights
