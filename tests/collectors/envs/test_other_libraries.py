"""ALE, EnvPool, Gymnasium's vector wrappers and other libraries' envs work, or say what does."""

import gc
import random
import weakref

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers import vector

from collectors import Collector, EnvRecipe
from collectors.errors import SetupError
from tests.collectors.checks import real_steps, values
from tests.collectors.policies import echo
from tests.collectors.tiny_envs import Counter

SHORT = {"max_num_frames_per_episode": 80}


def collect(env, policy=None, **options):
    with Collector(env, policy, seed=0, **options) as collector:
        return next(collector)


def test_ales_info_at_a_games_last_step_is_not_the_next_games():
    recipe = EnvRecipe("ALE/Breakout-v5", "ale")
    fire = lambda observation: torch.ones(1, dtype=torch.int64)  # noqa: E731
    row = collect(recipe, fire, frames_per_batch=160, info_keys={"lives": -1})[0]
    last = values(row, "next", "terminated").index(True)
    assert values(row, "next", "info", "lives")[last - 1 : last + 2] == [1, -1, 5]


class Reusing(Counter):
    """Writes over its one observation and its one `info`."""

    def __init__(self):
        super().__init__()
        self.info = {}

    def reset(self, *, seed=None, options=None):
        self.info["is_success"] = np.False_
        return super().reset(seed=seed)[0], self.info

    def step(self, action):
        *result, _ = super().step(action)
        self.info["is_success"] = np.bool_(result[2])
        return *result, self.info


@pytest.mark.parametrize("backend", ["separate", "sync", "async"])
@pytest.mark.slow
def test_an_episodes_last_observation_and_info_are_its_own_though_the_env_reuses_them(backend):
    recipe = EnvRecipe("Reusing-v0", backend, spec=EnvSpec("Reusing-v0", Reusing))
    row = collect(recipe, echo, frames_per_batch=6, info_keys={"is_success": 7}, record_success=True)[0]
    assert values(row, "next", "observation") == [2, 3, 4] * 2
    assert values(row, "next", "info", "is_success") == [0, 0, 1] * 2
    assert values(row, "next", "success")[2::3] == [1, 1]


class Cropped(VectorWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.single_observation_space = gym.spaces.Box(0, 255, (4, 42, 84), np.uint8)

    def reset(self, **kwargs):
        observation, info = self.env.reset(**kwargs)
        return observation[:, :, :42], info

    def step(self, actions):
        observation, *rest = self.env.step(actions)
        return observation[:, :, :42], *rest


@pytest.mark.parametrize(
    ("wrapper", "shape"),
    [(lambda env: vector.ReshapeObservation(env, (4, 7056)), (4, 7056)), (Cropped, (4, 42, 84))],
)
def test_observation_wrappers_work_under_ale_and_reach_final_observations(wrapper, shape):
    steps = real_steps(collect(EnvRecipe("ALE/Pong-v5", "ale", SHORT, [wrapper]), frames_per_batch=30)[0])
    assert steps["observation"].shape[1:] == shape
    assert steps["next", "truncated"].any()
    assert torch.equal(steps["next", "observation"][:, :3], steps["observation"][:, 1:])


def test_a_noframeskip_id_gets_the_standard_preprocessing_under_ale():
    row = collect(EnvRecipe("BreakoutNoFrameskip-v4", "ale"), frames_per_batch=3, info_keys=["frame_number"])[
        0
    ]
    assert row["observation"].shape[1:] == (4, 84, 84)
    assert row["next", "info", "frame_number"].diff().tolist() == [4, 4]


@pytest.mark.parametrize("backend", ["ale", "separate"])
def test_a_collector_that_is_shut_down_holds_no_emulator(backend):
    """One that is alive at exit makes nanobind print a page about leaks."""
    held = []
    recipe = EnvRecipe("ALE/Pong-v5", backend, wrappers=[lambda env: held.append(weakref.ref(env)) or env])
    with Collector(recipe, frames_per_batch=2) as collector:
        next(collector)
    gc.collect()
    assert [env() for env in held] == [None]


def test_an_atari_id_with_random_frame_skips_names_those_that_work():
    import ale_py  # noqa: F401

    with pytest.raises(SetupError, match="use BreakoutNoFrameskip-v4 or ALE/Breakout-v5"):
        EnvRecipe("Breakout-v4", "ale").spaces()


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_a_partial_batch_size_is_refused_with_what_to_use():
    envpool = pytest.importorskip("envpool")
    for attempt in (
        EnvRecipe("CartPole-v1", "envpool", {"batch_size": 2}).spaces,
        EnvRecipe("ALE/Pong-v5", "ale", {"batch_size": 2}).spaces,
        lambda: collect(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2), frames_per_batch=4),
    ):
        with pytest.raises(SetupError, match=r"batch_size=2 is not supported.*multiasync"):
            attempt()


def test_a_torchrl_env_is_refused_with_what_to_give():
    env = pytest.importorskip("torchrl.envs").GymEnv("CartPole-v1")
    for given in (env, [env], lambda: env, EnvRecipe("Mine", spec=EnvSpec("Mine", lambda: env))):
        with pytest.raises(SetupError, match="GymEnv is a TorchRL env; give the id of the Gymnasium env"):
            collect(given, frames_per_batch=4)


class Drawing(Counter):
    observation_space = gym.spaces.Box(0, 1, (4,), np.float64)

    def __init__(self):
        super().__init__()
        self.level = np.random.random()

    def reset(self, *, seed=None, options=None):
        return self.step(None)[0], {}

    def step(self, action):
        draws = [np.random.random(), random.random(), torch.rand(()).item(), self.level]
        return np.array(draws), 0.0, False, False, {}


def test_each_env_process_has_its_own_repeatable_global_generators():
    recipe = EnvRecipe("Drawing-v0", "async", spec=EnvSpec("Drawing-v0", Drawing))
    with Collector(recipe, num_envs=2, frames_per_batch=4, seed=0) as collector:
        first = next(collector)["observation"]
        collector.set_seed(0)
        assert torch.equal(next(collector)["observation"], first)
    assert torch.equal(collect(recipe, num_envs=2, frames_per_batch=4)["observation"], first)
    assert (first[0] != first[1]).all()


def test_call_and_set_attr_reach_vector_wrappers():
    recipe = EnvRecipe("CartPole-v1", "native", wrappers=[vector.NormalizeObservation, VectorWrapper])
    with Collector(recipe, num_envs=2, frames_per_batch=6) as collector:
        next(collector)
        collector.set_attr("update_running_mean", False)
        next(collector)
        assert [round(moments.count) for moments in collector.call("obs_rms")] == [2 + 6]
        assert collector.call("gravity") == [9.8]
        with pytest.raises(AttributeError, match="'obs_rmz'"):
            collector.call("obs_rmz")


@pytest.mark.parametrize("backend", ["separate", "native"])
def test_a_render_mode_given_to_make_wins_over_the_recipes(backend):
    with EnvRecipe("CartPole-v1", backend, {"render_mode": None}).make(render_mode="rgb_array") as env:
        env.reset(seed=0)
        assert env.render().shape == (400, 600, 3)
