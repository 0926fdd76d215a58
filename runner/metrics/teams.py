"""Episodes of an env with several agents. Each lasts until its last agent has finished."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from tensordict import TensorDict

from collectors.batches.layout import MASK, REWARD, SUCCESS, TEAM_DONE, TEAM_IS_INIT
from runner.metrics.episodes import per_step


class TeamTracker:
    def __init__(self, num_envs: int, agents: Sequence[str]) -> None:
        self.agents = agents
        # Of each env's episode so far, by agent: rewards, steps, successes, failures, and the env's steps.
        self._running = np.zeros((num_envs, len(agents), 5))

    def add_batch(self, batch: TensorDict, rows: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """Each episode that ends in it: its env, and its score. `rows` are the collector's indices.

        A score is the agents' mean return, the length, the success flag, and then each agent's return, which
        is NaN if it took no part.
        """
        real, flag, size = per_step(batch.get(MASK)), per_step(batch.get(SUCCESS)), len(self.agents)
        reported = per_step(batch.get(("next", "done"))) & ~np.isnan(flag)
        columns = per_step(batch.get(REWARD)), real, reported & (flag != 0), reported & (flag == 0)
        steps = np.stack([*columns, np.ones_like(real)], -1, dtype=np.float64)
        starts, ends = per_step(batch.get(TEAM_IS_INIT)), per_step(batch.get(TEAM_DONE))
        scores = []
        for first in range(0, len(rows), size):
            env = int(rows[first]) // size
            edges = np.unique([0, *np.flatnonzero(starts[first]), starts.shape[1]])
            for start, stop in pairwise(edges):
                if starts[first, start]:  # which drops an episode that a worker's restart cut
                    self._running[env] = 0
                with np.errstate(invalid="ignore"):
                    self._running[env] += steps[first : first + size, start:stop].sum(1)
                    if ends[first, stop - 1]:
                        scores.append((env, _score(self._running[env])))
        return scores


def _score(totals: np.ndarray) -> np.ndarray:
    returns, steps, successes, failures, length = totals.T
    success = 0.0 if failures.any() else 1.0 if successes.any() else np.nan
    return np.array([returns[steps > 0].mean(), length[0], success, *np.where(steps > 0, returns, np.nan)])


def team_returns(scores: np.ndarray, agents: Sequence[str]) -> dict[str, np.ndarray]:
    """By the metric's name, the team's return in each episode, and each agent's in those that it was in."""
    if not agents:
        return {}
    each = scores[:, 3:]
    with np.errstate(invalid="ignore"):
        team = np.where(np.isnan(scores[:, 0]), np.nan, np.nansum(each, 1))
    own = {f"agent_return/{name}": x[~np.isnan(x)] for name, x in zip(agents, each.T, strict=True)}
    return {"team_return_mean": team} | {name: x for name, x in own.items() if len(x)}
