"""The part of the loop that writes checkpoints."""

import contextlib
import logging
from typing import Any

from runner.distributed.checkpoints import ReplayShares
from runner.metrics.updates import diverged
from runner.storage import random_state
from runner.storage.checkpoints import Checkpoints, tensors_in
from runner.training.intervals import Intervals
from runner.training.live_run import LiveRun
from runner.training.reporting import Reporting

log = logging.getLogger(__name__)


class Saving:
    def __init__(
        self,
        run: LiveRun,
        checkpoints: Checkpoints,
        replay: ReplayShares | None,
        reporting: Reporting,
        intervals: Intervals,
    ) -> None:
        self._run, self.checkpoints, self._replay = run, checkpoints, replay
        self._reporting, self._intervals = reporting, intervals
        self._saved_frames = run.frames

    @property
    def behind(self) -> bool:
        return self._run.frames > self._saved_frames

    def save_or_warn(self, best: bool = False) -> None:
        try:
            self.save(best)
        except OSError as error:
            log.warning("%s. Training goes on.", error)

    def save(self, best: bool = False, last: bool = False) -> None:
        run, checkpoints, replay = self._run, self.checkpoints, self._replay
        if not (checkpoints.keep and run.frames):
            return
        run.watch.lap("other")
        state = self._state()
        try:
            if best:
                checkpoints.save_best(state)
            else:
                if replay:
                    replay.hand_in(run.frames)
                checkpoints.save(state, replay)
                self._saved_frames = run.frames
        except OSError as error:
            remedy = "free some space"
            if last and self.behind:
                self._saved_frames = run.frames  # one try is enough
                if elsewhere := checkpoints.save_elsewhere(state, replay):
                    remedy += f", and move {elsewhere} there"
            raise OSError(
                f"cannot save a checkpoint in {checkpoints.folder} ({error.strerror or error}); "
                f"earlier ones are whole; {remedy}"
            ) from error
        finally:
            seconds = run.watch.lap("checkpoint")
            if not best:
                self._intervals.saved(seconds)

    def _state(self) -> dict[str, Any]:
        run, config = self._run, self._run.agent.config
        learned = run.agent.algorithm.state_dict()
        # A last step can ruin the weights although its loss was finite.
        if any(tensor.isnan().any() for tensor in tensors_in(learned)):
            raise diverged("the weights are no longer finite", run.frames)
        if not run.score:  # or they stay those that the score was measured with
            with contextlib.suppress(Exception):  # the last ones read will do
                run.gather_wrapper_statistics()
        return run.scores.state_dict() | {
            "frames": run.frames,
            "logged_frames": self._reporting.logged_frames,
            "unwritten_rows": self._reporting.loggers.unwritten_rows,
            "algorithm": learned,
            **run.agent.envs.state_dict(),
            "experience": run.source.state_dict(),
            "random": random_state.capture(),
            "seconds": run.watch.seconds,
            "stopped_short_of": config.total_frames if run.for_callbacks.stopping else None,
            "target_return": config.eval.target_return,
            "callbacks": run.callbacks.state_dict(),
        }
