"""What Hydra's launchers need from us so that a job that dies takes no other job with it."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from runner.cli.job import lost_job


def jobs_kept_apart(launcher: str) -> contextlib.AbstractContextManager[None]:
    """`launcher` is the `_target_` of Hydra's."""
    if launcher.endswith(".JoblibLauncher"):
        from runner.cli.joblib_backend import separate_pools

        return separate_pools()
    return _waiting_for_every_job() if ".hydra_submitit_launcher." in launcher else contextlib.nullcontext()


@contextlib.contextmanager
def _waiting_for_every_job() -> Iterator[None]:
    """The launcher would raise at the first job that was killed or cancelled, and forget the rest."""
    import submitit
    from submitit.core.utils import UncompletedJobError

    results = submitit.Job.results

    def results_or_loss(job: Any) -> list[Any]:
        try:
            return results(job)
        except UncompletedJobError:
            print(f"submitit's job {job.job_id} gave no result; see {job.paths.folder}", file=sys.stderr)
            return [lost_job()]

    submitit.Job.results = results_or_loss  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        submitit.Job.results = results  # type: ignore[method-assign]
