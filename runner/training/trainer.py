"""The one training loop. It knows no algorithm, collector or logger in particular."""

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

from collectors.graphs import Graphs
from runner.agent import Agent
from runner.algorithms.interface import Clock
from runner.distributed.replay_shares import ReplayShares
from runner.distributed.replicas import SoleCopy
from runner.evaluation.evaluator import Evaluator, Stop
from runner.learners import LearnerError, Learners
from runner.metrics.episodes import evaluation_metrics
from runner.metrics.stopwatch import Stopwatch
from runner.metrics.updates import DivergedError, UpdateMetrics, diverged
from runner.storage import random_state
from runner.storage.checkpoints import Checkpoints, tensors_in
from runner.storage.run_folder import FILE_ONLY
from runner.tracking.loggers import Loggers
from runner.training.callbacks import Callbacks, Run
from runner.training.failures import one_line
from runner.training.intervals import Intervals
from runner.training.scores import Scores
from runner.training.sources import DataSource
from runner.training.stopping import Abandoned, StopRequest

log = logging.getLogger(__name__)

SECONDS_PER_PROGRESS = 0.5


class Trainer:
    """While the weights are sound, `train` saves them however it ends.

    Every learner runs this loop, and none branches on what only it knows: it asks `learners.any` first.
    """

    def __init__(
        self,
        agent: Agent,
        replica: SoleCopy,
        graphs: Graphs,
        source: DataSource,
        evaluator: Evaluator | None,
        scores: Scores,
        checkpoints: Checkpoints,
        replay: ReplayShares | None,
        loggers: Loggers,
        callbacks: Callbacks,
        stop: StopRequest,
        learners: Learners,
        state: Mapping[str, Any] | None,
    ) -> None:
        """`state` is the checkpoint to resume from, which the other arguments have loaded."""
        self.agent, self.loggers, self._algorithm, self._graphs = agent, loggers, agent.algorithm, graphs
        self._source, self._evaluator, self._scores = source, evaluator, scores
        self._checkpoints, self._callbacks, self._stop = checkpoints, callbacks, stop
        self._replica, self._replay, self._learners = replica, replay, learners
        self._save_due = False
        self._begun_row: dict[str, float] = {}
        state, config = state or {}, agent.config
        self.frames: int = state.get("frames", 0)
        self._saved_frames, self._logged_frames = self.frames, state.get("logged_frames", self.frames)
        self._learned, folder, total = UpdateMetrics(), checkpoints.folder.parent, config.total_frames
        self._run = Run(agent.algorithm, source.collector, folder, total, self.frames, self._learned.add)
        self._run.rank, self._run.world_size = learners.rank, learners.count
        goal = state.get("stopped_short_of"), state.get("target_return")
        self._run.stopping = goal == (total, config.eval.target_return)
        gap = agent.simulator.frames_between_evaluations if agent.simulator else 0
        self._intervals, self._watch = (
            Intervals(config, self.frames, gap),
            Stopwatch(state.get("seconds", {})),
        )
        self._rate_since = self.frames, self._watch.training
        self._seconds_to_last_update = self._watch.training

    def train(self) -> bool:
        """Trains to the end, or until it is asked to stop and returns False."""
        self._checkpoints.set_aside_after(self.frames)
        self._scores.begin()
        self._source.begin()
        self._callbacks.call("on_start", self._run)
        self._callbacks.state_dict()  # one that cannot be saved fails now, and not at the first checkpoint
        self._replica.align(starting=True)
        try:
            self._loop()
            finished = self._finish()
        except KeyboardInterrupt:
            if self._stop.received:
                raise  # a second Ctrl-C
            self._learners.leave("it was interrupted")  # wherever in the loop it was
            self._finish(cut_short=True)
            self._end()
            raise
        except (Exception, SystemExit) as error:
            self._learners.leave(one_line(error))
            self._rescue(error)
            raise
        self._end()
        return finished

    def summary(self) -> dict[str, Any]:
        counters = self._source.counters()
        copies = {name: n for name, n in counters.items() if name.startswith("copies/")}
        scores = {name: x if math.isfinite(x) else None for name, x in self._scores.at(self.frames).items()}
        graphs = {"graphs/update": str(self._graphs), "graphs/acting": self._source.graphs()}
        totals = {"frames": self.frames, "train_seconds": self._seconds_to_last_update}
        return totals | scores | copies | graphs | {"time": self._watch.shares(self._learners.seconds)}

    @property
    def _complete(self) -> bool:
        return self.frames >= self.agent.config.total_frames or self._run.stopping

    def _going(self) -> bool:
        stop, run = self._stop, self._run
        run.stopping, ending, self._save_due = self._learners.any(
            run.stopping, stop.cut_short or self._callbacks.failure, stop.save_requested
        )
        return not (self._complete or ending)

    def _loop(self) -> None:
        self._watch.start()
        next_progress = self._watch.now
        while self._going():
            self._step()
            if not self._going():
                break
            self._watch.lap("update")  # the wait for the other learners' to end
            evaluate = self._intervals.evaluate.due(self.frames)
            at_row = self._intervals.log.due(self.frames) or evaluate
            save = self._intervals.save_due(self.frames, at_row) or self._save_due
            if at_row:  # which is when the clock is read
                save = self._learners.from_first(save)
            if at_row and self._source.acts_during_update and not (evaluate or save):
                self._begun_row = self._begin_row()  # to finish it now would be to wait for the update
                continue
            if at_row or save:
                self._catch_up()
            if evaluate or save:
                self._replica.align()
            if evaluate:
                self._evaluate_or_warn()
            if at_row or save:
                self._log()
            elif self._watch.now >= next_progress:
                self.loggers.show_progress({"frames": self.frames, "perf/frames_per_second": self._rate()})
                next_progress = self._watch.now + SECONDS_PER_PROGRESS
            if save:
                self._stop.save_requested = False
                self._save_or_warn()

    def _step(self) -> None:
        self._watch.lap("other")
        frames = 0
        with self._waiting_for_envs():
            frames, batch = self._source.take()
        if self._learners.any(not frames)[0]:
            return
        self._watch.lap("collect")
        if self._begun_row:
            self._catch_up()
            self._log()
        self._run.frames = frames = self.frames + frames
        self._callbacks.call("on_batch", self._run, batch)
        if self._learners.any(self._callbacks.failure)[0]:
            return
        self._watch.lap("other")
        self._scores.outdate()
        batch = batch if self._algorithm.replay is None else None  # the collector has put it there
        metrics = self._replica.update(batch, Clock(frames, self._source.policy_version))
        self._learned.add(frames, metrics)
        self.frames = frames  # only now, so that a resume makes up for a batch that was not learned from
        with self._waiting_for_envs():
            self._source.publish_weights()  # on a GPU, this is where the host waits for the update
        self._watch.lap("update")
        self._seconds_to_last_update = self._watch.training

    @contextlib.contextmanager
    def _waiting_for_envs(self) -> Iterator[None]:
        """A signal that stops the run may also have ended its workers, which is then no failure."""
        try:
            with self._stop.waiting_for_envs():
                yield
        except (Exception, Abandoned) as error:
            self._learned.read()  # if the weights have diverged, that is the cause
            if not self._stop.explains(error):
                raise

    def _catch_up(self) -> None:
        """Waits for the updates that the device still has to do."""
        self._learned.read()
        self._seconds_to_last_update += self._watch.lap("update")

    def _finish(self, cut_short: bool = False) -> bool:
        self._catch_up()
        self._run.frames = self.frames
        self._replica.align()
        scored = self._evaluator is None or bool(self._scores.at(self.frames))
        [failed] = self._learners.any(self._callbacks.failure)
        if self._complete and not (scored or cut_short or failed):
            self._save_or_warn()  # an env in this process can take it down
            if scored := self._evaluate():
                self._log()
        # A run that is stopped in its final evaluation writes its last row once it has resumed.
        if self.frames > self._logged_frames and (scored or not self._complete):
            self._log()
        self._save(last=True)
        return self._complete and scored

    def _rescue(self, error: BaseException) -> None:
        if isinstance(error, DivergedError) or self._saved_frames == self.frames or self._learners.rank:
            return
        try:
            self._catch_up()
            if self.frames > self._logged_frames and not self._complete:
                self._log()
            self._save(last=True)
        except Exception as second:  # the first is the one to report
            log.warning("The run could not be saved: %s", one_line(second))
        else:
            if self._checkpoints.keep:
                log.info("Saved at frame %d, from which the run can resume.", self.frames)

    def _end(self) -> None:
        self._callbacks.call("on_end", self._run)
        if (logged := self._learned.take_means()) and self._logged_frames == self.frames:
            self.loggers.log({"frames": self.frames, **logged})
        if self._callbacks.failure:
            raise self._callbacks.failure
        self._learners.barrier()  # another's callback may have failed

    def _evaluate(self) -> bool:
        if self._evaluator is None:
            return False
        self._watch.lap("other")
        episodes = None
        try:
            if self._gather_wrapper_statistics():
                episodes = self._learners.on_first(self._play, lambda: self._stop.cut_short)
        finally:
            self._watch.lap("eval")
        if episodes is None:
            return False
        figures = evaluation_metrics(
            episodes, self._scores.has_success or self._source.has_success, self._evaluator.agents
        )
        best = self._scores.add(self.frames, figures)
        self._callbacks.call("on_evaluation", self._run, dict(figures))
        if (target := self.agent.config.eval.target_return) is not None and (
            target <= figures["eval/return_mean"] < math.inf
        ):
            log.info("Reached eval.target_return=%g at frame %d.", target, self.frames)
            self._run.stop()
        if best:
            self._save_or_warn(best=True)
        return True

    def _play(self, stop: Stop) -> Any:
        assert self._evaluator is not None
        with self._waiting_for_envs():
            return self._evaluator.scores(self._algorithm, stop, self._source.envs_closed)
        return None

    def _gather_wrapper_statistics(self) -> bool:
        """Whether every rank's envs have answered."""
        answered = False
        try:
            with self._waiting_for_envs():
                self._source.gather(self.agent.env.statistics)
                answered = True
        finally:
            self.agent.env.statistics.pool(self._learners)
            [silent] = self._learners.any(not answered)
        return not silent

    def _evaluate_or_warn(self) -> None:
        try:
            self._evaluate()
        except LearnerError:
            raise
        except (Exception, SystemExit) as error:
            log.warning("No evaluation at frame %d; training goes on: %s", self.frames, one_line(error))
            log.warning("Its traceback:", exc_info=error, extra=FILE_ONLY)

    def _begin_row(self) -> dict[str, float]:
        return {"frames": self.frames} | self._source.metrics() | self._source.counters()

    def _log(self) -> None:
        row, self._begun_row = self._begun_row or self._begin_row(), {}
        row |= _means_of(self._learners.gather(self._learned.take_means()))
        row |= self._scores.at(self.frames) | self._watch.metrics()
        if self.frames > self._rate_since[0]:
            row["perf/frames_per_second"] = self._rate()
        self._logged_frames, self._rate_since = self.frames, (self.frames, self._watch.training)
        self._callbacks.amend(self._run, row)
        row.update(self._learned.take_means())  # what those hooks have just logged
        self.loggers.log(row)

    def _save(self, best: bool = False, last: bool = False) -> None:
        if not (self._checkpoints.keep and self.frames):
            return
        self._watch.lap("other")
        state, replay = self._state(), self._replay
        try:
            if best:
                self._checkpoints.save_best(state)
            else:
                if replay:
                    replay.hand_in(self.frames)
                self._checkpoints.save(state, replay)
                self._saved_frames = self.frames
        except OSError as error:
            remedy = "free some space"
            if last and self._saved_frames < self.frames:
                self._saved_frames = self.frames  # one try is enough
                if elsewhere := self._checkpoints.save_elsewhere(state, replay):
                    remedy += f", and move {elsewhere} there"
            raise OSError(
                f"cannot save a checkpoint in {self._checkpoints.folder} ({error.strerror or error}); "
                f"earlier ones are whole; {remedy}"
            ) from error
        finally:
            seconds = self._watch.lap("checkpoint")
            if not best:
                self._intervals.saved(seconds)

    def _state(self) -> dict[str, Any]:
        learned = self._algorithm.state_dict()
        # A last step can ruin the weights although its loss was finite.
        if any(tensor.isnan().any() for tensor in tensors_in(learned)):
            raise diverged("the weights are no longer finite", self.frames)
        if not self._scores.at(self.frames):  # or they stay those that the score was measured with
            with contextlib.suppress(Exception):  # the last ones read will do
                self._gather_wrapper_statistics()
        return self._scores.state_dict() | {
            "frames": self.frames,
            "logged_frames": self._logged_frames,
            "unwritten_rows": self.loggers.unwritten_rows,
            "algorithm": learned,
            **self.agent.env_state(),
            "experience": self._source.state_dict(),
            "random": random_state.capture(),
            "seconds": self._watch.seconds,
            "stopped_short_of": self._run.total_frames if self._run.stopping else None,
            "target_return": self.agent.config.eval.target_return,
            "callbacks": self._callbacks.state_dict(),
        }

    def _save_or_warn(self, best: bool = False) -> None:
        try:
            self._save(best)
        except OSError as error:
            log.warning("%s. Training goes on.", error)

    def _rate(self) -> float:
        frames, seconds = self._rate_since
        return (self.frames - frames) / max(self._watch.training - seconds, 1e-9)


def _means_of(ranks: list[dict[str, float]]) -> dict[str, float]:
    """Each name's mean over the learners that have it."""
    if len(ranks) == 1:
        return ranks[0]
    names = dict.fromkeys(name for means in ranks for name in means)
    return {name: sum(x.get(name, 0.0) for x in ranks) / sum(name in x for x in ranks) for name in names}
