"""Who waits for whom: all workers fill one batch together, or each fills its own at its own pace."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Protocol

from collectors.batches.pools import Pool, Slot
from collectors.errors import WorkerError
from collectors.inference.central import InferenceServer
from collectors.weights.interface import WeightStrategy
from collectors.workers.messages import RolloutRequest
from collectors.workers.supervisor import WorkerSupervisor


class Scheduler(Protocol):
    def next(self, random_batches: int, batches_left: float) -> tuple[int, Slot]:
        """The first worker that wrote it and a filled slot. The counts include this batch."""

    def settle(self) -> None:
        """Wait until no rollout is under way."""

    def discard(self) -> None:
        """Settle, and drop what was collected but not delivered."""


@dataclass
class SyncScheduler:
    supervisor: WorkerSupervisor
    pool: Pool
    strategy: WeightStrategy
    server: InferenceServer | None

    def next(self, random_batches: int, batches_left: float) -> tuple[int, Slot]:
        supervisor, slot = self.supervisor, self.pool.take()
        request = RolloutRequest(slot.index, random_batches > 0, self.strategy.weights_ref)
        todo, server = set(supervisor.workers), None if request.random else self.server
        while todo:
            for worker in todo:
                supervisor.request(worker, request, slot)
            # A replaced worker writes all its rows again, so nothing half-written is delivered.
            redo = server.serve(supervisor, slot.arrays, todo) if server else set()
            todo -= redo
            while todo:
                try:
                    worker, report = supervisor.receive()
                    supervisor.count(report)
                except WorkerError as error:
                    supervisor.replace(error)
                    worker = error.worker
                    redo |= todo & {worker}
                todo.discard(worker)
            todo = redo
        return 0, slot

    def settle(self) -> None:
        """Workers run only inside `next`."""

    discard = settle


class AsyncScheduler:
    """Each worker has up to `backlog` batches under way or waiting, and gets a request as one is taken."""

    def __init__(
        self, supervisor: WorkerSupervisor, pool: Pool, strategy: WeightStrategy, backlog: int
    ) -> None:
        self._supervisor, self._pool, self._strategy, self._backlog = supervisor, pool, strategy, backlog
        self._requested: list[deque[tuple[RolloutRequest, Slot]]] = [deque() for _ in supervisor.workers]
        self._finished: list[tuple[float, int, RolloutRequest, Slot]] = []

    def next(self, random_batches: int, batches_left: float) -> tuple[int, Slot]:
        self._top_up(random_batches, batches_left)
        while self._receive(wait=not self._finished):
            pass
        first = min(self._finished, key=lambda entry: entry[0])
        self._finished.remove(first)
        _, worker, request, slot = first
        self._top_up(random_batches - request.random, batches_left - 1)
        return worker, slot

    def _top_up(self, random_batches: int, batches_left: float) -> None:
        open_requests = [request for queue in self._requested for request, _ in queue]
        held = [len(queue) for queue in self._requested]
        for _, worker, request, _ in self._finished:
            open_requests.append(request)
            held[worker] += 1
        random_batches -= sum(request.random for request in open_requests)
        while sum(held) < batches_left and min(held) < self._backlog:
            worker = held.index(min(held))
            self._request(worker, random_batches > 0, self._pool.take())
            held[worker] += 1
            random_batches -= 1

    def _request(self, worker: int, random: bool, slot: Slot) -> None:
        request = RolloutRequest(slot.index, random, self._strategy.weights_ref)
        self._requested[worker].append((request, slot))
        self._supervisor.request(worker, request, slot)

    def _receive(self, wait: bool) -> bool:
        try:
            answer = self._supervisor.backend.receive(wait=wait)
        except WorkerError as error:
            self._supervisor.replace(error)
            unfinished, self._requested[error.worker] = self._requested[error.worker], deque()
            for request, slot in unfinished:
                self._request(error.worker, request.random, slot)
            return True
        if answer is not None:
            worker, report = answer
            self._supervisor.count(report)
            self._finished.append((report.finished_at, worker, *self._requested[worker].popleft()))
        return answer is not None

    def settle(self) -> None:
        while any(self._requested):
            self._receive(wait=True)

    def discard(self) -> None:
        self.settle()
        while self._finished:
            self._pool.put_back(self._finished.pop()[-1])
