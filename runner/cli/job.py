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
    """The evaluation return, which is a sweeper's objective; NaN without one, and None if it did not finish."""
    with StopSignals() as signals:
        try:
            summary = Job(Launch.of(hydra_config, sweep), signals, logging.root, import_for_good).run()
        except KeyboardInterrupt:
            summary = {"status": "interrupted"}
        except (Exception, SystemExit) as error:
            print_failure(error)
            summary = {"status": "failed"}
        if summary["status"] == "interrupted":
            signals.wait_for_requeue()
    sweep_goes_on = sweep is not None and signals.received  # a request, which is for this job alone
    if signals.caught or (summary["status"] == "interrupted" and not sweep_goes_on):
        signals.leave()
    if summary["status"] != "finished":
        return None
    return math.nan if summary["eval/return_mean"] is None else summary["eval/return_mean"]
