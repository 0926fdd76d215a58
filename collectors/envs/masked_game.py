"""The action mask's wrapper for a PettingZoo turn-based game. Importing this needs PettingZoo."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
from pettingzoo.utils import BaseWrapper

from collectors.envs.action_masks import masked_space
from collectors.envs.interface import name_of


class MaskedGame(BaseWrapper):
    def __init__(self, env: Any, key: str) -> None:
        super().__init__(env)
        name = getattr(env, "metadata", {}).get("name") or name_of(env)
        self._masked = {
            agent: masked_space(name, key, env.observation_space(agent), env.action_space(agent))
            for agent in env.possible_agents
        }
        env.reset()
        first = env.agent_selection
        self._method = self._masked[first][0].method_of(env, env.observe(first), env.infos[first])

    def observation_space(self, agent: Any) -> gym.Space:
        return self._masked[agent][1]

    def observe(self, agent: Any) -> Any:
        env, (mask, _), info = self.env, self._masked[agent], None
        if self._method:
            info = None if env.terminations[agent] else {mask.key: self._method(agent)}
        elif mask.in_info:
            info = env.infos[agent]
        return mask.observed(env.observe(agent), info)
