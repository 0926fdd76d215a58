"""Whole commands on the CPU, versus the same commands at the last release, which git supplies."""

import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.commands import command
from benchmarks.harness import Result, compare, interleave
from benchmarks.page import ROOT

RELEASE = "316b7cc"
COMMANDS = {
    "PPO, CartPole": "algo=ppo env=cartpole",
    "PPO, HalfCheetah, 40,960 frames": "algo=ppo env=halfcheetah total_frames=40960 eval.every_frames=0",
    "SAC, Pendulum": "algo=sac env=pendulum",
    "DQN, CartPole": "algo=dqn env=cartpole",
}


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(
            ["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True
        ).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        trees = {"ours": ROOT, RELEASE: Path(folder)}
        for tree in trees.values():
            command("total_frames=1024", tree=tree)  # writes the bytecode
        for work, overrides in COMMANDS.items():
            contenders = {name: partial(command, overrides, tree=tree) for name, tree in trees.items()}
            runs = interleave(contenders, rounds=5, warm_up=False)
            rates = {
                name: [run["frames"] / run["wall_seconds"] for run in each] for name, each in runs.items()
            }
            yield compare(work, rates, "ours", RELEASE, "frames/s", target=0.95)
