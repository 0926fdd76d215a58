"""A run's folder: its name, its lock, and the small files that describe the run."""

import contextlib
import fcntl
import json
import logging
import os
import secrets
import sys
import time
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from collectors.errors import InputError
from collectors.runtime.files import write_whole

SUMMARY_VERSION = 1
LOCK, SUMMARY, LOG, METRICS = ".lock", "summary.json", "runner.log", "metrics.jsonl"
FILE_ONLY = {"file_only": True}  # as a log call's `extra`, keeps the record off the console


def requeued() -> bool:
    """Whether Slurm has started this job before."""
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def launch_name(argv: list[str]) -> str:
    """A new name under outputs/, unless this very command had one before Slurm requeued it."""
    tag = secrets.token_hex(2)
    if job := os.environ.get("SLURM_JOB_ID"):
        tag = f"slurm{job}-{zlib.crc32(repr(argv).encode()):08x}"
        if requeued() and (earlier := sorted(Path("outputs").glob(f"*_{tag}*"))):
            return earlier[-1].name.removesuffix("-sweep")
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{tag}"


def holds_run(folder: Path) -> bool:
    """Whether a new run here would destroy anything. One that was refused at its start leaves nothing."""
    trained = (folder / METRICS).is_file() and (folder / METRICS).stat().st_size > 0
    foreign = (folder / "config.yaml").exists() and not (folder / LOCK).exists()
    return trained or foreign or any(folder.glob("checkpoints/*"))


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Sole use of the folder. The system drops the lock with the process, so a killed run leaves none."""
    with (folder / LOCK).open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"{folder} is in use by another run (process {lock_holder(folder)}); "
                "wait for it, stop it, or choose another folder with hydra.run.dir="
            ) from None
        file.truncate(0)
        print(os.getpid(), file=file, flush=True)
        try:
            yield
        finally:
            file.truncate(0)
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough while a forked env holds the file


def lock_holder(folder: Path) -> str:
    """The id of the process that last took the folder and has not given it back, or an empty string."""
    return (folder / LOCK).read_text().strip()


def write_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    write_whole(folder / SUMMARY, json.dumps(summary, indent=2) + "\n")


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty for a run that is under way or was killed."""
    path = folder / SUMMARY
    return json.loads(path.read_bytes()) if path.exists() else {}


@contextlib.contextmanager
def logging_to(folder: Path, logger: logging.Logger) -> Iterator[None]:
    """Sends the logger's records to standard error and to the run's own log, and nowhere else."""
    console = logging.StreamHandler(sys.stderr)
    console.addFilter(lambda record: not hasattr(record, "file_only"))
    file = logging.FileHandler(folder / LOG, encoding="utf-8")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    before, level = (logger.handlers, logger.propagate), logger.level
    logger.handlers, logger.propagate = [console, file], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before
        logger.setLevel(level)
        with contextlib.suppress(OSError):  # a full disk has been reported already
            file.close()
