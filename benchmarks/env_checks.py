"""What it costs to check every result of an env, versus the same collector with the checks taken out."""

import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.harness import Result, compare, interleave
from benchmarks.tasks import CARTPOLE, STEPS, Plain
from collectors import Collector, EnvRecipe
from collectors.envs.backends import native, separate, sync_and_async
from collectors.envs.separate import SeparateEnvs
from collectors.envs.vector import VectorEnvs

ROUNDS = 101


class UncheckedSeparate(SeparateEnvs):
    def step(self, action: Any) -> Any:
        per_env, rows = self._unbatch[0](action[0]), np.empty(*self._layouts[0])
        rewards, infos, ends = self._rewards, self._infos, None
        for index, step in self._steps:
            rows[index], rewards[index], terminated, truncated, infos[index] = step(per_env[index])
            if terminated or truncated:
                ends = ends or (np.zeros(self.count, bool), np.zeros(self.count, bool))
                ends[0][index], ends[1][index] = terminated, truncated
        return [rows], rewards, ends

    def restart(self, ended: Any, observation: Any) -> Any:
        for index in ended.nonzero()[0].tolist():
            observation[0][index] = self._envs[index].reset()[0]
        return observation

    def check_rollout(self, batch: Any) -> None:
        pass


class UncheckedVector(VectorEnvs):
    def _leaves(self, method: str, observation: Any, among: Any = None) -> Any:
        return [np.array(observation, np.float32)]

    def _result(self, result: Any) -> Any:
        return self._leaves("step", result[0]), *result[1:]

    def _with_final(self, leaves: Any) -> Any:
        rows = leaves[0].copy()
        for index in self._ended.nonzero()[0]:
            rows[index] = self._info["final_obs"][index]
        return [rows]

    def check_rollout(self, batch: Any) -> None:
        pass


class UncheckedSync(UncheckedVector, sync_and_async.GymnasiumEnvs):
    pass


def batch_microseconds(collector: Collector) -> Callable[[], float]:
    def measure() -> float:
        start = time.thread_time()
        next(collector)
        return 1e6 * (time.thread_time() - start)

    return measure


def cost(backend: str, count: int) -> Result:
    """Both play the same episodes, so each round compares the same work."""

    def build() -> Collector:
        env = EnvRecipe(CARTPOLE, backend)
        return Collector(env, Plain(CARTPOLE), num_envs=count, frames_per_batch=count * STEPS, seed=0)

    with (
        patch.object(separate, "SeparateEnvs", UncheckedSeparate),
        patch.object(native, "VectorEnvs", UncheckedVector),
        patch.object(sync_and_async.Sync, "step_with", UncheckedSync),
        patch.object(sync_and_async, "CheckedEnv", lambda env, index: env),
    ):
        unchecked = build()
    with unchecked, build() as ours:
        contenders = {"ours": batch_microseconds(ours), "no checks": batch_microseconds(unchecked)}
        figures = interleave(contenders, ROUNDS)
    title = f"{CARTPOLE}, {count} env{'s' * (count > 1)}, {backend}"
    return compare(title, figures, *contenders, "µs a batch", target=1.02, at_most=True)


def run() -> Iterator[Result]:
    for backend, count in (("separate", 1), ("separate", 16), ("sync", 16), ("native", 256)):
        yield cost(backend, count)
