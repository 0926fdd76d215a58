"""Whole `python -m runner` commands versus a whole Stable-Baselines3 script that does the same work."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.harness import Result, compare, interleave
from benchmarks.page import ROOT

PEER = "Stable-Baselines3"
WHOLE_UPDATES = "collector.frames_per_batch=80"  # the peer cannot carry a part of an update to the next batch
ROWS = {  # the overrides, the rounds and the target
    "PPO, CartPole, 100k frames": ("total_frames=100000", 5, 2.5),
    "DQN, CartPole, 50k frames": ("algo=dqn", 3, 2.5),
    "SAC, HalfCheetah, 100k frames": (f"algo=sac env=halfcheetah {WHOLE_UPDATES} total_frames=100000", 1, 2),
    "TD3, HalfCheetah, 100k frames": ("algo=td3 env=halfcheetah total_frames=100000", 1, 2),
    "PPO, HalfCheetah, 1M frames": ("env=halfcheetah preset=none collector.num_envs=4", 1, 4),
}


def seconds(module: str, *arguments: str) -> float:
    """From `python` to exit, with nothing compiled beforehand. `{}` in an argument is a new folder."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", module, *(x.format(f"{folder}/run") for x in arguments)]
        cold = os.environ | {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache"}
        began = time.perf_counter()
        subprocess.run(command, cwd=ROOT, env=cold, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - began


def at_once(contenders: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
    """One long round has no turns to even out the machine's noise, so both sides meet the same noise."""
    with ThreadPoolExecutor() as pool:
        running = {name: pool.submit(contender) for name, contender in contenders.items()}
    return {name: [time_taken.result()] for name, time_taken in running.items()}


def measure(work: str, overrides: list[str], rounds: int, target: float) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        config, show = Path(folder, "config.yaml"), [sys.executable, "-m", "runner", "--cfg", "job"]
        config.write_bytes(subprocess.check_output([*show, *overrides], cwd=ROOT))
        contenders = {
            "ours": partial(seconds, "runner", *overrides, "device=cpu", "hydra.run.dir={}"),
            PEER: partial(seconds, "benchmarks.sb3_script", str(config), "{}"),
        }
        times = interleave(contenders, rounds, warm_up=False) if rounds > 1 else at_once(contenders)
    speedup, title = compare(work, times, PEER, "ours", "s"), f"{work}, {rounds} round{'s' * (rounds > 1)}"
    return Result(title, PEER, "s", speedup.theirs, speedup.ours, speedup.ratio, target)


def run() -> Iterator[Result]:
    for work, (overrides, rounds, target) in ROWS.items():
        yield measure(work, overrides.split(), rounds, target)
