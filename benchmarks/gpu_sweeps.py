"""On a GPU: the frames per second of 16 seeds of SAC together, versus one run that has the GPU to itself."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.commands import seconds
from benchmarks.gpu_commands import QUIET
from benchmarks.harness import Result
from runner.tracking.metrics_file import read_metrics

SAC = f"{QUIET} algo=sac env=halfcheetah total_frames=24000"  # the first 10,000 frames are random
SEEDS = 16
TARGET = 10_000  # frames per second on an H100 with 16 cores


def steady_rate(overrides: str, seeds: int) -> float:
    """The sum over the jobs of each one's median rate in its second half. They must all run at once."""
    with tempfile.TemporaryDirectory() as folder:
        seconds(["runner", "-m", *overrides.split(), f"seed=range({seeds})", f"hydra.sweep.dir={folder}"])
        jobs = [Path(folder, str(number)) for number in range(seeds)]
        last_start = max((job / "run.json").stat().st_mtime for job in jobs)
        if last_start > min((job / "summary.json").stat().st_mtime for job in jobs):
            raise RuntimeError(
                f"this machine did not run {seeds} jobs at once, so their rates cannot be added"
            )
        logs = [read_metrics(job) for job in jobs]
    return sum(
        statistics.median(x["perf/frames_per_second"] for x in rows[len(rows) // 2 :]) for rows in logs
    )


def run() -> Iterator[Result]:
    alone, work = steady_rate(SAC, 1), f"SAC, HalfCheetah, {SEEDS} seeds"
    for label, more in ((work, ""), (f"{work}, `precision=tf32`", "precision=tf32")):
        together = steady_rate(f"{SAC} {more}", SEEDS)
        yield Result(
            label, "one run at the defaults", "frames/s", together, alone, together / alone, TARGET / alone
        )
