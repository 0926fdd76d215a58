"""PPO's returns with and without `collector.overlap`, on the same seeds."""

import statistics
from collections.abc import Iterator

from benchmarks.lag import quiet_run

HEAD = (
    "| Task | Frames | Each seed | Each seed, overlapped | Median | Median, overlapped "
    "| Within the seeds' range |\n"
    "|---|--:|---|---|--:|--:|---|"
)
TASKS = {  # overrides, and seeds
    "CartPole": ("env=cartpole", 7),
    "Pendulum": ("env=pendulum", 5),
    "HalfCheetah": ("env=halfcheetah preset=none collector.num_envs=4 total_frames=200000", 3),
}
COMMON = "collector=multisync", "collector.num_workers=1", "eval.every_frames=0", "eval.episodes=16"


def run() -> Iterator[str]:
    for task, (overrides, seeds) in TASKS.items():
        returns = []
        for overlap in ("false", "true"):
            arguments = *COMMON, *overrides.split(), f"collector.overlap={overlap}"
            summaries = [quiet_run(*arguments, f"seed={seed}").summary for seed in range(seeds)]
            returns.append([summary["eval/return_mean"] for summary in summaries])
        plain, overlapped = returns
        middle = statistics.median(overlapped)
        verdict = "**below**" if middle < min(plain) else "above" if middle > max(plain) else "yes"
        each = " | ".join(", ".join(f"{value:.0f}" for value in values) for values in returns)
        medians = f"{statistics.median(plain):.0f} | {middle:.0f}"
        yield f"| {task} | {summaries[0]['frames']:,} | {each} | {medians} | {verdict} |"
