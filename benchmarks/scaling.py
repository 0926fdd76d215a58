"""Collection with more and more workers: versus as many bare loops, and with envs that only sleep."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.harness import Result, compare, interleave, rate
from benchmarks.tasks import CARTPOLE, CHEETAH, STEPS, Plain, batches_of
from benchmarks.workers import ENVS, WORKERS, bare_rate
from collectors import MultiAsyncCollector, MultiSyncCollector

SECONDS, ROUNDS = 0.5, 7
SLEEPERS, STEP_SECONDS, SLEEPER_STEPS = 64, 0.02, 16
KINDS: dict[str, Callable[..., Any]] = {
    "sync": MultiSyncCollector,
    "async": partial(MultiAsyncCollector, batch_from="all_workers", max_backlog=1),
    "async, backlog 4": partial(MultiAsyncCollector, batch_from="all_workers", max_backlog=4),
}


class Sleeper(gym.Env):
    """Has CartPole's spaces. If `uneven`, a step's length is drawn from an exponential distribution."""

    observation_space = gym.spaces.Box(-1, 1, (4,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, uneven: bool) -> None:
        self._uneven, self._observation = uneven, np.zeros(4, np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self._observation, {}

    def step(self, action: Any) -> Any:
        time.sleep(self.np_random.exponential(STEP_SECONDS) if self._uneven else STEP_SECONDS)
        return self._observation, 0.0, False, False, {}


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


def sleepers(name: str, uneven: bool) -> Result:
    sizes = {"num_workers": SLEEPERS, "frames_per_batch": SLEEPERS * SLEEPER_STEPS, "seed": 0}
    with KINDS[name](partial(Sleeper, uneven), Plain(CARTPOLE), **sizes) as collector:
        next(collector)
        collector.reset()
        speed = rate(batches_of(collector), 10 if uneven else 5)()
    ideal, work = SLEEPERS / STEP_SECONDS, f"{SLEEPERS} workers that sleep{' unevenly' * uneven}, {name}"
    return Result(work, "the ideal", "frames/s", speed, ideal, speed / ideal, None if uneven else 0.9)


def run() -> Iterator[Result]:
    for workers in worker_counts():
        yield from versus_bare_loops(workers)
    yield from (sleepers(name, uneven=False) for name in ("sync", "async"))
    yield from (sleepers(name, uneven=True) for name in KINDS)
