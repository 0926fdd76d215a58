"""Times a stretch of a run, once all is compiled. Our command and the peers' scripts share it."""

import time
from pathlib import Path
from typing import Any


class Window:
    """Writes the frames per second between two counts of frames to a file."""

    def __init__(self, first: int, last: int, file: str) -> None:
        self._first, self.last, self._file = int(first), int(last), Path(file)
        self._start: tuple[int, float] | None = None

    def is_over(self, frames: int) -> bool:
        """Call it at the same point of every round of collecting and updating."""
        if self._start is None and frames >= self._first:
            self._start = frames, time.perf_counter()
        elif self._start and frames >= self.last:
            self._file.write_text(str((frames - self._start[0]) / (time.perf_counter() - self._start[1])))
            return True
        return False

    def on_batch(self, run: Any, batch: Any) -> None:
        if self.is_over(run.frames):
            run.stop()
