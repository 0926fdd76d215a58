"""What the loop and its parts share: the run, and how far it has got."""

import contextlib
from collections.abc import Iterator

from torch import nn

from runner.agent import Agent
from runner.algorithms.blocks.target import Target
from runner.metrics.stopwatch import Stopwatch
from runner.metrics.updates import UpdateMetrics
from runner.networks.frozen import FrozenModes
from runner.training.callbacks import Callbacks, Run
from runner.training.request import Request
from runner.training.resuming import State
from runner.training.scores import Scores
from runner.training.sources import DataSource
from runner.training.stopping import Abandoned


class LiveRun:
    def __init__(
        self,
        agent: Agent,
        source: DataSource,
        callbacks: Callbacks,
        scores: Scores,
        request: Request,
        state: State,
    ) -> None:
        """`state` is the checkpoint to resume from, which the other arguments have loaded."""
        self.agent, self.source, self.callbacks, self.scores = agent, source, callbacks, scores
        self.stop, self.learners = request.stop, request.share.learners
        self.frames: int = state.get("frames", 0)  # those that have been learned from
        self.updates, self.watch = UpdateMetrics(), Stopwatch(state.get("seconds", {}))
        self.seconds_to_last_update = self.watch.training

        total, target = agent.config.total_frames, agent.config.eval.target_return
        self.for_callbacks = Run(
            agent.algorithm,
            source.collector,
            request.info.folder,
            total,
            self.frames,
            self.updates.add,
            stopping=(state.get("stopped_short_of"), state.get("target_return")) == (total, target),
            rank=self.learners.rank,
            world_size=self.learners.count,
        )
        # A target takes no gradient either, but its mode is for its algorithm to choose.
        self._frozen_modes = FrozenModes(spared=(Target,))
        self._frozen_modes.follow(_modules_in(vars(agent.algorithm)))

    @property
    def complete(self) -> bool:
        return self.frames >= self.agent.config.total_frames or self.for_callbacks.stopping

    @property
    def score(self) -> dict[str, float]:
        """The `eval/*` metrics of the present weights; empty if they have not been evaluated."""
        return self.scores.at(self.frames)

    def call(self, hook: str, *args: object) -> None:
        self.callbacks.call(hook, self.for_callbacks, *args)
        if hook == "on_batch" and self.callbacks:  # One may have frozen or thawed a layer.
            self._frozen_modes.follow(_modules_in(vars(self.agent.algorithm)))

    def catch_up(self) -> None:
        """Waits for the updates that the device still has to do."""
        self.updates.read()
        self.seconds_to_last_update += self.watch.lap("update")

    @contextlib.contextmanager
    def waiting_for_envs(self) -> Iterator[None]:
        """A signal that stops the run may also have ended its workers, which is then no failure."""
        try:
            with self.stop.waiting_for_envs():
                yield
        except (Exception, Abandoned) as error:
            self.updates.read()  # if the weights have diverged, that is the cause
            if not self.stop.explains(error):
                raise

    def gather_wrapper_statistics(self) -> bool:
        """Whether every learner's envs have answered."""
        statistics, answered = self.agent.env.statistics, False
        try:
            with self.waiting_for_envs():
                if self.source.collector is not None:
                    statistics.gather(self.source.collector)
                answered = True
        finally:
            answers, values = zip(*self.learners.gather((answered, statistics.values)), strict=True)
            statistics.pool(values)
        return all(answers)


def _modules_in(value: object) -> list[nn.Module]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [module for item in items for module in _modules_in(item)]
    return [value] if isinstance(value, nn.Module) else []
