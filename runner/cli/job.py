"""One Hydra job: what `train()` does, under the signals, log handlers and exit status of a process."""

import logging
import math
import signal
import subprocess
import sys

from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig

from collectors.runtime.imports import import_for_good
from runner.cli.exit_codes import print_failure
from runner.cli.pruning import MedianRule, Pruner
from runner.cli.signals import StopSignals
from runner.config.launch import Launch, Sweep
from runner.tracking.weights_and_biases import leaving_no_trace
from runner.training.job import Job


def run_job(
    hydra_config: DictConfig, sweep: Sweep | None = None, rule: MedianRule | None = None
) -> float | None:
    """The evaluation return, a sweeper's objective; NaN without one, and None if it did not finish."""
    with StopSignals() as signals:
        try:
            launch = Launch.of(hydra_config, sweep)
            pruners = [Pruner(rule, launch.folder, signals)] if rule else []
            if any(pruner.skips_job for pruner in pruners):
                return None
            with leaving_no_trace():  # a W&B service that has failed one job is not left to the next
                summary = Job(launch, signals, logging.root, import_for_good, callbacks=pruners).run()
        except KeyboardInterrupt:
            summary = {"status": "interrupted"}
        except (Exception, SystemExit) as error:
            print_failure(error)
            summary = {"status": "failed"}
        if summary["status"] == "interrupted":
            signals.wait_for_requeue()
    interrupted = summary["status"] == "interrupted"
    sweep_goes_on = sweep is not None and signals.received  # a request, which is for this job alone
    if signals.caught == signal.SIGUSR2:
        if interrupted:
            _requeue(signals)
    elif signals.caught or (interrupted and not sweep_goes_on):
        signals.leave()
    if summary["status"] != "finished":
        return None
    return math.nan if summary["eval/return_mean"] is None else summary["eval/return_mean"]


def lost_job() -> JobReturn:
    """For a job whose process ended without a result: it did not finish. A failed one would end the sweep."""
    return JobReturn(status=JobStatus.COMPLETED)


def _requeue(signals: StopSignals) -> None:
    try:
        signals.requeue()
    except (RuntimeError, OSError, subprocess.SubprocessError) as error:
        print(
            f"The run is saved, but was not requeued ({error}); resume it with resume=, "
            "and see hydra.launcher.max_num_timeout",
            file=sys.stderr,
        )
