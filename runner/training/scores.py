"""A run's latest score and its best. Each belongs to the weights and the task that it was measured with."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from runner.envs.env import TASK_KEYS
from runner.storage.checkpoints import BEST, Checkpoints

log = logging.getLogger(__name__)


class Scores:
    def __init__(
        self, task: str, checkpoints: Checkpoints, state: Mapping[str, Any], changed: Mapping[str, str]
    ) -> None:
        """`state` is the checkpoint to resume from, and `changed` the keys that the resume has changed."""
        self._task, self._checkpoints = task, checkpoints
        # An older checkpoint does not name its task.
        self._unnamed_task = None if any(key.startswith(TASK_KEYS) for key in changed) else task
        self._latest: dict[str, float] = state["evaluation"] if state and self._is_ours(state) else {}
        self._best = -math.inf
        self.has_success = "eval/success_rate" in self._latest

    def _is_ours(self, state: Mapping[str, Any]) -> bool:
        return bool(state.get("task", self._unnamed_task) == self._task)

    def begin(self) -> None:
        if (best := self._checkpoints.load_best()) is None:
            return
        if self._is_ours(best):
            self._best = best["evaluation"]["eval/return_mean"]
        else:
            name = self._checkpoints.retire_best(best["frames"]).name
            log.warning("The task has changed, so earlier scores no longer count; %s is now %s.", BEST, name)

    def at(self, frames: int) -> dict[str, float]:
        """The `eval/*` metrics of the weights at `frames`; empty if they have not been evaluated."""
        latest = dict(self._latest)
        return latest if latest.pop("frames", None) == frames else {}

    def add(self, frames: int, figures: Mapping[str, float]) -> bool:
        """Whether it is the best so far. Of equal scores the later wins, having trained for longer."""
        self._latest, score = {"frames": frames, **figures}, figures["eval/return_mean"]
        self.has_success |= "eval/success_rate" in figures
        if not math.isfinite(score):
            log.warning("The evaluation at frame %d has no score, as its return is %s.", frames, score)
            return False
        self._best = max(self._best, score)
        return score == self._best

    def outdate(self) -> None:
        """The weights are about to change."""
        self._latest = {}

    def state_dict(self) -> dict[str, Any]:
        return {"evaluation": self._latest, "task": self._task}
