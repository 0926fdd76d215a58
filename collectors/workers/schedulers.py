"""Who waits for whom: workers fill a batch together or each its own, on demand or ahead of the learner."""

from __future__ import annotations

from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Protocol

import torch

from collectors.batches.pools import Pool, Slot
from collectors.capture.acting import ACTING_PRIORITY
from collectors.capture.cuda import lease_stream
from collectors.errors import WorkerError
from collectors.inference.central import InferenceServer
from collectors.weights.delayed import DelayedWeights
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
        request = RolloutRequest(slot.index, random_batches > 0, self.strategy.reference())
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


class SecondStreamScheduler:
    """Overlap where this process acts. The caller has only queued its update, so the GPU learns meanwhile.

    A batch is collected on demand, from the weights that were newest when the last one was delivered.
    """

    def __init__(self, scheduler: Scheduler, weights: DelayedWeights, gpu: torch.device | None) -> None:
        """With no `gpu`, rollouts stay on the caller's stream, and so have the lag but do not overlap."""
        self._scheduler, self._weights = scheduler, weights
        self._stream = lease_stream(self, gpu, ACTING_PRIORITY) if gpu else None
        self._delivered: Slot | None = None  # held, as the queued update reads it during the next rollout
        self._settled = False

    def next(self, random_batches: int, batches_left: float) -> tuple[int, Slot]:
        if self._delivered is None:
            self._advance()
        elif self._settled:  # the caller has touched the envs, on its own stream
            self._join_streams()
        try:
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                worker, slot = self._scheduler.next(random_batches, batches_left)
        finally:
            self._join_streams()
        self._weights.advance()
        self._join_streams()
        self._delivered, self._settled = slot, False
        return worker, slot

    def _advance(self) -> None:
        self._join_streams()
        self._weights.advance()
        self._join_streams()

    def _join_streams(self) -> None:
        if self._stream:
            callers = torch.cuda.current_stream(self._stream.device)
            callers.wait_stream(self._stream)
            self._stream.wait_stream(callers)

    def settle(self) -> None:
        self._settled = True

    def discard(self) -> None:
        self._delivered = None


@dataclass
class _Order:
    request: RolloutRequest
    slot: Slot
    unfinished: set[int]  # workers


class PrefetchScheduler:
    """All workers fill each batch together, and go on to the next `ahead` while the caller has one.

    A worker that is so far ahead waits, so the policy's lag is `ahead` at most, for any number of workers.
    """

    def __init__(
        self, supervisor: WorkerSupervisor, pool: Pool, strategy: WeightStrategy, ahead: int
    ) -> None:
        self._supervisor, self._pool, self._strategy, self._ahead = supervisor, pool, strategy, ahead
        self._orders: deque[_Order] = deque()

    def next(self, random_batches: int, batches_left: float) -> tuple[int, Slot]:
        self._top_up(random_batches, batches_left)
        while self._orders[0].unfinished:
            self._receive()
        slot = self._orders.popleft().slot
        self._top_up(random_batches - 1, batches_left - 1)
        return 0, slot

    def _top_up(self, random_batches: int, batches_left: float) -> None:
        while len(self._orders) < min(self._ahead, batches_left):
            slot, workers = self._pool.take(), self._supervisor.workers
            request = RolloutRequest(
                slot.index, len(self._orders) < random_batches, self._strategy.reference()
            )
            self._orders.append(_Order(request, slot, set(workers)))
            for worker in workers:
                self._supervisor.request(worker, request, slot)

    def _owed_by(self, worker: int) -> list[_Order]:
        return [order for order in self._orders if worker in order.unfinished]

    def _receive(self) -> None:
        try:
            worker, report = self._supervisor.receive()
        except WorkerError as error:
            self._supervisor.replace(error)
            for order in self._owed_by(error.worker):
                self._supervisor.request(error.worker, order.request, order.slot)
        else:
            self._supervisor.count(report)
            self._owed_by(worker)[0].unfinished.remove(worker)

    def settle(self) -> None:
        while self._orders and self._orders[-1].unfinished:
            self._receive()

    def discard(self) -> None:
        self.settle()
        while self._orders:
            self._pool.put_back(self._orders.pop().slot)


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
        request = RolloutRequest(slot.index, random, self._strategy.reference())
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
