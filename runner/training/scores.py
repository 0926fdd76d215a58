"""A run's latest score and its best. Each belongs to the weights and the task that it was measured with."""

import logging
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from runner.envs.task import Task, differences
from runner.storage.checkpoints import BEST, Checkpoints

log = logging.getLogger(__name__)


class Scores:
    def __init__(self, former: Task, task: Task, checkpoints: Checkpoints, state: Mapping[str, Any]) -> None:
        """`state` is the checkpoint to resume from, and `former` the task that the run had until now."""
        self._former, self._task, self._checkpoints = former, task, checkpoints
        self._latest: dict[str, float] = state["evaluation"] if state and self._is_ours(state) else {}
        self._best = -math.inf
        self.has_success = "eval/success_rate" in self._latest

    def _is_ours(self, state: Mapping[str, Any]) -> bool:
        stored = state.get("task")  # an older checkpoint has none, or text
        return not differences(Task(**stored) if isinstance(stored, dict) else self._former, self._task)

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
        return {"evaluation": self._latest, "task": asdict(self._task)}
