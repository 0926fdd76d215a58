"""The one training loop. It knows no algorithm, collector or logger in particular."""

import logging
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

from collectors.graphs import Graphs
from runner.algorithms.interface import Algorithm, Clock
from runner.cli.signals import StopSignals
from runner.config.schema import Config
from runner.evaluation.evaluator import Evaluator, statistics
from runner.storage import random_state
from runner.storage.checkpoints import Checkpoints, tensors_in
from runner.tracking.interface import Logger
from runner.training.intervals import Intervals
from runner.training.sources import DataSource
from runner.training.update_metrics import UpdateMetrics, diverged

log = logging.getLogger(__name__)

SECONDS_PER_PROGRESS = 0.5


class Trainer:
    def __init__(
        self,
        config: Config,
        algorithm: Algorithm,
        graphs: Graphs,
        source: DataSource,
        evaluator: Evaluator | None,
        checkpoints: Checkpoints,
        state: Mapping[str, Any] | None,
    ) -> None:
        """`state` is the checkpoint to resume from, which the algorithm and the source have loaded."""
        self._algorithm, self._graphs, self._source = algorithm, graphs, source
        self._evaluator, self._checkpoints = evaluator, checkpoints
        self._total_frames = config.total_frames
        self.frames: int = state["frames"] if state else 0
        self._intervals = Intervals(config, self.frames)
        self._seconds = dict.fromkeys(("collect", "update", "eval", "checkpoint", "other"), 0.0)
        self._seconds.update(state["seconds"] if state else {})
        self._evaluation: dict[str, float] = state["evaluation"] if state else {}  # the latest one
        self._best_return = checkpoints.best_return()
        self._learned = UpdateMetrics()
        self._last_row = self.frames, self._train_seconds
        self._seconds_to_last_update = self._train_seconds
        self._lap_start = perf_counter()
        if state:
            random_state.restore(state["random"])

    def run(self, loggers: Sequence[Logger], signals: StopSignals) -> bool:
        """Trains to `total_frames`, or until a signal stops it and False is returned.

        The first logger shows progress, and also hears of it between rows.
        """
        self._checkpoints.set_aside_after(self.frames)
        self._lap_start = next_progress = perf_counter()
        while self.frames < self._total_frames and not signals.received:
            self._step(signals)
            if self.frames >= self._total_frames or signals.received:
                break
            evaluate = self._intervals.evaluate.due(self.frames)
            at_row = self._intervals.log.due(self.frames) or evaluate
            save = self._intervals.save_due(self.frames, at_row) or signals.save_requested
            if at_row or save:
                self._catch_up()
            if evaluate:
                self._evaluate(signals)
            if at_row or save:
                self._log(loggers)
            elif self._lap_start >= next_progress:
                loggers[0].log({"frames": self.frames, "perf/frames_per_second": self._rate()})
                next_progress = self._lap_start + SECONDS_PER_PROGRESS
            if save:
                signals.save_requested = False
                self._save_or_warn()
        return self._finish(loggers, signals)

    def summary(self) -> dict[str, Any]:
        copies = {name: n for name, n in self._source.counters().items() if name.startswith("copies/")}
        scores = {name: score for name, score in self._evaluation.items() if name != "frames"}
        graphs = {"graphs/update": str(self._graphs), "graphs/acting": self._source.graphs()}
        return (
            {"frames": self.frames, "train_seconds": self._seconds_to_last_update} | scores | copies | graphs
        )

    def _step(self, signals: StopSignals) -> None:
        self._lap("other")
        try:
            frames, batch = self._source.take()
        except Exception:
            self._learned.read()  # if the weights have diverged, that is the cause
            if not signals.received:
                raise
            return  # the signal went to the workers too, and what has been learned is still whole
        self._lap("collect")
        self.frames += frames
        metrics = self._algorithm.update(batch, Clock(self.frames, self._source.policy_version))
        self._learned.add(self.frames, metrics)
        try:
            self._source.publish_weights()  # on a GPU, this is where the host waits for the update
        except Exception:
            if not signals.received:
                raise
        self._lap("update")
        self._seconds_to_last_update = self._train_seconds

    def _catch_up(self) -> None:
        """Waits for the updates that the device still has to do."""
        self._learned.read()
        self._seconds_to_last_update += self._lap("update")

    def _finish(self, loggers: Sequence[Logger], signals: StopSignals) -> bool:
        self._catch_up()
        evaluated = self._evaluator is None or self._evaluation.get("frames") == self.frames
        complete = self.frames >= self._total_frames
        new_scores = False
        try:
            if complete and not evaluated:
                evaluated = new_scores = self._evaluate(signals)
        finally:  # a bug that only evaluation meets must not cost the training
            # A run that is stopped in its final evaluation writes its last row once it has resumed.
            if new_scores or (self.frames > self._last_row[0] and (evaluated or not complete)):
                self._log(loggers)
            self._save()
        return complete and evaluated

    def _evaluate(self, signals: StopSignals) -> bool:
        if self._evaluator is None:
            return False
        self._lap("other")
        scores = self._evaluator.scores(self._algorithm, stop=lambda: signals.received)
        self._lap("eval")
        if scores is None:
            return False
        self._evaluation = {"frames": self.frames} | statistics(scores)
        # Of equal scores the later wins: that policy has trained for longer.
        if self._checkpoints.keep and self._evaluation["eval/return_mean"] >= self._best_return:
            self._best_return = self._evaluation["eval/return_mean"]
            self._save_or_warn(best=True)
        return True

    def _log(self, loggers: Sequence[Logger]) -> None:
        row: dict[str, float] = {"frames": self.frames} | self._source.metrics()
        row.update(self._learned.take_means())
        if self._evaluation.get("frames") == self.frames:
            row.update(self._evaluation)
        row["perf/seconds"] = sum(self._seconds.values())
        row["perf/frames_per_second"] = self._rate()
        row.update((f"perf/{part}_seconds", s) for part, s in self._seconds.items() if part != "other")
        row.update(self._source.counters())
        self._last_row = self.frames, self._train_seconds
        for logger in loggers:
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
