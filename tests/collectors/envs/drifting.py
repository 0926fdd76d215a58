"""One task in the form that each backend takes, and what a batch of it must hold.

An observation is (age, place). An episode starts at a random place in [0, 1), and each step moves it on by
1 + action and earns that. From a start below 1/3 it terminates at age 2, and below 2/3 at age 3, with a
success. Any other is truncated at age 5. With `spoil`, every observation at age 2 is NaN.
"""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from pettingzoo import ParallelEnv

from collectors import Collector
from collectors.errors import EnvError

SPACE, ACTIONS, LIMIT = gym.spaces.Box(-np.inf, np.inf, (2,)), gym.spaces.Discrete(2), 5


def falls(age, start):
    return ((age == 2) & (start < 1 / 3)) | ((age == 3) & (start < 2 / 3))


class Drift(gym.Env):
    observation_space, action_space = SPACE, ACTIONS

    def __init__(self, spoil=False):
        self.spoil, self.seen = spoil, np.zeros(2, np.float32)  # one array for every step

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.start = 0, self.np_random.random(dtype=np.float32)
        self.place = self.start
        self.seen[:] = 0, self.start
        return self.seen, {}

    def step(self, action):
        self.age, self.place = self.age + 1, self.place + 1 + action
        self.seen[:] = np.nan if self.spoil and self.age == 2 else (self.age, self.place)
        fell = bool(falls(self.age, self.start))
        return self.seen, 1.0 + action, fell, self.age == LIMIT, {"success": fell}


class Drifters(ParallelEnv):
    possible_agents = ("a", "b")

    def __init__(self, spoil=False):
        self.parts = {name: Drift(spoil) for name in self.possible_agents}
        self.observation_space, self.action_space = lambda _: SPACE, lambda _: ACTIONS

    def reset(self, seed=None, options=None):
        self.agents = list(self.parts)
        seeds = dict(zip(self.agents, (seed, seed and seed + 1), strict=True))
        return {name: part.reset(seed=seeds[name])[0] for name, part in self.parts.items()}, {}

    def step(self, actions):
        steps = {name: self.parts[name].step(action) for name, action in actions.items()}
        self.agents = [name for name, step in steps.items() if not any(step[2:4])]
        return tuple({name: step[part] for name, step in steps.items()} for part in range(5))


class DriftSimulator:
    """Like MuJoCo Playground's, it takes its seed when it is built."""

    num_actions, device = 1, "cpu"

    def __init__(self, num_envs, seed=0, spoil=False):
        self.num_envs, self.spoil, self.random = num_envs, spoil, torch.Generator().manual_seed(seed)
        self.state = torch.zeros(num_envs, 3)  # age, place and start

    def reset(self, chosen=slice(None)):
        starts = torch.rand(self.num_envs, 1, generator=self.random) * torch.tensor([0, 1, 1])
        self.state[chosen] = starts[chosen]

    def get_observations(self):
        return {"policy": self.state[:, :2].masked_fill((self.state[:, :1] == 2) & self.spoil, torch.nan)}

    def step(self, actions):
        moves = 1.0 + (actions.reshape(-1) > 0)
        self.state[:, 0] += 1
        self.state[:, 1] += moves
        fell, late = falls(self.state[:, 0], self.state[:, 2]), self.state[:, 0] == LIMIT
        done = fell | late
        final = self.get_observations()["policy"].masked_fill(~done[:, None], torch.nan)  # never to be read
        self.reset(done)
        extras = {"time_outs": late, "final_obs": {"policy": final}, "success": fell}
        return self.get_observations(), moves, done, extras


class DriftVector(VectorEnv):
    single_observation_space, single_action_space = SPACE, ACTIONS

    def __init__(self, num_envs, tensors=False, spoil=False):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.inner, self.give = (
            DriftSimulator(num_envs, spoil=spoil),
            torch.as_tensor if tensors else np.array,
        )

    def reset(self, *, seed=None, options=None):
        self.inner.random.manual_seed(seed or 0)
        self.inner.reset()
        return self.give(self.inner.get_observations()["policy"].numpy()), {}

    def step(self, actions):
        seen, reward, _, extras = self.inner.step(torch.as_tensor(actions))
        parts = seen["policy"], reward, extras["success"], extras["time_outs"], extras["final_obs"]["policy"]
        *result, final = (self.give(part.numpy()) for part in parts)
        return *result, {"final_obs": final, "success": result[2]}


gym.register("Drift-v0", Drift, vector_entry_point=DriftVector)


def collect(recipe, seed, batches=3, **options):
    with Collector(recipe, num_envs=4, frames_per_batch=40, seed=seed, record_success=True, **options) as run:
        return torch.cat([next(run) for _ in range(batches)], 1)


def real_steps(row):
    return row[row["collector", "mask"]] if ("collector", "mask") in row.keys(True) else row


def observations(steps):
    return steps["observation"] if torch.is_tensor(steps["observation"]) else steps["observation", "policy"]


def require_true_transitions(batch):
    for row in map(real_steps, batch):
        assert len(row) >= 5
        expected = None
        for step in row:
            seen, after, move = observations(step).tolist(), step["next"], 1 + (step["action"].item() > 0)
            assert step["is_init"].item() == (expected is None)
            if expected is None:
                expected, start = [0, seen[1] % 1], seen[1]
            assert seen == pytest.approx(expected)
            age, place = expected = [expected[0] + 1, expected[1] + move]
            assert observations(after).tolist() == pytest.approx([age, place])
            found = [after[key].item() for key in ("reward", "terminated", "truncated")]
            assert found == [move, falls(age, start), age == LIMIT]
            if after["done"]:
                assert after["success"].item() == falls(age, start)
                expected = None
    done = batch["next", "done"][..., 0]
    assert (done.any(0) & ~done.all(0)).any(), "the episodes must end apart"


def require_seeds_to_matter(first, again, other):
    """Of the first observations under one seed, the same again, and another."""
    assert first.equal(again)
    assert len(torch.cat([first, other]).flatten(1).unique(dim=0)) == 2 * len(first)


def require_the_contract(recipe_with):
    """`recipe_with` gives the recipe for some kwargs."""
    recipe = recipe_with({})
    with Collector(recipe, num_envs=4, frames_per_batch=40, seed=0, record_success=True) as collector:
        require_true_transitions(batch := torch.cat([next(collector) for _ in range(3)], 1))
        collector.set_seed(1)
        require_true_transitions(other := torch.cat([next(collector) for _ in range(3)], 1))
    starts = (observations(each)[:, 0] for each in (other, collect(recipe, 1, 1), batch))
    require_seeds_to_matter(*starts)

    spoiled = recipe_with({"spoil": True})
    with pytest.raises(EnvError, match=r"\(env 0.*\) at step 2: step\(\) gave nan in the observation"):
        collect(spoiled, 0)
    with pytest.warns(UserWarning, match="left out"):
        dropping = collect(spoiled, 0, non_finite="drop")
    real = batch.get(("collector", "mask"), True)
    touched = (observations(batch)[..., 0] == 2) | (observations(batch["next"])[..., 0] == 2)
    assert dropping["collector", "dropped"].equal(real & touched)
    assert dropping["collector", "mask"].equal(real & ~touched)
    assert all(observations(part).isfinite().all() for part in (dropping, dropping["next"]))
