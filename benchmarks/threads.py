"""The default threads versus `threads=1`, on cores that are free and on cores that are all busy."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.commands import command
from benchmarks.harness import Result, column, compare, interleave

QUIET = "logger=none eval.episodes=0 checkpoint.keep=0"
ROWS = {
    "SAC, HalfCheetah, 256-256, compiled": "algo=sac env=halfcheetah preset=none compile=default "
    "algo.init_random_frames=256 total_frames=1024",
    "PPO, Pong, eager": "env=atari env.id=ALE/Pong-v5 collector.frames_per_batch=256 "
    "algo.epochs=1 total_frames=512",
}


@contextlib.contextmanager
def busy(cores: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(cores):
            stack.callback(
                stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill
            )
        yield


def run() -> Iterator[Result]:
    for work, overrides in ROWS.items():
        contenders = {x: partial(command, f"{overrides} {QUIET} {x}") for x in ("threads=null", "threads=1")}
        for cores, state, target in ((0, "free", None), (os.cpu_count() or 1, "busy", 1.3)):
            with busy(cores):
                times = column(interleave(contenders, 3, warm_up=False), "train_seconds")
            yield compare(f"{work}, {state} cores", times, *contenders, "s", target, at_most=True)
