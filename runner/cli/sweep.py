"""A sweep as a whole: what varies in it, stopping it, and how it ended."""

import contextlib
import functools
import shlex
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from collectors.errors import InputError
from collectors.runtime.imports import import_extra
from runner.cli import sweep_folder
from runner.cli.job import run_job
from runner.cli.launchers import jobs_kept_apart
from runner.cli.signals import stop_signals
from runner.config.composer import parse
from runner.config.hydra_internals import Hydra, SweepCallbacks
from runner.config.launch import Sweep
from runner.config.sweep_options import STUDY
from runner.distributed.torchrun import refuse_sweep
from runner.storage import run_folder


def run_sweep(hydra: Hydra, config_name: str, overrides: list[str], config: DictConfig) -> int:
    """Runs every job, whatever becomes of the others, and returns the exit status."""
    refuse_sweep()
    in_file = [f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()]
    by_key = {item.key_or_group: item for item in map(parse, in_file + overrides)}
    if "hydra.run.dir" in by_key and "hydra.sweep.dir" not in by_key:
        raise InputError("this is a sweep, which has no hydra.run.dir; name its folder with hydra.sweep.dir=")
    folder = Path(config.hydra.sweep.dir).resolve()
    varied = tuple(key for key, item in by_key.items() if item.is_sweep_override())
    task = functools.partial(run_job, sweep=Sweep(folder.name, varied))
    overrides = [*overrides, "hydra.mode=MULTIRUN"]

    with _ending_on_signals(), jobs_kept_apart(config.hydra.launcher._target_):
        if config.hydra.sweeper._target_ == STUDY:
            all_scored = _run_study(hydra, config_name, overrides, task, folder)
        else:
            sweep_folder.claim(folder)
            batches = hydra.multirun(config_name, task, overrides)
            all_scored = all(job.return_value is not None for batch in batches or () for job in batch)
    return 0 if _report(folder) and all_scored else 1


def _run_study(
    hydra: Hydra, config_name: str, overrides: list[str], task: Callable[..., object], folder: Path
) -> bool:
    """What `Hydra.multirun` does, which takes sweepers from the `hydra_plugins` package only."""
    import_extra("optuna.storages.journal", "sweep")
    from runner.cli.study import Study

    config = hydra.compose_config(config_name, overrides, RunMode.MULTIRUN, with_log_configuration=True)
    study, callbacks = Study(config, folder, hydra.config_loader), SweepCallbacks(config)
    sweep_id = sweep_folder.claim(folder)
    callbacks.on_multirun_start(config=config, config_name=config_name)
    context = HydraContext(hydra.config_loader, callbacks)
    launcher = Plugins.instance().instantiate_launcher(
        context, functools.partial(task, rule=study.rule), config
    )

    def launch(jobs: Sequence[Sequence[str]], first: int) -> Sequence[JobReturn]:
        for job in jobs:  # an unknown key is refused here, and not on a cluster
            hydra.config_loader.load_sweep_config(config, list(job))
        return launcher.launch(jobs, first)

    all_scored = study.run(launch, sweep_id)
    callbacks.on_multirun_end(config=config, config_name=config_name)
    return all_scored


def _report(sweep: Path) -> bool:
    """Whether every job ended as it should."""
    summaries = {job: run_folder.read_summary(job) for job in sweep_folder.job_folders(sweep)}
    counts = Counter(summary.get("status") for summary in summaries.values())
    unfinished = {job: x for job, x in summaries.items() if x.get("status") not in ("finished", "pruned")}
    for job, summary in unfinished.items():
        reason = summary.get("error") or summary.get("status", "killed")
        print(f"job {job.name} ({summary.get('name', 'unnamed')}): {reason}", file=sys.stderr)
    pruned = f", and {counts['pruned']} pruned" * bool(counts["pruned"])
    print(f"{counts['finished']} of {len(summaries)} jobs finished{pruned}. To compare them:")
    print(f"  python -m runner.report {shlex.quote(str(sweep))}")
    return not unfinished


@contextlib.contextmanager
def _ending_on_signals() -> Iterator[None]:
    """By an exception, on which the launcher stops its jobs. A job in this process has its own handlers."""

    def stop(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: None)  # the jobs are saving
        raise SystemExit(128 + number)

    previous = {number: signal.signal(number, stop) for number in stop_signals()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
