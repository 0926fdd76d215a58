"""Scores a policy on envs of its own, over a fixed number of episodes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from collectors import Collector, EnvRecipe
from runner.algorithms.interface import Algorithm
from runner.config.agent import Agent
from runner.evaluation.episodes import EpisodeTracker, per_step

MOST_ENVS = 16
STEPS_PER_BATCH = 50
SEED_OFFSET = 2**31  # keeps evaluation's start states apart from those of training


@dataclass(frozen=True)
class Evaluator:
    """Every env plays exactly one episode: taking the first few to end would favour short ones."""

    recipe: EnvRecipe
    episodes: int
    max_steps: int
    seed: int
    device: torch.device | None = None  # where the policy acts, if not where it is

    @classmethod
    def of(cls, agent: Agent, device: torch.device | None = None) -> Self:
        config, recipe = agent.config, agent.recipe
        max_steps = min(config.eval.max_steps, config.collector.max_frames_per_traj or config.eval.max_steps)
        return cls(recipe, config.eval.episodes, max_steps, config.seed, device)

    def scores(self, algorithm: Algorithm, stop: Callable[[], object] = lambda: False) -> np.ndarray | None:
        """The `[episodes, 2]` returns and lengths of greedy play; None if `stop` cut it short."""
        rounds = []
        with torch.random.fork_rng(devices=[]):  # training must not depend on how often it is evaluated
            for first in range(0, self.episodes, MOST_ENVS):
                scores = self._play(algorithm, min(MOST_ENVS, self.episodes - first), first, stop)
                if scores is None:
                    return None
                rounds.append(scores)
        return np.concatenate(rounds)

    def _play(self, algorithm: Algorithm, num_envs: int, first: int, stop: Callable) -> np.ndarray | None:
        tracker, envs = EpisodeTracker(num_envs), np.arange(num_envs)
        scores: dict[int, np.ndarray] = {}
        with Collector(
            self.recipe,
            algorithm.policy,
            policy_state=algorithm.policy_state,
            policy_device=self.device,
            num_envs=num_envs,
            frames_per_batch=num_envs * STEPS_PER_BATCH,
            total_frames=-1,
            exploration_type="deterministic",
            seed=int(np.random.SeedSequence([self.seed, SEED_OFFSET + first]).generate_state(1)[0]),
        ) as collector:
            # Not `max_frames_per_traj`, which a vector env that cannot reset single envs would refuse.
            for steps_left in range(self.max_steps, 0, -STEPS_PER_BATCH):
                if stop():
                    return None
                batch = next(collector)[:, :steps_left]
                rows = per_step(batch["next", "done"]).nonzero()[0].tolist()
                for env, score in zip(rows, tracker.add_batch(batch, envs), strict=True):
                    scores.setdefault(env, score)
                if len(scores) == num_envs:
                    break
        return np.stack([scores.get(env, tracker.running[env]) for env in range(num_envs)])


def statistics(scores: np.ndarray) -> dict[str, float]:
    returns, lengths = scores.T
    return {
        "eval/return_mean": float(returns.mean()),
        "eval/return_std": float(returns.std()),
        "eval/length_mean": float(lengths.mean()),
    }
