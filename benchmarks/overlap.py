"""Training with and without `collector.overlap`, where collecting a batch takes as long as learning it."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import runner
from benchmarks.harness import Result, column, compare, interleave
from benchmarks.lag import quiet_run

ROUNDS, BATCHES, WARM_UP = 5, 14, 2
COMMON = "env=halfcheetah collector=multisync collector.num_workers=1 collector.num_envs=4 eval.episodes=0"
COMMON += " preset=none compile=off"


class Task(NamedTuple):
    name: str
    overrides: str
    frames_per_batch: int
    effort: str  # the key that an update's length is proportional to
    first_guess: float


TASKS = [
    Task("PPO", "algo=ppo algo.minibatch_size=512", 2048, "algo.epochs", 16),
    Task(
        "SAC", "algo=sac algo.hidden=[64,64] algo.init_random_frames=0", 1024, "algo.updates_per_frame", 0.02
    ),
]


class Stopwatch(runner.Callback):
    def __init__(self) -> None:
        self.laps: list[tuple[float, float]] = []

    def on_batch(self, run: Any, batch: Any) -> None:
        self.laps.append((time.perf_counter(), run.collector.stats()["wait_seconds"]))


def steady(task: Task, effort: float, overlap: bool) -> dict[str, float]:
    """Frames per second, and the learner's seconds per batch spent waiting for it and on all else."""
    watch, size = Stopwatch(), task.frames_per_batch
    settings = f"{task.effort}={effort} collector.overlap={overlap} collector.frames_per_batch={size}"
    quiet_run(
        *f"{COMMON} {task.overrides} {settings} total_frames={BATCHES * size}".split(), callbacks=[watch]
    )
    laps = watch.laps[WARM_UP:]
    seconds, waited = (
        (last - first) / (len(laps) - 1) for first, last in zip(laps[0], laps[-1], strict=True)
    )
    return {"rate": size / seconds, "collect": waited, "update": seconds - waited}


def balanced(task: Task) -> float:
    effort = task.first_guess
    for _ in range(2):
        times = steady(task, effort, overlap=False)
        effort *= times["collect"] / times["update"]
        effort = max(1, round(effort)) if isinstance(task.first_guess, int) else effort
    return effort


def run() -> Iterator[Result]:
    for task in TASKS:
        effort, work, plain = balanced(task), f"{task.name} on HalfCheetah, one worker", "no overlap"
        contenders = {
            plain: partial(steady, task, effort, False),
            "overlap": partial(steady, task, effort, True),
        }
        runs = interleave(contenders, ROUNDS, warm_up=False)
        yield compare(work, column(runs, "rate"), "overlap", plain, "frames/s", 1.7)
        parts = {"update": column(runs, "update")[plain], "its collection": column(runs, "collect")[plain]}
        yield compare(f"{task.name}'s update, with no overlap", parts, *parts, "s")
