"""Envs with action masks. Each raises at an illegal action."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space
from pettingzoo import ParallelEnv


class Doors(gym.Env):
    """Two doors of each choice are open, by the age of the episode. After its third step none is."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, where="info", multi=False, stuck_at=None, truncates=False, render_mode=None):
        self.where, self.stuck_at, self.truncates, self.render_mode = where, stuck_at, truncates, render_mode
        self.counts, self.starts = ([3, 5], [1, -2]) if multi else ([5], [2])
        self.action_space = (
            spaces.MultiDiscrete([3, 5], start=[1, -2]) if multi else spaces.Discrete(5, start=2)
        )
        self.observation_space = spaces.Box(0, 3, (1,))
        if where == "observation":
            masks = spaces.Tuple(map(spaces.MultiBinary, self.counts)) if multi else spaces.Box(0, 1, (5,))
            self.observation_space = spaces.Dict(age=self.observation_space, legal=masks)

    def masks(self):
        closed = self.age == self.stuck_at or (self.age == 3 and not self.truncates)
        doors = [np.isin(np.arange(n), [self.age % n, (self.age + 2) % n]) for n in self.counts]
        return tuple((x & (not closed)).astype(np.int8) for x in doors)

    def action_masks(self):
        assert self.age < 3 or self.truncates, "asked in a terminal state"
        return np.concatenate(self.masks()).astype(bool).tolist()

    def results(self):
        age, masks = np.array([self.age], np.float32), self.masks()
        masks = masks if len(masks) > 1 else masks[0]
        if self.where == "method":
            return age, {}
        return (age, {"legal": masks}) if self.where == "info" else ({"age": age, "legal": masks}, {})

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return self.results()

    def step(self, action):
        for door, start, mask in zip(np.ravel(action), self.starts, self.masks(), strict=True):
            assert door >= start and mask[door - start], f"the illegal action {action} was sent"  # noqa: PT018
        self.age += 1
        (observation, info), ended = self.results(), self.age == 3
        return observation, 1.0, ended and not self.truncates, ended and self.truncates, info

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class MixedDoors(Doors):
    """Its two doors are parts of a nested action, whose structure, dtypes and bounds it checks."""

    def __init__(self, where="method", **kwargs):
        super().__init__(where, multi=True, **kwargs)
        hand = spaces.Tuple([spaces.Box(0.1, 0.3, (2, 1), np.float64), spaces.Discrete(3, start=1)])
        self.action_space = spaces.Dict(
            bits=spaces.MultiBinary([1, 2]),
            hand=hand,
            knocks=spaces.Box(-1, 1, (2,), np.int16),
            lock=spaces.MultiDiscrete([[5]], np.int8, start=[[-2]]),
        )

    def results(self):
        (age, info), (hand, lock) = super().results(), self.masks()
        return age, info and {"legal": {"lock": lock, "hand": (None, hand)}}

    def step(self, action):
        assert action in self.action_space
        assert isinstance(action["hand"], tuple)
        dtypes = [x.dtype for x in (action["bits"], action["hand"][0], action["knocks"], action["lock"])]
        assert dtypes == [np.int8, np.float64, np.int16, np.int8]
        return super().step([action["hand"][1], action["lock"].item()])


def vector_of_doors(num_envs, mode="SAME_STEP", **kwargs):
    return SyncVectorEnv([lambda: Doors(**kwargs)] * num_envs, autoreset_mode=AutoresetMode[mode])


class TeamOfDoors(ParallelEnv):
    """Each agent has its own `Doors`. The late one starts a step in, and so finishes first."""

    metadata = {"name": "team_of_doors"}  # noqa: RUF012
    possible_agents = ("early", "late")

    def __init__(self, mixed=False, **kwargs):
        self.doors = {agent: (MixedDoors if mixed else Doors)(**kwargs) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.doors[agent].observation_space

    def action_space(self, agent):
        return self.doors[agent].action_space

    def action_masks(self, agent):
        return self.doors[agent].action_masks()

    def reset(self, seed=None, options=None):
        self.agents, self.doors["early"].age, self.doors["late"].age = list(self.possible_agents), 0, 1
        return self.by_agent([self.doors[agent].results() for agent in self.agents])

    def step(self, actions):
        results = self.by_agent([self.doors[agent].step(actions[agent]) for agent in self.agents])
        self.agents = [agent for agent in self.agents if not results[2][agent]]
        return results

    def by_agent(self, results):
        return tuple(dict(zip(self.agents, part, strict=True)) for part in zip(*results, strict=True))


class TensorDoors(VectorEnv):
    """One door of four is open. The reward is 1 for it, and NaN for any other."""

    capturable = True

    def __init__(self, num_envs, stuck_at=-1):
        self.num_envs, self.stuck_at = num_envs, stuck_at
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(4)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.age = torch.zeros(num_envs, 1, dtype=torch.int64)

    def action_masks(self):
        return (torch.arange(4) == self.age) & (self.age != self.stuck_at)

    def results(self):
        return self.age.float(), {"legal": self.action_masks()}

    def reset(self, *, seed=None, options=None):
        self.age.zero_()
        return self.results()

    def step(self, actions):
        reward = torch.where(actions == self.age[:, 0], 1.0, torch.nan)
        ended = self.age.add_(1)[:, 0] == 3
        final, final_info = self.results()
        self.age.remainder_(3)
        observation, info = self.results()
        info |= {"final_obs": final, "final_info": final_info}
        return observation, reward, torch.zeros_like(ended), ended, info


class MixedTensorDoors(TensorDoors):
    capturable = True

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.single_action_space = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(4)])
        self.action_space = batch_space(self.single_action_space, num_envs)

    def step(self, actions):
        return super().step(actions[1])


gym.register("MixedDoors-v0", MixedDoors)
gym.register("MixedTensorDoors-v0", vector_entry_point=MixedTensorDoors)
gym.register("Doors-v0", Doors, vector_entry_point=vector_of_doors)
gym.register("TensorDoors-v0", vector_entry_point=TensorDoors)
