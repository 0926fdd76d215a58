"""Imported by the fork server alone, so that a sweep's jobs start at once and share these modules' memory."""

import gc
import os
import pkgutil
import signal

import runner.algorithms
from collectors.runtime.imports import import_for_good
from runner.storage import source_files

_SERVER = os.getpid()


def _outlast(number: int, _: object) -> None:
    """A signal to the whole sweep must leave the server, which alone can tell when a job has saved."""
    if os.getpid() != _SERVER:  # a job inherits this handler
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


for _number in (signal.SIGTERM, signal.SIGHUP):
    if signal.getsignal(_number) == signal.SIG_DFL:
        signal.signal(_number, _outlast)
import_for_good(
    "hydra_plugins.hydra_joblib_launcher._core",
    "runner.cli.job",
    "runner.training.builder",
    *(x.name for x in pkgutil.iter_modules(runner.algorithms.__path__, "runner.algorithms.")),
)
source_files.remember_imported()
gc.freeze()
