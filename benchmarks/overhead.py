"""What logging (to an offline W&B run) and checkpoints cost at their defaults."""

import contextlib
import io
import json
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Result, compare, interleave
from runner.cli.main import main
from runner.tracking.metrics_file import read_metrics

# The default is a checkpoint a minute, which these runs would never reach, so each saves once half-way.
WORK = {  # the overrides, and the rounds
    "PPO on CartPole": ("algo=ppo checkpoint.every_frames=32768", 9),
    "PPO on CartPole, 8 times as long": ("algo=ppo total_frames=524288 checkpoint.every_frames=262144", 5),
    # The smallest batches in use. The run is cut short, but logs at the pace of a whole one.
    "DQN on CartPole, 4 frames a batch": (
        "algo=dqn collector.num_envs=1 collector.frames_per_batch=4 "
        "total_frames=6000 log_every_frames=500 checkpoint.every_frames=3000",
        9,
    ),
}
WITHOUT = "logger=none checkpoint.keep=0 log_every_frames=1e9"


def train_seconds(overrides: str, shares: list[float]) -> float:
    """Also notes the run's time over that of its collection and updates, which noise cannot skew."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        if main([*overrides.split(), "device=cpu", "eval.episodes=0", f"hydra.run.dir={scratch}"]):
            raise RuntimeError(f"the run with {overrides} failed")
        seconds = json.loads(Path(scratch, "summary.json").read_text())["train_seconds"]
        last = read_metrics(Path(scratch))[-1]
    shares.append(seconds / (last["perf/collect_seconds"] + last["perf/update_seconds"]))
    return seconds


def run() -> Iterator[Result]:
    train_seconds("total_frames=1 logger=none", [])  # warms up
    for work, (overrides, rounds) in WORK.items():
        shares: list[float] = []
        contenders = {
            "defaults": partial(train_seconds, f"{overrides} logger.mode=offline", shares),
            "the same run without them": partial(train_seconds, f"{overrides} {WITHOUT}", []),
        }
        figures = interleave(contenders, rounds, warm_up=False)
        name = f"Logging and checkpoints, {work}"
        yield compare(name, figures, *contenders, "s", target=1.03, at_most=True)
        seconds, share = statistics.median(figures["defaults"]), statistics.median(shares)
        yield Result(name, "its own collection and updates", "s", seconds, seconds / share, share, 1.03, True)
