"""Turns Ctrl-C and a scheduler's signals into requests, which the loop serves between two updates."""

import multiprocessing
import os
import signal
import threading
from types import FrameType
from typing import Any, NoReturn

from runner.training.stopping import StopRequest


class StopSignals(StopRequest):
    _pool_is_stopping = False  # a launcher's pool outlives a job's SystemExit, and hands out the next job

    received: signal.Signals | None = None

    def __init__(self) -> None:
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "StopSignals":
        if StopSignals._pool_is_stopping:
            self.leave()
        if threading.current_thread() is threading.main_thread():
            # submitit has Slurm send SIGUSR2 before it takes the node away, and requeues the job from there.
            requeue = [signal.SIGUSR2] if callable(signal.getsignal(signal.SIGUSR2)) else []
            for number in (signal.SIGINT, signal.SIGTERM, *requeue):
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if number == signal.SIGTERM and "SUBMITIT_FOLDER" in os.environ and "SLURM_JOB_ID" in os.environ:
            self.save_requested = True  # stopping now would miss the signal that requeues a preempted job
        elif self.received is None or number == signal.SIGUSR2:
            self.received = signal.Signals(number)
            if number == signal.SIGINT:
                os.write(2, b"\nSaving and stopping; press Ctrl-C again to stop at once.\n")

    def leave(self) -> NoReturn:
        """Ends the process, and with it a sweep, as the signal would have."""
        StopSignals._pool_is_stopping = multiprocessing.parent_process() is not None
        if self.received == signal.SIGUSR2:
            self._previous[signal.SIGUSR2](signal.SIGUSR2, None)
        raise SystemExit(128 + (self.received or signal.SIGINT))
