"""Whole `python -m runner` commands versus whole Stable-Baselines3 and SBX scripts that do the same work."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.commands import PEERS, config_file, seconds
from benchmarks.harness import Result, Rounds, compare, interleave

SB3 = "Stable-Baselines3"
SHORT = {
    "PPO, CartPole, 100k frames": ("total_frames=100000", 3),
    "DQN, CartPole, 50k frames": ("algo=dqn", 3),
}


def cold(command: list[str]) -> float:
    return seconds(command, TORCHINDUCTOR_CACHE_DIR="FOLDER.cache")


def times_of(overrides: str, rounds: int, also_warm: bool) -> Rounds:
    arguments = [*overrides.split(), "device=cpu"]
    ours = ["runner", *arguments, "hydra.run.dir=FOLDER"]
    with config_file(arguments) as config, tempfile.TemporaryDirectory() as cache:
        contenders = {
            "cold": partial(cold, ours),
            SB3: partial(seconds, ["benchmarks.peer_script", "stable_baselines3", "FOLDER", config]),
            "SBX": partial(seconds, ["benchmarks.peer_script", "sbx", "FOLDER", config], PEERS),
        }
        if also_warm:
            contenders["warm"] = partial(seconds, ours, TORCHINDUCTOR_CACHE_DIR=cache)
            contenders["compile=off"] = partial(seconds, [*ours, "compile=off"])
            contenders["warm"]()
        return interleave(contenders, rounds, warm_up=False)


def speedup(work: str, times: Rounds, cache: str, peer: str, target: float | None = None) -> Result:
    rounds = len(times[peer])
    slower = compare(f"{work}, {cache}, {rounds} round{'s' * (rounds > 1)}", times, peer, cache, "s", target)
    return replace(slower, versus=peer, ours=slower.theirs, theirs=slower.ours)


def run() -> Iterator[Result]:
    for work, (overrides, rounds) in SHORT.items():
        times = times_of(overrides, rounds, also_warm=True)
        yield speedup(work, times, "warm", SB3, 2.2)
        yield speedup(work, times, "warm", "SBX")
        yield from (speedup(work, times, cache, "compile=off", 1) for cache in ("warm", "cold"))
