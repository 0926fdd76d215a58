"""One Hydra job. It takes its folder, trains, and records how that ended, whichever way it did."""

import contextlib
import logging
import math
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from collectors import start_worker_server
from collectors.errors import InputError
from collectors.runtime.files import write_whole
from collectors.runtime.imports import import_for_good
from runner.cli.failures import one_line, speaks_for_itself
from runner.cli.signals import StopSignals
from runner.config import saved
from runner.config.dotted_keys import flatten
from runner.config.schema import Config, check_config
from runner.storage import run_folder
from runner.storage.run_folder import FILE_ONLY
from runner.tracking.interface import Logger, RunInfo

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    name: str
    varied: tuple[str, ...]


def run_job(hydra_config: DictConfig, sweep: Sweep | None = None) -> float | None:
    """The evaluation return, which is a sweeper's objective; NaN without one, and None if the job failed."""
    signals = StopSignals()
    try:
        job = Job(hydra_config, sweep, signals)
        with signals:
            summary = job.run()
    except (ValueError, OSError) as error:  # the folder is not ours to write in
        if not speaks_for_itself(error):
            raise
        print(f"error: {error}", file=sys.stderr)
        return None
    if signals.received or summary["status"] == "interrupted":
        signals.leave()
    if summary["status"] == "failed":
        return None
    return math.nan if summary["eval/return_mean"] is None else summary["eval/return_mean"]


