"""Collectors with two workers versus two bare loops, TorchRL and Gymnasium, and Ray versus processes."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import Any

import gymnasium as gym
import torch

import collectors
from benchmarks.harness import Result, best, compare, interleave, rate
from benchmarks.tasks import CHEETAH, STEPS, Plain, bare_loop, batches_of, make_env, vector_loop
from benchmarks.torchrl_collectors import torchrl_collector

SECONDS, ROUNDS = 0.5, 9
WORKERS, ENVS = 2, 16
KINDS = {"sync": "MultiSyncCollector", "async": "MultiAsyncCollector"}
OUR_SIZES = {"num_workers": WORKERS, "num_envs": ENVS, "seed": 0}


def collecting(collector: Any, kind: str) -> Callable[[], float]:
    """What asynchronous workers collect ahead neither counts for them nor slows the next contender."""
    work, ahead = batches_of(collector), 2 * WORKERS * (kind == "async")

    def measure() -> float:
        frames = sum(work() for _ in range(ahead))
        speed = rate(work, SECONDS)()
        time.sleep(frames / speed)
        return speed

    return measure


@cache
def _bare_contender() -> Callable[[], float]:
    torch.set_num_threads(1)
    return rate(bare_loop(CHEETAH, ENVS // WORKERS), SECONDS)


def bare_rate(_: int) -> float:
    return _bare_contender()()


def gymnasium_vectors(stack: ExitStack) -> dict[str, Callable[[], float]]:
    env = gym.vector.AsyncVectorEnv([partial(make_env, CHEETAH)] * ENVS, copy=False)
    return {"AsyncVectorEnv": rate(vector_loop(stack.enter_context(closing(env)), Plain(CHEETAH)), SECONDS)}


def sixteen_envs() -> Iterator[Result]:
    with ExitStack() as stack:
        pool = stack.enter_context(ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")))
        contenders = {"two bare loops at once": lambda: sum(pool.map(bare_rate, range(WORKERS)))}
        for kind, frames in (("sync", ENVS * STEPS), ("async", ENVS * STEPS // WORKERS)):
            ours = getattr(collectors, KINDS[kind])(
                CHEETAH, Plain(CHEETAH), frames_per_batch=frames, **OUR_SIZES
            )
            theirs = torchrl_collector(KINDS[kind], CHEETAH, Plain(CHEETAH), ENVS, frames)
            contenders[kind] = collecting(stack.enter_context(ours), kind)
            contenders[f"TorchRL, {kind}"] = collecting(stack.enter_context(theirs), kind)
        figures = interleave(contenders | gymnasium_vectors(stack), ROUNDS)
    targets = {"two bare loops at once": 0.9, best(figures, "TorchRL"): 3, "AsyncVectorEnv": 1.5}
    for kind in ("sync", "async"):
        for versus, target in targets.items():
            yield compare(f"{CHEETAH}, {ENVS} envs, {kind}", figures, kind, versus, "frames/s", target)


def on_ray() -> Result:
    arguments, frames = (CHEETAH, Plain(CHEETAH)), ENVS * STEPS
    with (
        collectors.MultiSyncCollector(*arguments, frames_per_batch=frames, **OUR_SIZES) as processes,
        collectors.RayCollector(*arguments, frames_per_batch=frames, **OUR_SIZES) as actors,
    ):
        contenders = {"Ray": collecting(actors, "sync"), "MultiSyncCollector": collecting(processes, "sync")}
        figures = interleave(contenders, ROUNDS)
    return compare(f"{CHEETAH}, {ENVS} envs, two Ray actors", figures, *contenders, "frames/s", 0.8)


def run() -> Iterator[Result]:
    yield from sixteen_envs()
    yield on_ray()
