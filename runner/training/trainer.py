"""The one training loop. It knows no algorithm, collector or logger in particular."""

import logging
from collections.abc import Mapping
from time import perf_counter
from typing import Any

from collectors.graphs import Graphs
from runner.algorithms.interface import Clock
from runner.config.agent import Agent
from runner.evaluation.evaluator import Evaluator, statistics
from runner.storage import random_state
from runner.storage.checkpoints import Checkpoints, tensors_in
from runner.tracking.interface import Logger
from runner.training.callbacks import Callbacks, Run
from runner.training.intervals import Intervals
from runner.training.sources import DataSource
from runner.training.stopping import StopRequest
from runner.training.update_metrics import UpdateMetrics, diverged

log = logging.getLogger(__name__)

SECONDS_PER_PROGRESS = 0.5


class Trainer:
    def __init__(
        self,
        agent: Agent,
        graphs: Graphs,
        source: DataSource,
        evaluator: Evaluator | None,
        checkpoints: Checkpoints,
        loggers: list[Logger],
        callbacks: Callbacks,
        state: Mapping[str, Any] | None,
    ) -> None:
        """`state` is the checkpoint to resume from, which the other arguments have loaded.

        The first logger shows progress, and also hears of it between rows.
        """
        self.agent, self.loggers, self._algorithm, self._graphs = agent, loggers, agent.algorithm, graphs
        self._source, self._evaluator, self._checkpoints = source, evaluator, checkpoints
        self._callbacks = callbacks
        self._learned, frames = UpdateMetrics(), state["frames"] if state else 0
        folder, total = checkpoints.folder.parent, agent.config.total_frames
        self._run = Run(agent.algorithm, source.collector, folder, total, frames, self._learned.add)
        self._run.stopping = state is not None and state.get("stopped_short_of") == total
        self.frames: int = frames
        self._intervals = Intervals(agent.config, frames)
        self._seconds = dict.fromkeys(("collect", "update", "eval", "checkpoint", "other"), 0.0)
        self._seconds.update(state["seconds"] if state else {})
        self._evaluation: dict[str, float] = state["evaluation"] if state else {}  # the latest one
        self._best_return = checkpoints.best_return()
        self._last_row = self.frames, self._train_seconds
        self._seconds_to_last_update = self._train_seconds
        self._lap_start = perf_counter()
        if state:
            random_state.restore(state["random"])

    def train(self, stop: StopRequest) -> bool:
        """Trains to the end, or until `stop` asks for it and False is returned."""
        self._checkpoints.set_aside_after(self.frames)
        self._callbacks.call("on_start", self._run)
        self._callbacks.state_dict()  # one that cannot be saved fails now, and not at the first checkpoint
        try:
            self._loop(stop)
            finished = self._finish(stop)
        except KeyboardInterrupt:
            if stop.received:
                raise  # a second Ctrl-C
            self._finish(stop, cut_short=True)
            self._end()
            raise
        self._end()
        return finished

    @property
    def _complete(self) -> bool:
        return self.frames >= self.agent.config.total_frames or self._run.stopping

    def _loop(self, stop: StopRequest) -> None:
        self._lap_start = next_progress = perf_counter()
        while not (self._complete or stop.received or self._callbacks.failure):
            self._step(stop)
            if self._complete or stop.received or self._callbacks.failure:
                break
            evaluate = self._intervals.evaluate.due(self.frames)
            at_row = self._intervals.log.due(self.frames) or evaluate
            save = self._intervals.save_due(self.frames, at_row) or stop.save_requested
            if at_row or save:
                self._catch_up()
            if evaluate:
                self._evaluate(stop)
            if at_row or save:
                self._log()
            elif self._lap_start >= next_progress:
                self.loggers[0].log({"frames": self.frames, "perf/frames_per_second": self._rate()})
                next_progress = self._lap_start + SECONDS_PER_PROGRESS
            if save:
                stop.save_requested = False
                self._save_or_warn()

    def summary(self) -> dict[str, Any]:
        copies = {name: n for name, n in self._source.counters().items() if name.startswith("copies/")}
        scores = {name: score for name, score in self._evaluation.items() if name != "frames"}
        graphs = {"graphs/update": str(self._graphs), "graphs/acting": self._source.graphs()}
        return (
            {"frames": self.frames, "train_seconds": self._seconds_to_last_update} | scores | copies | graphs
        )

    def _step(self, stop: StopRequest) -> None:
        self._lap("other")
        try:
            frames, batch = self._source.take()
        except Exception:
            self._learned.read()  # if the weights have diverged, that is the cause
            if not stop.received:
                raise
            return  # the signal went to the workers too, and what has been learned is still whole
        self._lap("collect")
        self._run.frames = frames = self.frames + frames
        self._callbacks.call("on_batch", self._run, batch)
        if self._callbacks.failure:
            return
        self._lap("other")
        batch = batch if self._algorithm.replay is None else None  # the collector has put it there
        metrics = self._algorithm.update(batch, Clock(frames, self._source.policy_version))
        self._learned.add(frames, metrics)
        self.frames = frames  # only now, so that a resume makes up for a batch that was not learned from
        try:
            self._source.publish_weights()  # on a GPU, this is where the host waits for the update
        except Exception:
            if not stop.received:
                raise
        self._lap("update")
        self._seconds_to_last_update = self._train_seconds

    def _catch_up(self) -> None:
        """Waits for the updates that the device still has to do."""
        self._learned.read()
        self._seconds_to_last_update += self._lap("update")

    def _end(self) -> None:
        self._callbacks.call("on_end", self._run)
        if (logged := self._learned.take_means()) and self._last_row[0] == self.frames:
            for logger in self.loggers:
                logger.log({"frames": self.frames, **logged})
        if self._callbacks.failure:
            raise self._callbacks.failure

    def _finish(self, stop: StopRequest, cut_short: bool = False) -> bool:
        self._catch_up()
        self._run.frames = self.frames
        evaluated = self._evaluator is None or self._evaluation.get("frames") == self.frames
        complete = self._complete
        new_scores = False
        try:
            if complete and not (evaluated or cut_short or self._callbacks.failure):
                evaluated = new_scores = self._evaluate(stop)
        finally:  # a bug that only evaluation meets must not cost the training
            # A run that is stopped in its final evaluation writes its last row once it has resumed.
            if new_scores or (self.frames > self._last_row[0] and (evaluated or not complete)):
                self._log()
            self._save()
        return complete and evaluated

    def _evaluate(self, stop: StopRequest) -> bool:
        if self._evaluator is None:
            return False
        self._lap("other")
        scores = self._evaluator.scores(self._algorithm, stop=lambda: stop.received)
        self._lap("eval")
        if scores is None:
            return False
        self._evaluation = {"frames": self.frames} | statistics(scores)
        self._callbacks.call("on_evaluation", self._run, statistics(scores))
        # Of equal scores the later wins: that policy has trained for longer.
        if self._checkpoints.keep and self._evaluation["eval/return_mean"] >= self._best_return:
            self._best_return = self._evaluation["eval/return_mean"]
            self._save_or_warn(best=True)
        return True

    def _log(self) -> None:
        row: dict[str, float] = {"frames": self.frames} | self._source.metrics()
        row.update(self._learned.take_means())
        if self._evaluation.get("frames") == self.frames:
            row.update(self._evaluation)
        row["perf/seconds"] = sum(self._seconds.values())
        if self.frames > self._last_row[0]:
            row["perf/frames_per_second"] = self._rate()
        row.update((f"perf/{part}_seconds", s) for part, s in self._seconds.items() if part != "other")
        row.update(self._source.counters())
        self._last_row = self.frames, self._train_seconds
        self._callbacks.amend(self._run, row)
        row.update(self._learned.take_means())  # what those hooks have just logged
        for logger in self.loggers:
            logger.log(row)

    def _save(self, best: bool = False) -> None:
        if not (self._checkpoints.keep and self.frames):
            return
        self._lap("other")
        learned = self._algorithm.state_dict()
        # A last step can ruin the weights although its loss was finite.
        if any(tensor.isnan().any() for tensor in tensors_in(learned)):
            raise diverged("the weights are no longer finite", self.frames)
        state = {
            "frames": self.frames,
            "algorithm": learned,
            "experience": self._source.state_dict(),
            "random": random_state.capture(),
            "seconds": self._seconds,
            "evaluation": self._evaluation,
            "stopped_short_of": self._run.total_frames if self._run.stopping else None,
            "callbacks": self._callbacks.state_dict(),
        }
        try:
            if best:
                self._checkpoints.save_best(state)
            else:
                self._checkpoints.save(state, None if self._algorithm.offline else self._algorithm.replay)
        except OSError as error:
            raise OSError(
                f"cannot save a checkpoint in {self._checkpoints.folder} ({error.strerror or error}); "
                "earlier ones are whole; free some space"
            ) from error
        finally:
            seconds = self._lap("checkpoint")
            if not best:
                self._intervals.saved(seconds)

    def _save_or_warn(self, best: bool = False) -> None:
        try:
            self._save(best)
        except OSError as error:
            log.warning("%s. Training goes on.", error)

    def _lap(self, part: str) -> float:
        """Books the time since the last lap to `part`."""
        now = perf_counter()
        seconds, self._lap_start = now - self._lap_start, now
        self._seconds[part] += seconds
        return seconds

    @property
    def _train_seconds(self) -> float:
        return sum(self._seconds.values()) - self._seconds["eval"]

    def _rate(self) -> float:
        frames, seconds = self._last_row
        return (self.frames - frames) / max(self._train_seconds - seconds, 1e-9)
