"""Whole `python -m runner` commands, imports included: which mode wins, and ten times the job."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Result, column, compare, family_megabytes, interleave
from benchmarks.page import ROOT

USUAL = "collector=multisync collector.num_envs=16 collector.frames_per_batch=2048 total_frames=20480"
TENFOLD = {
    "160 envs": "collector.num_envs=160 collector.frames_per_batch=20480 total_frames=204800",
    "1,280 steps a batch": "collector.frames_per_batch=20480 total_frames=204800",
    "a 208-208 network": "algo.hidden=[208,208]",
}


def command(overrides: str, watch_memory: bool = False, tree: Path = ROOT) -> dict[str, Any]:
    """The run's summary, with its `rows`, `wall_seconds` and `peak_megabytes`. `tree` holds the code."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["device=cpu", *overrides.split(), f"hydra.run.dir={folder}"]
        began, peak = time.perf_counter(), 0.0
        with subprocess.Popen(
            [sys.executable, "-m", "runner", *arguments], stdout=subprocess.DEVNULL, cwd=tree
        ) as process:
            while watch_memory and process.poll() is None:
                peak = max(peak, family_megabytes(process.pid))
                time.sleep(0.25)
        seconds = time.perf_counter() - began
        if process.returncode:
            raise RuntimeError(f"the run with {overrides} failed")
        summary = json.loads(Path(folder, "summary.json").read_text())
        rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return summary | {"rows": rows, "wall_seconds": seconds, "peak_megabytes": peak}


def modes() -> Iterator[Result]:
    default = "the default command"
    variants = {default: "", "experiment=fastest_cartpole": "experiment=fastest_cartpole"}
    variants["compile=default, warm cache"] = "compile=default"
    command("compile=default total_frames=512")
    runs = interleave({name: partial(command, text) for name, text in variants.items()}, 3, warm_up=False)
    if min(map(min, column(runs, "eval/return_mean").values())) < 475:
        raise RuntimeError("a run did not solve CartPole")
    for name in list(variants)[1:]:
        work = f"PPO on CartPole, {name}"
        yield compare(work, column(runs, "wall_seconds"), name, default, "s", at_most=True)


def tenfold() -> Iterator[Result]:
    usual = "16 envs, 128 steps, 64-64"
    variants = {usual: "", **TENFOLD}
    contenders = {
        name: partial(command, f"{USUAL} {text} eval.episodes=0", watch_memory=True)
        for name, text in variants.items()
    }
    runs = interleave(contenders, 3, warm_up=False)
    for name in TENFOLD:
        # Ten times the job, with a fifth more for noise.
        for what, key, unit in (
            ("Time for ten batches", "train_seconds", "s"),
            ("Memory", "peak_megabytes", "MB"),
        ):
            yield compare(f"{what}, {name}", column(runs, key), name, usual, unit, 12, at_most=True)


def run() -> Iterator[Result]:
    yield from modes()
    yield from tenfold()
