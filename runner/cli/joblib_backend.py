"""joblib with a pool of one process for each job under way. Its own pool kills them all when one dies."""

import contextlib
import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import joblib
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor
from joblib.parallel import BACKENDS

from runner.cli.job import lost_job

IDLE_SECONDS = 300  # after which a process ends, should the sweep have been killed


@contextlib.contextmanager
def separate_pools() -> Iterator[None]:
    idle: list[ProcessPoolExecutor] = []  # kept between a sweeper's batches, as they have imported torch
    loky = BACKENDS["loky"]  # Hydra's launcher accepts no backend of another name
    joblib.register_parallel_backend("loky", functools.partial(SeparatePools, idle))
    try:
        yield
    finally:
        joblib.register_parallel_backend("loky", loky)
        for pool in idle:
            pool.shutdown()


class SeparatePools(joblib.ParallelBackendBase):
    supports_retrieve_callback = True

    def __init__(self, idle: list[ProcessPoolExecutor], **options: Any) -> None:
        super().__init__(**options)
        self._idle, self._stopping = idle, False
        self._starting = threading.Lock()

    def effective_n_jobs(self, n_jobs: int) -> int:
        return max(joblib.cpu_count() + 1 + n_jobs, 1) if n_jobs < 0 else n_jobs

    def configure(self, n_jobs: int = 1, parallel: Any = None, **_: Any) -> int:
        n_jobs = self.effective_n_jobs(n_jobs)
        share = str(max(joblib.cpu_count() // n_jobs, 1))
        self._environment = {name: os.environ.get(name, share) for name in self.MAX_NUM_THREADS_VARS}
        self._threads = ThreadPoolExecutor(n_jobs)
        return n_jobs

    def submit(self, func: Any, callback: Callable[[Future], None]) -> Future:
        future = self._threads.submit(self._run, func)
        future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future) -> Any:
        return out.result()

    def _run(self, jobs: Any) -> list[Any]:
        lost = [lost_job()] * len(jobs)
        with self._starting:
            if self._stopping:
                return lost
            pool = self._idle.pop() if self._idle else self._new_pool()
            try:
                future = pool.submit(jobs)
            except BrokenProcessPool:  # it was killed while it had no job
                future = (pool := self._new_pool()).submit(jobs)
        try:
            return future.result()
        except SystemExit:  # a signal for that job alone, on which it has saved
            return lost
        except BrokenProcessPool:
            if not self._stopping:
                print("A job's process has died. The other jobs go on.", file=sys.stderr)
            return lost
        finally:
            self._idle.append(pool)

    def _new_pool(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, timeout=IDLE_SECONDS, env=self._environment)

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """No job starts from now on, and those under way save."""
        with self._starting:
            self._stopping = True
            for process in multiprocessing.active_children():
                if process.name.startswith("LokyProcess"):
                    process.terminate()
        self.terminate()

    def terminate(self) -> None:
        self._threads.shutdown()
