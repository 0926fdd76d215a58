"""A PettingZoo env whose every number is known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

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
