"""The steady speed of an off-policy run with one env and one update per frame, versus SBX and rl-tools."""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.commands import PEERS, config_file, seconds
from benchmarks.harness import Result, best, compare, interleave

ROUNDS = 3
LONG = "total_frames=1000000 eval.episodes=0 algo.init_random_frames=1024"
ROWS = {  # the overrides, the window of frames, and the targets versus SBX and rl-tools
    "SAC, Pendulum, 64-64": ("algo=sac env=pendulum", (2048, 10_240), (1.1, 0.55)),
    "SAC, HalfCheetah, 256-256": ("algo=sac env=halfcheetah preset=none", (1280, 2304), (1.1, None)),
    "TD3, HalfCheetah, 256-256": ("algo=td3 env=halfcheetah preset=none", (1280, 2560), (1.1, None)),
}


def rate(arguments: list[str], python: Path | None = None, **environment: str) -> float:
    """`FILE` in an argument is where the window writes."""
    with tempfile.NamedTemporaryFile("r") as file:
        seconds([x.replace("FILE", file.name) for x in arguments], python, **environment)
        return float(file.read())


def run() -> Iterator[Result]:
    for work, (overrides, (first, last), targets) in ROWS.items():
        arguments = f"{overrides} {LONG} device=cpu".split()
        callback = f"callbacks=[{{_target_:benchmarks.window.Window,first:{first},last:{last},file:FILE}}]"
        with config_file(arguments) as config:
            window = [config, str(first), str(last), "FILE"]
            contenders = {
                "ours": partial(rate, ["runner", *arguments, callback, "hydra.run.dir=FOLDER"]),
                "SBX": partial(rate, ["benchmarks.peer_script", "sbx", "FOLDER", *window], PEERS),
            }
            for threads in sorted({1, os.cpu_count() or 1}):
                script = ["benchmarks.rl_tools_script", *window]
                contenders[f"rl-tools, {threads} thread{'s' * (threads > 1)}"] = partial(
                    rate, script, PEERS, MKL_NUM_THREADS=str(threads)
                )
            figures = interleave(contenders, ROUNDS, warm_up=False)
        for peer, target in zip(("SBX", best(figures, "rl-tools")), targets, strict=True):
            yield compare(work, figures, "ours", peer, "frames/s", target)
