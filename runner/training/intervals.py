"""When to log, evaluate and save."""

import logging
import math
import time

from runner.agent import Agent
from runner.distributed.share import Share

log = logging.getLogger(__name__)

SECONDS_PER_CHECKPOINT = 60.0
TRAINING_PER_SAVING = 100  # the default pace spends at most a hundredth of the time on saving
EPISODES_PER_EVALUATION = 10  # by default, a simulator is interrupted once in this many full-length episodes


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

    def __init__(self, agent: Agent, share: Share, start: int) -> None:
        config = agent.config
        total, eval_every = config.total_frames, config.eval.every_frames
        self._log = Interval(config.log_every_frames or min(max(total // 100, 1), 20_000), start)
        by_default = max(total // 10, 10_000, EPISODES_PER_EVALUATION * _interrupted_frames(agent, share))
        self._evaluate = Interval(by_default if eval_every is None else eval_every, start)
        self._save = Interval(config.checkpoint.every_frames or 0, start)
        self._by_clock = config.checkpoint.every_frames is None
        self._save_time = time.monotonic() + SECONDS_PER_CHECKPOINT

    def due(self, frames: int) -> tuple[bool, bool, bool]:
        """Whether to log a row, to evaluate, and to save. The clock is read only at rows."""
        evaluate = self._evaluate.due(frames)
        row = self._log.due(frames) or evaluate
        save = row and time.monotonic() >= self._save_time if self._by_clock else self._save.due(frames)
        return row, evaluate, save

    def saved(self, seconds: float) -> None:
        self._save_time = time.monotonic() + max(SECONDS_PER_CHECKPOINT, TRAINING_PER_SAVING * seconds)


def _interrupted_frames(agent: Agent, share: Share) -> int:
    """Those of a full-length episode in every env, if an evaluation restarts training's episodes."""
    config, simulator = agent.config, agent.envs.simulator
    if not (simulator and simulator.trains):
        return 0
    steps, every = min(simulator.longest_episode, config.total_frames), config.eval.every_frames
    frames = share.whole_of(int(steps) * config.collector.total_envs)
    if config.eval.episodes and every and every < min(frames, config.total_frames):
        log.warning(
            "Each evaluation restarts training's episodes, and with eval.every_frames=%d none can reach "
            "its time limit; use %d or more, or 0.",
            every,
            frames,
        )
    return frames
