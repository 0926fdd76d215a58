"""What may be asked of a run from outside. The trainer serves it between two updates."""

from collections.abc import Iterator
from contextlib import contextmanager

from collectors.errors import WorkerError


class Abandoned(BaseException):
    """Raised into a run that was asked to stop, and is still waiting for its envs. The run then saves."""


class Withdrawn(BaseException):
    """Raised into a job that its sweep will start again later. The run does not save.

    A job that has no checkpoint yet then starts afresh, and so gives the numbers that it gives alone.
    """


class StopRequest:
    received: object = None  # if set, save and stop
    status = "interrupted"  # of the run that is so stopped
    save_requested = False  # save and keep training
    warned = False  # a scheduler has signalled the whole job, so a worker's death is no failure of the run
    waiting = False  # the weights are at rest, so `Abandoned` may be raised
    _lost_workers = False

    @property
    def cut_short(self) -> bool:
        return bool(self.received or self._lost_workers)

    def explains(self, error: BaseException) -> bool:
        """Whether `error` comes of a signal that stops the run. If it does, the run is cut short."""
        self._lost_workers |= self.warned and isinstance(error, WorkerError)
        return self.cut_short

    def request(self, status: str = "interrupted") -> None:
        """Stop this run, and no other job of its sweep. Any thread may call it."""
        self.status, self.received = status, self.received or "requested"

    @contextmanager
    def waiting_for_envs(self) -> Iterator[None]:
        self.waiting = True
        try:
            yield
        finally:
            self.waiting = False
