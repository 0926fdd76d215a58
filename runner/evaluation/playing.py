"""The one loop that plays whole episodes, for scores and for videos."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from collectors.batches.layout import INFO
from collectors.envs.games import OUTCOME
from runner.metrics.episodes import EpisodeStatistics, Steps

STUCK_STEPS = 500  # half a minute of an Atari game

Watch = Callable[[TensorDict, Steps], None]  # sees each batch, and which of its steps are scored


class Referee:
    """Of one env. It ends an episode that runs past `max_steps`, and the env then `waits` for a reset.

    So it does one that shows no new screen and gives no reward for `STUCK_STEPS`, if `ends_when_stuck`.
    """

    def __init__(self, episodes: int, max_steps: int, ends_when_stuck: bool) -> None:
        self.episodes_left, self._max_steps, self._ends_when_stuck = episodes, max_steps, ends_when_stuck
        self.begin()

    @property
    def playing(self) -> bool:
        return self.episodes_left > 0 and not self.waits

    def begin(self) -> None:
        self.waits, self._length, self._last_news = False, 0, 0
        self._screens: set[int] = set()

    def judge(self, steps: Steps, env: int, screens: Any) -> None:
        """Marks in `steps` the ends that it calls, and takes out the steps that follow the env's last."""
        watched = self._ends_when_stuck and isinstance(screens, torch.Tensor)
        columns = (column[env, 0].tolist() for column in (steps.reward, steps.ends, steps.stepped))
        for t, (reward, ends, stepped) in enumerate(zip(*columns, strict=True)):
            if not stepped:
                continue
            self._length += 1
            if not watched or reward or self._is_new(screens[env, t]):
                self._last_news = self._length
            if ends:
                self.episodes_left -= 1
                self.begin()
            elif self._length >= min(self._max_steps, self._last_news + STUCK_STEPS):
                self.episodes_left -= 1
                self.waits, steps.ends[env, :, t] = True, True
            if not self.playing:
                steps.stepped[env, :, t + 1 :] = False
                return

    def _is_new(self, screen: torch.Tensor) -> bool:
        known = len(self._screens)
        self._screens.add(zlib.crc32(screen.numpy().tobytes()))
        return len(self._screens) > known


def play(
    collector: Any,
    referees: Sequence[Referee],
    agents: Sequence[str],
    stop: Callable[[], object] = lambda: False,
    watch: Watch | None = None,
) -> np.ndarray | None:
    """The scores of each env's episodes in turn, a game's with its outcome last; None if `stop` came."""
    statistics = EpisodeStatistics(len(referees), agents)
    scores, envs = [], []
    while any(referee.episodes_left for referee in referees):
        if stop():
            return None
        # Not `max_frames_per_traj`, which a vector env that cannot reset single envs would refuse.
        if not any(referee.playing for referee in referees):
            collector.reset()
            for referee in referees:
                referee.begin()
        batch = next(collector)
        steps, screens = Steps.of(batch, agents, to_host=True), batch.get("next").get("observation")
        steps.stepped[[not referee.playing for referee in referees]] = False
        for env, referee in enumerate(referees):
            if referee.playing:
                referee.judge(steps, env, screens)
        if watch:
            watch(batch, steps)
        scores.append(statistics.add(steps))
        if (outcome := batch.get((*INFO, OUTCOME), None)) is not None:
            scores[-1] = np.column_stack([scores[-1], outcome.numpy(force=True)[steps.last]])
        envs.append(steps.last.nonzero()[0])
    return np.concatenate(scores)[np.concatenate(envs).argsort(kind="stable")]
