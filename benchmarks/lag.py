"""Asynchronous PPO with more and more workers: the frames that it skips, and those that it needs."""

import statistics
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import runner

HEAD = (
    "| Collector | Workers | Mean lag | Stale | Frames to solve | Middle half "
    "| Versus `multisync` |\n"
    "|---|--:|--:|--:|--:|--:|--:|"
)
SEEDS, SOLVED, EVERY, IN_A_ROW = range(11), 475, 2048, 3
MAX_STALE, MAX_RATIO = 0.05, 1.5
VARIANTS = [  # overrides of `collector=multiasync`, and workers
    *(("", workers) for workers in (2, 8, 16)),
    ("collector.max_backlog=2", 16),
    ("collector.batch_from=one_worker", 16),
]


def quiet_run(*overrides: str, callbacks: Sequence[object] = ()) -> runner.Result:
    with tempfile.TemporaryDirectory() as folder:
        bare = "device=cpu", "logger=none", "checkpoint.keep=0"
        return runner.train(*bare, *overrides, callbacks=callbacks, folder=folder)


class StopOnceSolved(runner.Callback):
    """One good evaluation of CartPole may be luck, so it takes several in a row."""

    def __init__(self) -> None:
        self.streak = 0

    def on_evaluation(self, run: Any, scores: dict[str, float]) -> None:
        self.streak = self.streak + 1 if scores["eval/return_mean"] >= SOLVED else 0
        if self.streak == IN_A_ROW:
            run.stop()


def measure(overrides: str) -> tuple[float, float, list[int]]:
    """The mean lag and stale share, and each seed's frames up to the first evaluation of its streak."""
    rows, frames = [], []
    for seed in SEEDS:
        stop = StopOnceSolved()
        result = quiet_run(*overrides.split(), f"seed={seed}", f"eval.every_frames={EVERY}", callbacks=[stop])
        rows += result.metrics
        frames.append(result.summary["frames"] - EVERY * max(stop.streak - 1, 0))
    lag, stale = (
        statistics.fmean(row[f"train/{n}"] for row in rows) for n in ("policy_lag", "stale_fraction")
    )
    return lag, stale, frames


def row(name: str, workers: int, figures: tuple[float, float, list[int]], needed: float) -> str:
    lag, stale, frames = figures
    low, median, high = statistics.quantiles(frames, method="inclusive")
    return (
        f"| {name} | {workers} | {lag:.1f} | {stale:.0%} | {median:,.0f} | {low:,.0f} to {high:,.0f} | "
        f"{median / needed:.2f} |"
    )


def run() -> Iterator[str]:
    baseline = measure("collector=multisync")
    needed = statistics.median(baseline[-1])
    yield row("`multisync`", 2, baseline, needed)
    for overrides, workers in VARIANTS:
        figures = measure(f"collector=multiasync collector.num_workers={workers} {overrides}")
        name = "`multiasync`" + f", `{overrides.removeprefix('collector.')}`" * bool(overrides)
        yield row(name, workers, figures, needed)
        if not overrides:
            met = figures[1] < MAX_STALE and statistics.median(figures[2]) / needed <= MAX_RATIO
            print(f"{'met' if met else 'MISSED'}: stale < {MAX_STALE:.0%}, ratio ≤ {MAX_RATIO}")
