"""Scores a policy on envs of its own, over a fixed number of episodes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from collectors import Collector, EnvRecipe, MultiSyncCollector, WorkerError
from collectors.envs.games import OUTCOME, Match
from collectors.errors import EnvError, OnecopyError
from collectors.runtime.seeding import Seeds
from runner.agent import Agent
from runner.algorithms.interface import Algorithm, evaluated_policy
from runner.envs.env import max_evaluation_steps
from runner.envs.simulator import Simulator
from runner.evaluation.playing import Referee, Watch, play
from runner.learners import Stop
from runner.storage import random_state

log = logging.getLogger(__name__)

MOST_ENVS = 16
MOST_RETRIES = 8
STEPS_PER_BATCH = 50
SEED_OFFSET = 2**31  # keeps evaluation's start states apart from those of training

EnvsClosed = Callable[[], AbstractContextManager[None]]


class _CannotOpen(Exception):
    """Its cause is what building the envs raised."""


@dataclass
class Evaluator:
    """Each env plays a set number of episodes: taking the first few to end would favour short ones."""

    recipe: EnvRecipe
    episodes: int
    max_steps: int
    seed: int
    device: torch.device | None = None  # where the policy acts, if not where it is
    num_envs: int | None = None  # None: a new env for each episode
    deterministic: bool = True
    ends_when_stuck: bool = False
    worker: Mapping[str, Any] | None = None  # options of the process that the envs are kept in, if any
    retries: int = 1
    simulator: Simulator | None = None  # all of whose envs step, however few are scored
    agents: tuple[str, ...] = ()  # of a PettingZoo env
    drops: bool = False  # the episodes whose return is not finite, unless all are such
    match: Match | None = None  # of a turn-based game
    watch: Watch | None = None
    _alone: bool = field(default=False, init=False)  # found out: the env allows one instance
    _needs_room: bool = field(default=False, init=False)  # and training's counts

    @classmethod
    def of(cls, agent: Agent, device: torch.device | None = None, supervised: bool = False) -> Self:
        config, env = agent.config, agent.envs.evaluation
        worker: dict[str, Any] | None = None
        if supervised and not agent.envs.simulator:
            options = {"timeout": config.collector.timeout, "start_method": config.collector.start_method}
            worker = {name: value for name, value in options.items() if value is not None}
            worker["weights"] = "central" if env.device is None else "snapshot"
        return cls(
            env.recipe,
            config.eval.episodes,
            max_evaluation_steps(config),
            config.seed,
            device,
            config.eval.num_envs,
            config.eval.deterministic,
            env.is_atari and config.eval.deterministic,
            worker,
            1 + min(config.collector.max_restarts, MOST_RETRIES),
            agent.envs.simulator,
            env.agents,
            config.env.non_finite == "drop",
        )

    def scores(
        self, algorithm: Algorithm, stop: Stop = lambda: False, training_closed: EnvsClosed | None = None
    ) -> np.ndarray | None:
        """Each episode's score, as `EpisodeStatistics` gives it; None if `stop` cut it short."""
        scores = self._played(algorithm, stop, training_closed)
        if (
            scores is None
            or not self.drops
            or (finite := np.isfinite(scores[:, 0])).all()
            or not finite.any()
        ):
            return scores
        log.warning(
            "The score leaves out %d of %d episodes, whose return is not finite.", sum(~finite), len(finite)
        )
        return scores[finite]

    def _played(
        self, algorithm: Algorithm, stop: Stop, training_closed: EnvsClosed | None
    ) -> np.ndarray | None:
        if self.simulator:
            self.simulator.open_to_score(self.episodes, self.seed)
            with training_closed() if self.simulator.trains and training_closed else nullcontext():
                return self._on_simulator(algorithm, self.simulator.num_envs, stop)
        learned = self._alone, self._needs_room
        while True:
            try:
                with training_closed() if self._needs_room and training_closed else nullcontext():
                    scores = self._rounds(algorithm, stop)
                break
            except _CannotOpen as failure:
                if not self._alone:
                    self._alone = True
                elif training_closed and not self._needs_room:
                    self._needs_room = True
                else:
                    self._alone, self._needs_room = learned
                    raise failure.args[0] from failure.args[0].__cause__
        if learned != (self._alone, self._needs_room):
            room = ", with training's closed and then built anew" * self._needs_room
            log.warning("The env would not open again, so evaluation has one open at a time%s.", room)
        return scores

    def _on_simulator(self, algorithm: Algorithm, count: int, stop: Stop) -> np.ndarray | None:
        """The scored envs are spread out, as neighbours tend to share a terrain."""
        quotas, width = [0] * count, min(self.num_envs or count, count, self.episodes)
        for place in range(width):
            quotas[place * count // width] = len(range(place, self.episodes, width))
        return self._with_retries(algorithm, quotas, 0, stop)

    def _rounds(self, algorithm: Algorithm, stop: Stop) -> np.ndarray | None:
        scores: list[np.ndarray] = []
        width = 1 if self._alone else self.num_envs or MOST_ENVS
        while left := self.episodes - len(scores):
            episodes = left if self.num_envs else min(width, left)
            quotas = [len(range(env, episodes, width)) for env in range(min(width, left))]
            if (played := self._with_retries(algorithm, quotas, len(scores), stop)) is None:
                return None
            scores.extend(played)
        return np.array(scores)

    def _with_retries(
        self, algorithm: Algorithm, quotas: list[int], first: int, stop: Stop
    ) -> np.ndarray | None:
        """A round that fails starts over: keeping what had ended by then would favour short episodes."""
        seed = int(np.random.SeedSequence([self.seed, SEED_OFFSET + first]).generate_state(1)[0])
        for retries_left in range(self.retries, -1, -1):
            if stop():
                break
            try:
                # An env may draw from the global generators, which are also training's.
                with random_state.kept(), self._open(algorithm, len(quotas), seed, first) as collector:
                    return play(collector, self.referees(quotas), self.agents, stop, self.watch)
            except (Exception, SystemExit) as error:
                if stop():
                    break
                if not retries_left or _would_repeat(error):
                    raise
                if not isinstance(error, _CannotOpen):
                    log.warning("Evaluation failed, and is tried again: %s", _last_line(error))
        return None

    def _open(self, algorithm: Algorithm, num_envs: int, seed: int, first: int) -> Any:
        try:
            return self.open(algorithm, num_envs, seed, STEPS_PER_BATCH, first)
        except (Exception, SystemExit) as error:
            if _would_repeat(error) or self.simulator:
                raise
            raise _CannotOpen(error) from None

    def open(
        self, algorithm: Algorithm, num_envs: int, seed: int, steps_per_batch: int, first: int = 0
    ) -> Any:
        """`first` is the number of episodes that have been played already."""
        Seeds(seed).seed_process(0)  # as a worker does
        kind: Any = Collector if self.worker is None else MultiSyncCollector
        return kind(
            replace(self.recipe, match=replace(self.match, first_seat=first)) if self.match else self.recipe,
            evaluated_policy(algorithm),
            policy_state=algorithm.policy_state,
            policy_device=self.device,
            num_envs=num_envs,
            frames_per_batch=num_envs * (len(self.agents) or 1) * steps_per_batch,
            max_frames_per_traj=self.max_steps if self.agents else None,
            exploration_type="deterministic" if self.deterministic else "random",
            record_success="every_step",  # the step limit may end an episode at any
            info_keys=[OUTCOME] if self.match else [],
            non_finite="warn",  # nothing learns from it, and a dropped step would cut its episode in two
            seed=seed,
            **({} if self.worker is None else {"num_workers": 1, **self.worker}),
        )

    def referees(self, quotas: Sequence[int]) -> list[Referee]:
        return [Referee(quota, self.max_steps, self.ends_when_stuck) for quota in quotas]


def _would_repeat(error: BaseException) -> bool:
    return isinstance(error, OnecopyError) and not isinstance(error, WorkerError | EnvError)


def _last_line(error: BaseException) -> str:
    return str(error).strip().splitlines()[-1] if isinstance(error, WorkerError) else repr(error)
