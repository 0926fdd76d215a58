"""Collection with more and more workers: versus as many bare loops, and with envs that only sleep."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from benchmarks.harness import Result, compare, interleave, rate
from benchmarks.tasks import CARTPOLE, CHEETAH, STEPS, Plain, Sleeper, batches_of
from benchmarks.workers import ENVS, WORKERS, bare_rate
from collectors import MultiAsyncCollector, MultiSyncCollector

SECONDS, ROUNDS = 0.5, 7
SLEEPERS, SLEEPER_STEPS = 64, 16
KINDS: dict[str, Callable[..., Any]] = {
    "sync": MultiSyncCollector,
    "async": partial(MultiAsyncCollector, batch_from="all_workers", max_backlog=1),
    "async, backlog 4": partial(MultiAsyncCollector, batch_from="all_workers", max_backlog=4),
}


def collecting(collector: Any, seconds: float) -> Callable[[], float]:
    """What was collected ahead is dropped, and what will be is finished before the next contender's turn."""
    work = batches_of(collector)

    def measure() -> float:
        speed = rate(work, seconds)()
        collector.reset()
        return speed

    return measure


def worker_counts() -> list[int]:
    cores = len(os.sched_getaffinity(0))
    return sorted({2**power for power in range(cores.bit_length())} | {cores})


def versus_bare_loops(workers: int) -> Iterator[Result]:
    envs, bare = workers * ENVS // WORKERS, "as many bare loops at once"
    sizes = {"num_workers": workers, "num_envs": envs, "frames_per_batch": envs * STEPS, "seed": 0}
    with ExitStack() as stack:
        pool = stack.enter_context(ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")))
        contenders: dict[str, Callable[[], float]] = {bare: lambda: sum(pool.map(bare_rate, range(workers)))}
        for name in ("sync", "async"):
            collector = stack.enter_context(KINDS[name](CHEETAH, Plain(CHEETAH), **sizes))
            contenders[name] = collecting(collector, SECONDS)
        figures = interleave(contenders, ROUNDS)
    for name in ("sync", "async"):
        work = f"{CHEETAH}, {workers} worker{'s' * (workers > 1)}, {name}"
        yield compare(work, figures, name, bare, "frames/s", 0.9)


def sleepers(name: str) -> Iterator[Result]:
    sizes = {"num_workers": SLEEPERS, "frames_per_batch": SLEEPERS * SLEEPER_STEPS, "seed": 0}
    ideal = SLEEPERS / Sleeper.STEP_SECONDS
    with KINDS[name](Sleeper, Plain(CARTPOLE), **sizes) as collector:
        next(collector)
        for uneven, seconds, target in ((False, 8, 0.9), (True, 15, None)):
            collector.reset()
            collector.set_attr("uneven", uneven)
            speed = rate(batches_of(collector), seconds)()
            work = f"{SLEEPERS} workers that sleep{' unevenly' * uneven}, {name}"
            yield Result(work, "the ideal", "frames/s", speed, ideal, speed / ideal, target)


def run() -> Iterator[Result]:
    for workers in worker_counts():
        yield from versus_bare_loops(workers)
    for name in KINDS:
        yield from sleepers(name)
