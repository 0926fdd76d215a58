"""When to log, evaluate and save."""

import math
import time

from runner.config.schema import Config

SECONDS_PER_CHECKPOINT = 60.0
TRAINING_PER_SAVING = 100  # the default pace spends at most a hundredth of the time on saving


class Interval:
    """Falls due on passing each multiple of `frames`, so a resumed run keeps the same beat. 0 is never."""

    def __init__(self, frames: int, start: int) -> None:
        self._frames = frames
        self.next = (start // frames + 1) * frames if frames else math.inf

    def due(self, frames: int) -> bool:
        if frames < self.next:
            return False
        self.next = (frames // self._frames + 1) * self._frames
        return True


class Intervals:
    """Rows and evaluations go by frames, never by the clock, so that a seed gives the same history twice."""

    def __init__(self, config: Config, start: int, least_between_evaluations: int = 0) -> None:
        total, eval_every = config.total_frames, config.eval.every_frames
        self.log = Interval(config.log_every_frames or min(max(total // 100, 1), 20_000), start)
        by_default = max(total // 10, 10_000, least_between_evaluations)
        self.evaluate = Interval(by_default if eval_every is None else eval_every, start)
        self._save = Interval(config.checkpoint.every_frames or 0, start)
        self._by_clock = config.checkpoint.every_frames is None
        self._save_time = time.monotonic() + SECONDS_PER_CHECKPOINT

    def save_due(self, frames: int, at_row: bool) -> bool:
        return at_row and time.monotonic() >= self._save_time if self._by_clock else self._save.due(frames)

    def saved(self, seconds: float) -> None:
        self._save_time = time.monotonic() + max(SECONDS_PER_CHECKPOINT, TRAINING_PER_SAVING * seconds)