class Job:
    def __init__(self, hydra_config: DictConfig, sweep: Sweep | None, signals: StopSignals) -> None:
        self._hydra_config, self._hydra = hydra_config, HydraConfig.get()
        self._group, self._signals = sweep.name if sweep else None, signals
        self._folder = Path(self._hydra.runtime.output_dir)
        self._plain, self._unresolved = _resolve(hydra_config)
        chosen = {group: option for group, option in self._hydra.runtime.choices.items() if option}
        self._plain["choices"] = self._plain.get("choices", {}) | {
            group: option for group, option in chosen.items() if not group.startswith("hydra/")
        }
        self._plain["name"] = str(self._plain.get("name") or self._default_name(sweep))
        self._resume_asked = self._plain.get("resume")
        self._plain["resume"] = None
        self._loggers: list[Logger] = []
        self._owns_record = False  # a resume that is refused must leave the run as it was
        self._summary: dict[str, Any] = {
            "format_version": run_folder.SUMMARY_VERSION,
            "status": "failed",
            "name": self._plain["name"],
            "frames": 0,
            "train_seconds": 0.0,
            "eval/return_mean": None,
            "eval/return_std": None,
            "error": None,
        }

    def run(self) -> dict[str, Any]:
        """Returns the run's summary."""
        self._changes_since_saved()  # refuses another's folder before so much as a lock file is put in it
        with run_folder.locked(self._folder):
            changed = self._changes_since_saved()
            with run_folder.logging_to(self._folder):
                try:
                    self._train(changed)
                except KeyboardInterrupt:
                    self._summary["status"] = "interrupted"
                except (Exception, SystemExit) as error:
                    self._note_failure(error)
                finally:
                    self._close()
        return self._summary

    def _note_failure(self, error: BaseException) -> None:
        if self._signals.received and not self._loggers:  # the signal also reached a worker that was starting
            self._summary["status"] = "interrupted"
            return
        self._summary.update(status="failed", error=one_line(error))
        if speaks_for_itself(error):
            log.error("error: %s", error)
        log.error("The run failed:", exc_info=error, extra=FILE_ONLY if speaks_for_itself(error) else None)

    def _default_name(self, sweep: Sweep | None) -> str:
        if sweep and sweep.varied:
            typed: Any = OmegaConf.to_container(self._hydra.overrides.task)
            values = dict(item.lstrip("+").partition("=")[::2] for item in typed)
            return ",".join(f"{key}={_brief(values.get(key, ''))}" for key in sweep.varied)
        keys = flatten(self._plain)
        return f"{keys.get('choices.algo')}-{keys.get('env.id')}-seed{keys.get('seed')}"

    def _changes_since_saved(self) -> dict[str, str] | None:
        """How the config differs from that of the run to resume; None for a new run."""
        if self._resume_asked and Path(str(self._resume_asked)).resolve() != self._folder:
            raise InputError(f"resume={self._resume_asked} works only on the command line; give it there")
        if not (self._resume_asked or run_folder.holds_run(self._folder)):
            return None
        if self._resume_asked or run_folder.requeued():
            changed = saved.changes(saved.read_config(self._folder), self._plain)
            if self._resume_asked or not changed:
                return changed
        raise InputError(
            f"{self._folder} already holds a run; resume it with resume={self._folder}, "
            "or choose another folder with hydra.run.dir="
        )

    def _train(self, changed: dict[str, str] | None) -> None:
        if changed is None:
            self._write_record()
        if self._unresolved:
            raise InputError(self._unresolved)
        config = check_config(self._plain)
        saved.check_resumable(changed or {})
        before = run_folder.read_summary(self._folder)
        if before.get("status") == "finished" and "total_frames" not in (changed or {}):
            log.info(
                "This run has finished its %d frames; raise total_frames to resume it.", before["frames"]
            )
            self._summary = before
            return

        if config.collector.uses_worker_server:
            start_worker_server()  # it imports torch while this process does
        import_for_good("runner.training.builder")
        from runner.training.builder import assemble_training, open_loggers

        with contextlib.ExitStack() as resources:
            training = assemble_training(config, self._folder, changed, resources)
            self._loggers = open_loggers(config, self._run_info(config, training.frames))
            if changed is not None:
                self._write_record()
            try:
                finished = training.run(self._loggers, self._signals)
            finally:
                self._summary.update(training.summary())
        self._summary["status"] = "finished" if finished else "interrupted"
        if not finished and config.checkpoint.keep:
            log.info("To resume: python -m runner %s", shlex.quote(f"resume={self._folder}"))

    def _run_info(self, config: Config, start_frames: int) -> RunInfo:
        return RunInfo(self._folder, config.name, self._group, self._plain, config.total_frames, start_frames)

    def _write_record(self) -> None:
        self._owns_record = True
        (self._folder / run_folder.SUMMARY).unlink(missing_ok=True)
        write_whole(self._folder / saved.FILE_NAME, OmegaConf.to_yaml(self._plain).encode())
        if self._resume_asked:
            return  # .hydra/ goes on saying how the run was launched
        (self._folder / ".hydra").mkdir(exist_ok=True)
        files = {"config": self._hydra_config, "hydra": {"hydra": self._hydra}}
        for name, content in (files | {"overrides": self._hydra.overrides.task}).items():
            OmegaConf.save(content, self._folder / ".hydra" / f"{name}.yaml")

    def _close(self) -> None:
        try:
            if self._owns_record:
                run_folder.write_summary(self._folder, self._summary)
        except OSError as error:
            log.error("error: cannot write %s: %s", self._folder / run_folder.SUMMARY, error.strerror)
            self._summary.update(status="failed", error=self._summary["error"] or str(error))
        if not self._loggers and self._owns_record and (self._group or "WANDB_SWEEP_ID" in os.environ):
            # Whoever watches the sweep should see this job fail, unless its config is too bad for that too.
            with contextlib.suppress(ValueError, TypeError, ImportError):
                if (config := check_config(self._plain)).logger:
                    self._loggers = [config.logger.partial()(self._run_info(config, 0))]
        for logger in reversed(self._loggers):
            logger.close(self._summary)


def _resolve(hydra_config: DictConfig) -> tuple[dict[str, Any], str | None]:
    """The plain config, and what kept it from resolving. A job refused for that still has a record."""
    plain: Any
    try:
        plain = OmegaConf.to_container(hydra_config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        plain = OmegaConf.to_container(hydra_config)
        if isinstance(error, MissingMandatoryValue):
            return plain, f"{error.full_key} has no value; set it with {error.full_key}=..."
        return plain, f"{error.full_key} cannot be resolved; correct it: {str(error).splitlines()[0]}"
    # The run may be resumed from another folder. A dataset that is no path is a Minari id.
    for key in ("record", "dataset"):
        if type(plain.get(key)) in (str, int):
            path = Path(str(plain[key])).expanduser()
            plain[key] = str(path.resolve()) if key == "record" or path.exists() else plain[key]
    return plain, None


def _brief(value: str) -> str:
    """A sampled float has seventeen digits, of which a name needs few."""
    try:
        return f"{float(value):.4g}" if len(value) > 12 and "." in value else value
    except ValueError:
        return value
