"""A sweep as a whole: what varies in it, stopping it, and how it ended."""

import contextlib
import functools
import multiprocessing
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from hydra._internal.hydra import Hydra
from omegaconf import DictConfig

from collectors.errors import InputError
from runner.cli.job import run_job
from runner.cli.signals import stop_signals
from runner.config.composer import parse
from runner.config.launch import Sweep
from runner.learners.torchrun import one_of_several
from runner.storage import run_folder
from runner.storage.lock import lock_holder


def run_sweep(hydra: Hydra, config_name: str, overrides: list[str], config: DictConfig) -> int:
    """Runs every job, whatever becomes of the others, and returns the exit status."""
    if one_of_several():
        raise InputError(
            "torchrun's learners make one run, and this is a sweep; start one torchrun for each run"
        )
    in_file = [f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()]
    by_key = {item.key_or_group: item for item in map(parse, in_file + overrides)}
    if "hydra.run.dir" in by_key and "hydra.sweep.dir" not in by_key:
        raise InputError("this is a sweep, which has no hydra.run.dir; name its folder with hydra.sweep.dir=")
    folder = Path(config.hydra.sweep.dir).resolve()
    if any(map(run_folder.holds_run, _job_folders(folder))) and not run_folder.requeued():
        raise InputError(
            f"{folder} already holds a sweep; choose another hydra.sweep.dir, "
            "or resume one of its runs with resume="
        )
    varied = tuple(key for key, item in by_key.items() if item.is_sweep_override())
    task = functools.partial(run_job, sweep=Sweep(folder.name, varied))

    batches = None
    try:
        with _jobs_save_first(folder):
            batches = hydra.multirun(config_name, task, [*overrides, "hydra.mode=MULTIRUN"])
    except ValueError:
        # Optuna ends by asking for its best trial, and there is none when every job failed.
        summaries = [run_folder.read_summary(job) for job in _job_folders(folder)]
        if not summaries or any(summary.get("status") != "failed" for summary in summaries):
            raise
    all_finished = _report(folder)
    all_started = all(job.return_value is not None for batch in batches or () for job in batch)
    return 0 if all_finished and all_started else 1


def _job_folders(sweep: Path) -> list[Path]:
    folders = (lock.parent for lock in sweep.rglob(run_folder.LOCK))
    return sorted(folders, key=lambda folder: (len(str(folder)), folder))


def _report(sweep: Path) -> bool:
    summaries = {job: run_folder.read_summary(job) for job in _job_folders(sweep)}
    unfinished = {job: summary for job, summary in summaries.items() if summary.get("status") != "finished"}
    for job, summary in unfinished.items():
        reason = summary.get("error") or summary.get("status", "killed")
        print(f"job {job.name} ({summary.get('name', 'unnamed')}): {reason}", file=sys.stderr)
    print(f"{len(summaries) - len(unfinished)} of {len(summaries)} jobs finished. To compare them:")
    print(f"  python -m runner.report {shlex.quote(str(sweep))}")
    return not unfinished


@contextlib.contextmanager
def _jobs_save_first(sweep: Path) -> Iterator[None]:
    """joblib kills its processes when the sweep is interrupted, so they are asked to stop beforehand."""

    def stop(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        children = {str(child.pid): child for child in multiprocessing.active_children()}
        running = {job: pid for job in _job_folders(sweep) if (pid := lock_holder(job)) in children}
        for pid in running.values():
            os.kill(int(pid), signal.SIGTERM)
        while any(lock_holder(job) and children[pid].is_alive() for job, pid in running.items()):
            time.sleep(0.05)
        raise SystemExit(128 + number)

    previous = {number: signal.signal(number, stop) for number in stop_signals()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
