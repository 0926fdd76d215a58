"""Who waits for whom: all workers fill one batch together, or each fills its own at its own pace."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Protocol

from collectors.batches.pools import Pool, Slot
from collectors.errors import WorkerError
from collectors.inference.central import Server
from collectors.weights.interface import Strategy
from collectors.workers.messages import Order
from collectors.workers.supervisor import Crew


class Schedule(Protocol):
    def next(self, random_batches: int, batches_left: float) -> tuple[int, Slot]:
        """The first worker that wrote it and a filled slot. The counts include this batch."""

    def settle(self) -> None:
        """Wait until no rollout is under way."""

    def discard(self) -> None:
        """Settle, and drop what was collected but not delivered."""


@dataclass
class Lockstep:
    crew: Crew
    pool: Pool
    strategy: Strategy
    server: Server | None

    def next(self, random_batches: int, batches_left: float) -> tuple[int, Slot]:
        crew, slot = self.crew, self.pool.take()
        order = Order(slot.index, random_batches > 0, self.strategy.enclosure)
        todo = set(crew.workers)
        while todo:
            for worker in todo:
                crew.order(worker, order, slot)
            # A replaced worker writes all its rows again, so nothing half-written is delivered.
            redo = self.server.serve(crew, slot.arrays, todo) if self.server and not order.random else set()
            todo -= redo
            while todo:
                try:
                    worker, report = crew.receive()
                    crew.count(report)
                except WorkerError as error:
                    crew.replace(error)
                    worker = error.worker
                    redo |= todo & {worker}
                todo.discard(worker)
            todo = redo
        return 0, slot

    def settle(self) -> None:
        """Workers run only inside `next`."""

    discard = settle


class FirstCome:
    """Each worker has up to `backlog` batches ordered or waiting, and gets an order as one is delivered."""

    def __init__(self, crew: Crew, pool: Pool, strategy: Strategy, backlog: int) -> None:
        self._crew, self._pool, self._strategy, self._backlog = crew, pool, strategy, backlog
        self._ordered: list[deque[tuple[Order, Slot]]] = [deque() for _ in crew.workers]
        self._finished: list[tuple[float, int, Order, Slot]] = []

    def next(self, random_batches: int, batches_left: float) -> tuple[int, Slot]:
        self._top_up(random_batches, batches_left)
        while self._receive(wait=not self._finished):
            pass
        first = min(self._finished, key=lambda entry: entry[0])
        self._finished.remove(first)
        _, worker, order, slot = first
        self._top_up(random_batches - order.random, batches_left - 1)
        return worker, slot

    def _top_up(self, random_batches: int, batches_left: float) -> None:
        open_orders = [order for queue in self._ordered for order, _ in queue]
        held = [len(queue) for queue in self._ordered]
        for _, worker, order, _ in self._finished:
            open_orders.append(order)
            held[worker] += 1
        random_batches -= sum(order.random for order in open_orders)
        while sum(held) < batches_left and min(held) < self._backlog:
            worker = held.index(min(held))
            self._order(worker, random_batches > 0, self._pool.take())
            held[worker] += 1
            random_batches -= 1

    def _order(self, worker: int, random: bool, slot: Slot) -> None:
        order = Order(slot.index, random, self._strategy.enclosure)
        self._ordered[worker].append((order, slot))
        self._crew.order(worker, order, slot)

    def _receive(self, wait: bool) -> bool:
        try:
            answer = self._crew.team.receive(wait=wait)
        except WorkerError as error:
            self._crew.replace(error)
            unfinished, self._ordered[error.worker] = self._ordered[error.worker], deque()
            for order, slot in unfinished:
                self._order(error.worker, order.random, slot)
            return True
        if answer is not None:
            worker, report = answer
            self._crew.count(report)
            self._finished.append((report.finished_at, worker, *self._ordered[worker].popleft()))
        return answer is not None

    def settle(self) -> None:
        while any(self._ordered):
            self._receive(wait=True)

    def discard(self) -> None:
        self.settle()
        while self._finished:
            self._pool.put_back(self._finished.pop()[-1])
