"""What a run has of its machine: all of it, unless a sweep runs other jobs beside it. It imports no torch."""

from dataclasses import dataclass
from typing import Any

from runner.tracking.console import Console
from runner.tracking.interface import Logger, RunInfo


@dataclass
class Seat:
    shared: bool = False  # other jobs run at the same time, so the run's timings are not its own

    def threads(self, wanted: int, exactly: bool) -> int:
        """How many the learner gets. With `exactly`, another number would change the run's results."""
        return wanted

    def console(self, run: RunInfo, algorithm: Any) -> Logger:
        """Where the run shows its progress."""
        return Console(run)

    def failed(self, error: str) -> None:
        """Told why the run has failed, in one line."""
