"""`snapshot` and `copy`: the policy acts from published weights, which it takes up between rollouts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from collectors.policy.packing import pack, unpack
from collectors.policy.tensors import Weights, point_at, weights_of
from collectors.weights.interface import Plan, Receiver
from collectors.weights.snapshot_store import Board


@dataclass
class _Reader:
    structure: bytes
    board: Board
    seat: int

    def open(self, built: Any) -> Any:
        self.board.unpin(self.seat)  # the worker that this one replaces may have died with a pin
        policy = unpack(self.structure, self.board.snapshots[0].weights) if built is None else built
        self._weights = weights_of(policy)
        self._index: int | None = None
        return policy

    def acquire(self, enclosure: None) -> int:
        index, version = self.board.pin(self.seat)
        if index != self._index:
            point_at(self._weights, self.board.snapshots[index].weights)
            self._index = index
        return version

    def release(self) -> None:
        self.board.unpin(self.seat)


class Snapshots:
    """All workers on a device read one board, or with `private` each has a board of its own."""

    enclosure = None

    def __init__(self, plan: Plan, private: bool = False) -> None:
        self._placed, self._counters, self._private = plan.placed, plan.counters, private
        self._structures = {placed: pack(placed.policy) for placed in dict.fromkeys(plan.placed)}
        # A synchronous collector publishes between rollouts, so one snapshot is enough.
        size = 1 if not plan.asynchronous else 2 if private else 3
        readers = 1 if private else len(plan.placed)
        self._boards: dict[Any, Board] = {}
        for worker, placed in enumerate(plan.placed):
            if self._key(worker) not in self._boards:
                board = Board(plan.weights, placed.device, size, readers, for_workers=not plan.in_process)
                board.write(plan.weights, 0)
                self._boards[self._key(worker)] = board
                if placed.is_copy:
                    point_at(weights_of(placed.policy), board.newest)  # frees the copy rule's own tensors

    def _key(self, worker: int) -> Any:
        return worker if self._private else self._placed[worker].device

    def receiver(self, worker: int) -> Receiver:
        structure = self._structures[self._placed[worker]]
        return _Reader(structure, self._boards[self._key(worker)], 0 if self._private else worker)

    def publish(self, weights: Weights, version: int) -> None:
        for board in self._boards.values():
            self._counters.weight_bytes_copied += board.write(weights, version)

    def published(self) -> Weights:
        return self._boards[self._key(0)].newest
