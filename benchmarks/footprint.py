"""Start-up time and memory with four workers versus TorchRL, and how soon a killed worker is named."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.harness import Result, column, compare, interleave

BALLAST_MB = 200
ALLOWED_MB = {"shared": 260, "central": 260, "snapshot": 460, "copy": None}
SPAWN, FORK = "TorchRL, spawn (its default)", "TorchRL, fork"


def probe(side: str, setup: str, ballast_mb: int = 0) -> Any:
    command = [sys.executable, "-m", "benchmarks.footprint_probe", side, setup, str(ballast_mb)]
    return json.loads(subprocess.check_output(command, text=True).splitlines()[-1])


def run() -> Iterator[Result]:
    sides = {"ours": "shared", "early": "shared"}
    contenders = {side: partial(probe, side, setup) for side, setup in sides.items()}
    contenders |= {SPAWN: partial(probe, "TorchRL", "spawn"), FORK: partial(probe, "TorchRL", "fork")}
    probes = interleave(contenders, rounds=3, warm_up=False)
    start, memory = column(probes, "start"), column(probes, "memory")
    for side, title in (("ours", ""), ("early", ", after `start_worker_server()`")):
        for peer in (SPAWN, FORK):
            yield compare(f"Constructor to first batch{title}", start, side, peer, "s", 1 / 3, at_most=True)
    for peer in (SPAWN, FORK):
        yield compare("Memory with a tiny policy", memory, "ours", peer, "MB", 0.5, at_most=True)

    for weights, allowed in ALLOWED_MB.items():
        extra = probe("ours", weights, BALLAST_MB)["memory"] - probe("ours", weights)["memory"]
        work, target = (
            f"Further memory with a {BALLAST_MB} MB policy, {weights}",
            allowed and allowed / BALLAST_MB,
        )
        yield Result(
            work, "the policy's size", "MB", extra, BALLAST_MB, extra / BALLAST_MB, target, at_most=True
        )

    seconds = statistics.median(one["kill"] for one in probes["ours"])
    yield Result("Naming a killed worker", "one second", "s", seconds, 1, seconds, 1, at_most=True)
