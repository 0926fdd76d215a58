"""PettingZoo envs whose every number is known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

AGENTS = ("early", "steady", "late")
SHIFTS = {"early": (0, 2), "steady": (0, 5), "late": (3, 6)}  # the steps at which each acts
PAY = {"early": 1.0, "steady": 10.0, "late": 100.0}
RETURNS = {"early": 2.0, "steady": 50.0, "late": 300.0}


class Shifts(ParallelEnv):
    """An agent sees its number and the time. `steady` is truncated, and the others terminate."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, continuous=False, render_mode=None):
        self.possible_agents, self.render_mode, self.bonus = list(AGENTS), render_mode, 0.0
        self._actions = spaces.Box(-np.inf, np.inf, (1,)) if continuous else spaces.Discrete(3)

    def observation_space(self, agent):
        return spaces.Box(0, 6, (2,))

    def action_space(self, agent):
        return self._actions

    def _turn(self, time, acted):
        self.time, self.agents = time, [name for name in AGENTS if time in range(*SHIFTS[name])]
        return {name: np.float32([AGENTS.index(name), time]) for name in {*acted, *self.agents}}

    def reset(self, seed=None, options=None):
        return self._turn(0, ()), {name: {} for name in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self._actions.contains(action) for action in actions.values())
        seen = self._turn(self.time + 1, actions)
        left = {name: name not in self.agents for name in seen}
        return (
            seen,
            {name: PAY[name] + self.bonus for name in AGENTS},  # even those that are absent
            {name: gone and name != "steady" for name, gone in left.items()},
            {name: gone and name == "steady" for name, gone in left.items()},
            {name: {"pay": PAY[name], "is_success": left[name]} for name in seen},
        )

    def render(self):
        return np.full((16, 16, 3), 40 * self.time, np.uint8)


class Spoiled(Shifts):
    def __init__(self, spoil):
        super().__init__()
        self._spoil = spoil

    def step(self, actions):
        result = super().step(actions)
        if self.time == 2:
            self._spoil(self, *result)
        return result


class Watched(Shifts):
    """Its state is ten times the time."""

    def __init__(self, has_state=True, **options):
        super().__init__(**options)
        self._has_state = has_state

    def state(self):
        return np.float32([10 * self.time]) if self._has_state else super().state()


class Script(AECEnv):
    """Players move in the given `order`, and see their number and the moves so far.

    Move m pays a 10**m, b twice that and c three times. With `mask`, only the action m % 3 is legal.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, order="abbcac", truncates=False, mask=None, render_mode=None):
        self.possible_agents, self.render_mode, self.games = list("abc"), render_mode, []
        self._order, self._truncates, self._mask = order, truncates, mask

    def observation_space(self, agent):
        return spaces.Box(0, 6, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return np.float32(["abc".index(agent), len(self.games[-1])])

    def legal(self, agent):
        return np.arange(3) == len(self.games[-1]) % 3

    def state(self):
        return np.float32([10 * len(self.games[-1])])

    def reset(self, seed=None, options=None):
        self.games.append([])
        self.agents = list("abc")
        self.rewards, self._cumulative_rewards = dict.fromkeys("abc", 0), dict.fromkeys("abc", 0)
        self._turn(0)

    def _turn(self, move):
        over = move == len(self._order)
        self.agent_selection = "a" if over else self._order[move]
        self.terminations = dict.fromkeys("abc", over and not self._truncates)
        self.truncations = dict.fromkeys("abc", over and self._truncates)
        self.infos = {x: {self._mask: self.legal(x)} if self._mask else {} for x in "abc"}

    def step(self, action):
        agent, move = self.agent_selection, len(self.games[-1])
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        assert not self._mask or action == move % 3
        self.games[-1].append(action)
        self._cumulative_rewards[agent] = 0
        self.rewards = {x: (1 + "abc".index(x)) * 10**move for x in "abc"}
        self._accumulate_rewards()
        return self._turn(move + 1)

    def render(self):
        return np.full((16, 16, 3), 40 * len(self.games[-1]), np.uint8)


class Knockout(Script):
    """a is out after its first move, and only the last move pays, to b. An action also has a Box."""

    def action_space(self, agent):
        return spaces.Tuple([spaces.Box(-1, 1), spaces.Discrete(3)])

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        assert self.action_space("a").contains(action)
        assert action[1] == len(self.games[-1]) % 3
        self.games[-1].append(action)
        over = len(self.games[-1]) == 2
        self.rewards = {x: int(over and x == "b") for x in self.agents}
        self.terminations = {x: over or x == "a" for x in self.agents}
        self.infos = {x: {"action_mask": self.legal(x)} for x in self.agents}
        self.agent_selection = "b"
        return self._deads_step_first()
