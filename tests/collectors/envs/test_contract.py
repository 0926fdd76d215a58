"""Under every backend, each transition is real, each final observation true, and different seeds differ.

jax_checks.py holds JAX's turn. EnvPool and ALE cannot run an env of ours, so each has one of its own.
"""

from functools import partial

import gymnasium as gym
import pytest
import torch
from gymnasium.envs.registration import EnvSpec

import runner
from collectors import Collector, EnvRecipe, MultiSyncCollector, env_seed
from collectors.envs.recipe import BACKENDS
from tests.collectors.envs import drifting

DRIFT, SIMULATOR = f"{drifting.__name__}:Drift-v0", f"{drifting.__name__}:DriftSimulator"
MODES = ("next_step", "same_step", "disabled")
RECIPES = {
    "separate": partial(EnvRecipe, DRIFT, "separate"),
    **{
        f"{x}-{mode}": partial(EnvRecipe, DRIFT, x, autoreset=mode)
        for x in ("sync", "async")
        for mode in MODES
    },
    "native-numpy": partial(EnvRecipe, DRIFT, "native"),
    "native-tensors": lambda kwargs: EnvRecipe(DRIFT, "native", {"tensors": True, **kwargs}),
    "rsl_rl": partial(EnvRecipe, SIMULATOR, "rsl_rl"),
    "pettingzoo": partial(EnvRecipe, f"{drifting.__name__}:Drifters", "pettingzoo"),
}


def test_no_backend_is_left_out():
    assert {name.split("-")[0] for name in RECIPES} | {"jax", "envpool", "ale"} == set(BACKENDS)


@pytest.mark.parametrize("name", RECIPES)
def test_a_backend_keeps_the_contract(name):
    drifting.require_the_contract(RECIPES[name])


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_envpool_keeps_it_on_cartpole():
    batch, again, other = (drifting.collect(EnvRecipe("CartPole-v1", "envpool"), x, 6) for x in (0, 0, 1))
    drifting.require_seeds_to_matter(*(each["observation"][:, 0] for each in (batch, again, other)))
    env = gym.make("CartPole-v1").unwrapped
    for step in drifting.real_steps(batch.reshape(-1)):
        env.reset()
        env.state = step["observation"].double().numpy()
        observation, *rest = env.step(step["action"].item())[:3]
        assert step["next", "observation"].numpy() == pytest.approx(observation, abs=1e-5)
        assert [step["next", key].item() for key in ("reward", "terminated")] == rest
    assert 1 in batch["next", "done"].sum(0)


def test_ale_keeps_it_on_breakout_as_each_game_plays_alone():
    recipe = EnvRecipe("ALE/Breakout-v5", "ale", {"episodic_life": True, "num_threads": 1})
    with Collector(recipe, num_envs=2, frames_per_batch=200, seed=0) as collector:
        batch = next(collector)
    assert 1 in batch["next", "done"].sum(0)
    for index, row in enumerate(batch):
        alone = gym.make_vec(recipe.id, 1, reward_clipping=False, **recipe.kwargs)  # in next-step mode
        seen = alone.reset(seed=env_seed(0, index))[0]
        for step in row:
            assert (step["observation"].numpy() == seen).all()
            seen, reward, terminated, *_ = alone.step(action := step["action"][None].numpy())
            assert (step["next", "observation"].numpy() == seen).all()
            assert (step["next", "reward"].item(), step["next", "terminated"].item()) == (reward, terminated)
            if terminated:
                seen = alone.step(action)[0]
        alone.close()
    assert not batch["next", "done"][0].equal(batch["next", "done"][1])


@pytest.mark.slow
def test_each_workers_simulator_gets_a_seed_of_its_own():
    with MultiSyncCollector(
        EnvRecipe(SIMULATOR, "rsl_rl"), num_envs=4, frames_per_batch=4, seed=0
    ) as workers:
        assert len(next(workers)["observation", "policy"][:, 0, 1].unique()) == 4


def test_a_simulators_seed_that_the_user_gives_is_kept():
    spec = EnvSpec("Seeded", vector_entry_point=partial(drifting.DriftSimulator, seed=7))
    for recipe in (EnvRecipe(SIMULATOR, "rsl_rl", {"seed": 7}), EnvRecipe("Seeded", "rsl_rl", spec=spec)):
        starts = drifting.collect(recipe, 0, 1)["observation", "policy"][:, 0, 1]
        assert starts.equal(torch.rand(4, generator=torch.Generator().manual_seed(7)))


def test_each_run_and_its_later_evaluation_open_the_simulator_with_another_seed(tmp_path):
    seeds = []

    def make(num_envs, seed=0):
        seeds.append(seed)
        return drifting.DriftSimulator(num_envs, seed)

    sizes = "collector.num_envs=4", "collector.frames_per_batch=64", "total_frames=64", "algo.epochs=1"
    for seed in "01":
        overrides = "env.backend=rsl_rl", "logger=none", f"seed={seed}", *sizes
        run = runner.train(*overrides, env=make, folder=tmp_path / seed)
        assert 0 < run.metrics[0]["train/success_rate"] < 1
    runner.evaluate_policy(tmp_path / "0", env=make)
    assert len(set(seeds)) == len(seeds) == 3
