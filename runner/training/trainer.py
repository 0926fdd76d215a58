"""The one training loop. It knows no algorithm, collector or logger in particular."""

import logging
from dataclasses import dataclass

from runner.algorithms.interface import Clock
from runner.distributed.replicas import SoleCopy
from runner.metrics.updates import DivergedError
from runner.training.evaluating import Evaluating
from runner.training.failures import one_line
from runner.training.intervals import Intervals
from runner.training.live_run import LiveRun
from runner.training.reporting import Reporting
from runner.training.saving import Saving

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    """While the weights are sound, `train` saves them however it ends.

    Every learner runs this loop, and none branches on what only it knows: it asks `learners.any` first.
    """

    run: LiveRun
    replica: SoleCopy
    intervals: Intervals
    evaluating: Evaluating | None
    saving: Saving
    reporting: Reporting

    def _loop(self) -> None:
        run = self.run
        run.watch.start()
        going, _ = self._vote()
        while going:
            self._step()
            row, evaluate, save = self.intervals.due(run.frames)
            going, save = self._vote(save)
            run.watch.lap("update")  # the wait for the other learners' to end
            if not going:
                break
            if not (row or save):
                self.reporting.show_progress()
            elif run.source.acts_during_update and not (evaluate or save):
                self.reporting.begin_row()  # to finish it now would be to wait for the update
            else:
                self._pause(evaluate, save)
                going, _ = self._vote()  # a callback or the score may have stopped the run

    def _step(self) -> None:
        run = self.run
        run.watch.lap("other")
        new_frames, batch = 0, None
        with run.waiting_for_envs():
            new_frames, batch = run.source.take()
        run.watch.lap("collect")
        self.reporting.finish_begun_row()
        run.for_callbacks.frames = frames = run.frames + new_frames
        if new_frames:
            run.call("on_batch", batch)
        if run.learners.any(not new_frames or run.callbacks.failure)[0]:
            return
        run.watch.lap("other")
        run.scores.outdate()
        run.updates.add(frames, self.replica.update(batch, Clock(frames, run.source.policy_version)))
        run.frames = frames  # only now, so that a resume makes up for a batch that was not learned from
        with run.waiting_for_envs():
            run.source.publish_weights()  # on a GPU, this is where the host waits for the update
        run.watch.lap("update")
        run.seconds_to_last_update = run.watch.training

    def _pause(self, evaluate: bool, save: bool) -> None:
        self.run.catch_up()
        if evaluate or save:
            self.replica.align()
        if evaluate and self.evaluating:
            self.evaluating.evaluate_or_warn()
        self.reporting.write_row()
        if save:
            self.run.stop.save_requested = False
            self.saving.save_or_warn()

    def _vote(self, save_due: bool = False) -> tuple[bool, bool]:
        """Whether to go on, and whether to save. Saves go by the clock of the first learner."""
        run = self.run
        run.for_callbacks.stopping, ending, save = run.learners.any(
            run.for_callbacks.stopping,
            run.stop.cut_short or run.callbacks.failure,
            run.stop.save_requested or (save_due and not run.learners.rank),
        )
        return not (run.complete or ending), save

    def train(self) -> bool:
        """Trains to the end, or until it is asked to stop and returns False."""
        run = self.run
        self.saving.checkpoints.set_aside_after(run.frames)
        run.scores.begin()
        run.source.begin()
        run.call("on_start")
        run.callbacks.state_dict()  # one that cannot be saved fails now, and not at the first checkpoint
        self.replica.align(starting=True)
        try:
            self._loop()
            finished = self._finish()
        except KeyboardInterrupt:
            if run.stop.received:
                raise  # a second Ctrl-C
            run.learners.leave("it was interrupted")  # wherever in the loop it was
            self._finish(cut_short=True)
            self._end()
            raise
        except (Exception, SystemExit) as error:
            run.learners.leave(one_line(error))
            if self.saving.behind and not (isinstance(error, DivergedError) or run.learners.rank):
                self._rescue()
            raise
        self._end()
        return finished

    def _finish(self, cut_short: bool = False) -> bool:
        run = self.run
        run.catch_up()
        run.for_callbacks.frames = run.frames
        self.replica.align()
        [failed] = run.learners.any(run.callbacks.failure)
        if self.evaluating and run.complete and not (run.score or cut_short or failed):
            self.saving.save_or_warn()  # an env in this process can take it down
            self.evaluating.evaluate()
            if run.score:
                self.reporting.write_row()
        scored = not self.evaluating or bool(run.score)
        # A run that is stopped in its final evaluation writes its last row once it has resumed.
        if self.reporting.behind and (scored or not run.complete):
            self.reporting.write_row()
        self.saving.save(last=True)
        return run.complete and scored

    def _rescue(self) -> None:
        run = self.run
        try:
            run.catch_up()
            if self.reporting.behind and not run.complete:
                self.reporting.write_row()
            self.saving.save(last=True)
        except Exception as second:  # the first is the one to report
            log.warning("The run could not be saved: %s", one_line(second))
        else:
            if self.saving.checkpoints.keep:
                log.info("Saved at frame %d, from which the run can resume.", run.frames)

    def _end(self) -> None:
        self.run.call("on_end")
        self.reporting.add_to_last_row()
        if failure := self.run.callbacks.failure:
            raise failure
        self.run.learners.barrier()  # another's callback may have failed
