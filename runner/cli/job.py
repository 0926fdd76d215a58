"""One Hydra job: what `train()` does, under the signals, log handlers and exit status of a process."""

import logging
import math

from omegaconf import DictConfig

from collectors.runtime.imports import import_for_good
from runner.cli.exit_codes import print_failure
from runner.cli.signals import StopSignals
from runner.config.launch import Launch, Sweep
from runner.training.job import Job


def run_job(hydra_config: DictConfig, sweep: Sweep | None = None) -> float | None:
    """The evaluation return, which is a sweeper's objective; NaN without one, and None if the job failed."""
    with StopSignals() as signals:
        try:
            summary = Job(Launch.of(hydra_config, sweep), signals, logging.root, import_for_good).run()
        except KeyboardInterrupt:
            summary = {"status": "interrupted"}
        except (Exception, SystemExit) as error:
            print_failure(error)
            summary = {"status": "failed"}
    if signals.received or summary["status"] == "interrupted":
        signals.leave()
    if summary["status"] == "failed":
        return None
    return math.nan if summary["eval/return_mean"] is None else summary["eval/return_mean"]
