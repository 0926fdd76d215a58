"""One evaluation env's episodes, kept step by step."""

import zlib

import numpy as np

STUCK_STEPS = 500  # half a minute of an Atari game


class Scorecard:
    """An episode that runs past `max_steps` is scored as it stands, and the env then `waits` for a reset.

    So is one that shows no new screen and gives no reward for `STUCK_STEPS`, if screens are given.
    """

    def __init__(self, quota: int, max_steps: int) -> None:
        self.scores: list[tuple[float, ...]] = []
        self._quota, self._max_steps = quota, max_steps
        self.begin()

    @property
    def full(self) -> bool:
        return len(self.scores) >= self._quota

    def begin(self) -> None:
        self.waits, self._return, self._length, self._last_news = False, 0.0, 0, 0
        self._screens: set[int] = set()

    def add(self, steps: list[list[float]], screens: np.ndarray | None) -> None:
        """Each step is its reward, whether it ended the episode, `is_success`, and whether it is real."""
        for t, (reward, done, success, real) in enumerate(steps):
            if self.waits or self.full:
                return
            if not real:
                continue
            self._return += reward
            self._length += 1
            if screens is None or reward or self._is_new(screens[t]):
                self._last_news = self._length
            if done:
                self.scores.append((self._return, self._length, success))
                self.begin()
            elif self._length >= min(self._max_steps, self._last_news + STUCK_STEPS):
                self.scores.append((self._return, self._length, success))
                self.waits = True

    def _is_new(self, screen: np.ndarray) -> bool:
        known = len(self._screens)
        self._screens.add(zlib.crc32(screen.tobytes()))
        return len(self._screens) > known
