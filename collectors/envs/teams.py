"""PettingZoo parallel envs, with a row for each agent that can take part."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from collectors.envs.backends.pettingzoo import agents_of, shared_spaces
from collectors.envs.interface import Ends, no_attribute
from collectors.envs.results import ResultChecks, shown
from collectors.envs.separate import SeparateEnvs, write_row
from collectors.envs.spaces import FlatSpace
from collectors.errors import SetupError

_RETURNED = {
    "reset": ("observations", "infos"),
    "step": ("observations", "rewards", "terminations", "truncations", "infos"),
}


class _AgentChecks(ResultChecks):
    def __init__(self, name: str, observations: FlatSpace, first: int, agents: Sequence[str]) -> None:
        super().__init__(name, observations, first)
        self._agents = agents

    def _where(self, index: int | None, step: int) -> str:
        if index is None:
            return super()._where(None, step)
        env, seat = divmod(index, len(self._agents))
        return f"{self.name} (env {self.first + env}, agent {self._agents[seat]}) at step {step:,}"

    def dicts(self, method: str, result: Any) -> Any:
        names = _RETURNED[method]
        whole = isinstance(result, tuple | list) and len(result) == len(names)
        if whole and all(isinstance(part, Mapping) for part in result):
            return result
        raise self.error(
            f"{method}() gave {shown(result)}; return ({', '.join(names)}), each a dict by agent"
        )

    def entry(self, method: str, name: str, values: Mapping[Any, Any], agent: Any, row: int) -> Any:
        try:
            return values[agent]
        except KeyError:
            raise self.error(f"{method}() left this agent out of its {name}; add it", row) from None


class TeamEnvs(SeparateEnvs):
    """Row `env * len(agents) + i` is the i-th of `possible_agents`. An env restarts once it has no agent.

    An absent agent's row shows the observation of a teammate. Unlike zeros or its own final one, that is
    sure to be one that a policy can act on. Its action goes nowhere, and its reward is 0.
    """

    _envs: list[Any]
    _checks: _AgentChecks

    def __init__(self, envs: Sequence[Any], first: int, name: str) -> None:
        """`first` is the collector's index for the first of `envs`."""
        self._ids = agents_of(envs[0], name)
        spaces = shared_spaces(envs[0], name)
        if any(agents_of(env, name) != self._ids or shared_spaces(env, name) != spaces for env in envs[1:]):
            raise SetupError(f"the copies of {name} differ in their agents or spaces; build them all alike")
        self._lay_out(len(envs) * len(self._ids), *spaces)
        self._envs, self.agents = list(envs), tuple(map(str, self._ids))
        self._checks = _AgentChecks(name, self.observations, first, self.agents)
        self.episode_cap: int | None = None  # of an env's steps
        self._seats = {agent: seat for seat, agent in enumerate(self._ids)}
        self._playing: list[dict[Any, int]] = [{} for _ in envs]  # each env's agents, with their rows
        self._ages = np.zeros(len(envs), np.int64)
        self._starting = np.zeros(self.count, bool)
        self._began, self._over = np.zeros((2, len(envs)), bool)  # at the last step

    def _rows(self, index: int, agents: Sequence[Any]) -> dict[Any, int]:
        try:
            return {agent: index * len(self._ids) + self._seats[agent] for agent in agents}
        except KeyError as error:
            problem = f"its agents include {error.args[0]!r}, which is not in possible_agents; add it there"
            raise self._checks.error(problem) from None

    def reset(self, seeds: Sequence[int | None] | None = None) -> list[np.ndarray]:
        observation = self._new_observation()
        for index in range(len(self._envs)):
            self._begin(index, seeds[index * len(self._ids)] if seeds else None, observation)
        return observation

    def _begin(self, index: int, seed: int | None, observation: list[np.ndarray]) -> None:
        env = self._envs[index]
        observations, _ = self._checks.dicts("reset", env.reset(seed=seed))
        self._playing[index], self._ages[index] = self._rows(index, getattr(env, "agents", ())), 0
        if not self._playing[index]:
            raise self._checks.error("reset() left `agents` empty; list there the agents that act next")
        self._admit("reset", self._playing[index], observations, observation)
        self._fill(index, self._playing[index], observation)

    def _admit(
        self, method: str, rows: dict[Any, int], observations: Any, observation: list[np.ndarray]
    ) -> None:
        for agent, row in rows.items():
            first = self._checks.entry(method, "observations", observations, agent, row)
            write_row(observation, row, self._checks.observation(method, first, row))
            self._starting[row] = True

    def _fill(self, index: int, present: dict[Any, int], observation: list[np.ndarray]) -> None:
        if len(present) < len(self._ids):
            absent = [*self._rows(index, [agent for agent in self._ids if agent not in present]).values()]
            teammate = next(iter((self._playing[index] or present).values()))
            for leaf in observation:
                leaf[absent] = leaf[teammate]

    def step(self, action: list[np.ndarray]) -> tuple[list[np.ndarray], Any, Ends | None]:
        leaves = [unbatch(leaf) for unbatch, leaf in zip(self._unbatch, action, strict=True)]
        actions = [self.actions.join(row) for row in zip(*leaves, strict=True)]
        observation, ends = self._new_observation(), np.zeros((2, self.count), bool)
        self._rewards, self._infos = [0.0] * self.count, [{}] * self.count
        self._starting, self._began = np.zeros(self.count, bool), self._ages == 0
        self._ages += 1
        self._checks.step += 1
        for index, (env, acting) in enumerate(zip(self._envs, self._playing, strict=True)):
            result = env.step({agent: actions[row] for agent, row in acting.items()})
            self._take_result(index, self._checks.dicts("step", result), observation, ends)
        self._over = np.array([not playing for playing in self._playing])
        return observation, self._rewards, (ends[0], ends[1]) if ends.any() else None

    def _take_result(self, index: int, result: Any, observation: list[np.ndarray], ends: np.ndarray) -> None:
        checks, acted = self._checks, self._playing[index]
        for agent, row in acted.items():
            named = zip(_RETURNED["step"][:4], result[:4], strict=True)
            own = [checks.entry("step", name, values, agent, row) for name, values in named]
            values, self._rewards[row], ends[0, row], ends[1, row], self._infos[row] = checks.transition(
                (*own, result[4].get(agent)), row
            )
            write_row(observation, row, values)

        listed = self._rows(index, self._envs[index].agents)
        going = {agent: row for agent, row in acted.items() if not (ends[0, row] or ends[1, row])}
        joining = {agent: row for agent, row in listed.items() if agent not in acted}
        for agent, row in acted.items():
            if agent in going and agent not in listed:
                raise checks.error("it left `agents` neither terminated nor truncated; set one flag", row)
            if agent not in going and agent in listed and (going or joining):
                raise checks.error("it has finished, but is still in `agents`; remove it from there", row)
        if self._ages[index] == self.episode_cap:
            ends[1, [*going.values()]], going, joining = True, {}, {}
        self._admit("step", joining, result[0], observation)
        self._playing[index] = going | joining
        self._fill(index, acted | joining, observation)

    def restart(self, ended: np.ndarray, observation: list[np.ndarray]) -> list[np.ndarray]:
        for index in np.unique(ended.nonzero()[0] // len(self._ids)).tolist():
            if self._playing[index]:
                self._fill(index, self._playing[index], observation)
            else:
                self._begin(index, None, observation)
        return observation

    def episode_flags(self) -> tuple[np.ndarray, np.ndarray]:
        """For each row, whether the last step was the first of its env's episode, and whether the last."""
        return self._began.repeat(len(self._ids)), self._over.repeat(len(self._ids))

    def lineup(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows whose agent takes its first step next, and those that have no agent."""
        absent = np.ones(self.count, bool)
        absent[[row for playing in self._playing for row in playing.values()]] = False
        return self._starting & ~absent, absent

    def call(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        found = [getattr(_layers_with(env, name)[0], name) for env in self._envs]
        return [value(*args, **kwargs) if callable(value) else value for value in found]

    def set_attr(self, name: str, value: Any) -> None:
        for env in self._envs:  # a wrapper reads through to the env, but would keep what is written to it
            setattr(_layers_with(env, name)[-1], name, value)


def _layers_with(env: Any, name: str) -> list[Any]:
    """Those of the env and its wrappers that have the attribute, from the outside in."""
    layers = [env]
    while layers[-1] is not env.unwrapped:
        inner = vars(layers[-1])
        layers.append(inner.get("env", inner.get("aec_env", env.unwrapped)))
    if found := [layer for layer in layers if hasattr(layer, name)]:
        return found
    raise no_attribute(name)
