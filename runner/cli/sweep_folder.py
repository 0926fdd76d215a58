"""A sweep's folder: the files that are the sweep's own, and its jobs."""

import secrets
from pathlib import Path

from collectors.errors import InputError
from collectors.runtime.files import write_whole
from runner.storage import run_folder
from runner.storage.lock import LOCK

MARK = ".sweep"  # says that the files below are ours, and holds the sweep's id
CONFIG, RESULTS, JOURNAL = "multirun.yaml", "optimization_results.yaml", "optuna.journal"
BEST = "best_trial.yaml"


def claim(folder: Path) -> str:
    """Takes the folder, and returns the sweep's id, which only a requeue keeps."""
    jobs = job_folders(folder)
    if any(map(run_folder.holds_run, jobs)) and not run_folder.requeued():
        raise InputError(
            f"{folder} already holds a sweep; choose another hydra.sweep.dir, "
            "or resume one of its runs with resume="
        )
    marked = (folder / MARK).is_file()
    if marked and run_folder.requeued():
        return (folder / MARK).read_text()
    if not (marked or (jobs and run_folder.requeued())):  # the latter began under an earlier release
        for path in (folder / CONFIG, folder / RESULTS, folder / JOURNAL, folder / BEST):
            if path.exists() or path.is_symlink():
                raise InputError(
                    f"a sweep would overwrite {path}; move that file, or choose another hydra.sweep.dir"
                )
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / MARK, sweep_id := secrets.token_hex(4))
    return sweep_id


def job_folders(sweep: Path) -> list[Path]:
    locked = (lock.parent for lock in sweep.rglob(LOCK))
    folders = (folder for folder in locked if (folder / run_folder.LOG).exists())  # other tools lock too
    return sorted(folders, key=lambda folder: (len(str(folder)), folder))
