"""Holds each action for several of an env's steps. Rewards are summed, and an end cuts the repeat short."""

from collections import Counter
from functools import partial
from typing import Any

import gymnasium as gym

from collectors.envs.action_masks import is_result
from collectors.errors import SetupError
from collectors.runtime.imports import import_extra


def with_action_repeat(env: Any, repeat: int) -> Any:
    """A wrapper for a plain or parallel env."""
    if isinstance(env, gym.Env):
        return ActionRepeat(env, repeat)
    if not isinstance(env, import_extra("pettingzoo", "pettingzoo").ParallelEnv):
        raise SetupError(f"action_repeat={repeat} is not for a game whose players take turns; leave it out")
    wrapped = import_extra("pettingzoo.utils", "pettingzoo").BaseParallelWrapper(env)
    wrapped.step = partial(_team_step, env, repeat)
    return wrapped


class ActionRepeat(gym.Wrapper):
    def __init__(self, env: gym.Env, repeat: int) -> None:
        super().__init__(env)
        self.repeat = repeat

    def step(self, action: Any) -> Any:
        total: Any = 0.0
        for _ in range(self.repeat):
            if not is_result(result := self.env.step(action), 5):
                return result  # for the collector to refuse
            observation, reward, terminated, truncated, info = result
            total = total + reward
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


def _team_step(env: Any, repeat: int, actions: dict[Any, Any]) -> Any:
    """It also stops where an agent joins, as that one has no action yet."""
    totals: Counter[Any] = Counter()
    for _ in range(repeat):
        observations, rewards, terminated, truncated, infos = env.step(actions)
        totals.update(rewards)
        if any(terminated.values()) or any(truncated.values()) or {*env.agents} != {*actions}:
            break
    return observations, dict(totals), terminated, truncated, infos
