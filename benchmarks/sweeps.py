"""Whole sweeps, from the command to its exit: versus one job at a time, and versus SBX on every core."""

import os
import re
import shlex
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.commands import PEERS, config_file, seconds
from benchmarks.harness import Result, interleave
from benchmarks.page import ROOT
from benchmarks.training import speedup
from collectors.runtime.limits import usable_cores

SAC, SEEDS = ["algo=sac", "env=pendulum", "device=cpu"], range(6)
BASIC = "hydra/launcher=basic"
SHORT_JOBS = 200
SHORT = f"total_frames=256 collector.frames_per_batch=256 seed=range({SHORT_JOBS}) device=cpu"


def sweep(arguments: list[str], folder: str = "FOLDER", **environment: str) -> float:
    """Nothing is compiled beforehand."""
    command = ["runner", "-m", *arguments, f"hydra.sweep.dir={folder}"]
    return seconds(command, TORCHINDUCTOR_CACHE_DIR="FOLDER.cache", **environment)


def tutorial(folder: Path) -> list[str]:
    """Writes the tutorial's files, and returns the arguments of its sweep."""
    text = (ROOT / "docs/tutorial.md").read_text()
    for name, body in re.findall(r"^```(?:python|yaml)\n# (\S+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(body)
    [line] = re.findall(r"^python -m runner --config-dir my_conf -m (.*) hydra.sweep.dir=\S+$", text, re.M)
    return [f"--config-dir={folder / 'my_conf'}", *shlex.split(line), "device=cpu"]


def sbx(configs: list[str]) -> float:
    """A process for each core, each kept to that core so that JAX's threads do not compete."""
    cores = sorted(os.sched_getaffinity(0))[: usable_cores()]

    def on_core(index: int) -> None:
        os.sched_setaffinity(0, {cores[index]})  # of this thread, and so of the processes that it starts
        for config in configs[index :: len(cores)]:
            seconds(["benchmarks.peer_script", "sbx", "FOLDER", config], PEERS)

    began = time.perf_counter()
    with ThreadPoolExecutor(len(cores)) as threads:
        list(threads.map(on_core, range(len(cores))))
    return time.perf_counter() - began


def short_jobs(logger: str) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        run = partial(sweep, [*SHORT.split(), f"logger={logger}"], folder)
        each, again = run() / SHORT_JOBS, statistics.median(run() for _ in range(3))
    work = f"{SHORT_JOBS} jobs of 256 frames, `logger={logger}`"
    yield Result(f"{work}: each job", "the target", "s", each, 0.3, 0.3 / each, 1)
    yield Result(f"{work}: the same command again", "the target", "s", again, 10, 10 / again, 1)


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        ours = partial(sweep, arguments := tutorial(Path(folder)), PYTHONPATH=folder)
        contenders = {"cold": ours, BASIC: partial(sweep, [*arguments, BASIC], PYTHONPATH=folder)}
        yield speedup("The tutorial's ten runs", interleave(contenders, 5), "cold", BASIC, 1.7)
    with ExitStack() as files:
        configs = [files.enter_context(config_file([*SAC, f"seed={seed}"])) for seed in SEEDS]
        arguments = [*SAC, f"seed=range({len(SEEDS)})"]
        contenders = {"cold": partial(sweep, arguments), BASIC: partial(sweep, [*arguments, BASIC])}
        times = interleave(contenders | {"SBX": partial(sbx, configs)}, 3, warm_up=False)
    yield speedup("SAC, Pendulum, six seeds", times, "cold", BASIC, 1.7)
    yield speedup("SAC, Pendulum, six seeds", times, "cold", "SBX", 4)
    for logger in ("none", "wandb"):
        yield from short_jobs(logger)
