"""Run by test_jax.py in a process of its own, as JAX's threads make every later fork unsafe."""

import sys
from functools import partial

import gymnasium as gym
import jax
import jax.numpy as jnp
import pytest
import torch
from gymnasium.envs.functional_jax_env import FunctionalJaxVectorEnv
from gymnasium.experimental.functional import FuncEnv

import runner
from collectors import Collector, EnvRecipe, env_seed
from collectors.errors import SetupError
from tests.collectors.envs import drifting

PENDULUM = EnvRecipe("phys2d/Pendulum-v0", "jax", {"max_episode_steps": 3})


class Watch(gym.vector.VectorWrapper):
    def step(self, actions):
        self.actions, self.result = actions, self.env.step(actions)
        return self.result


class Drift(FuncEnv):
    """The task in drifting.py. A state is the age, the place and the start."""

    observation_space, action_space, spoil = drifting.SPACE, drifting.ACTIONS, False

    def initial(self, rng):
        return jax.random.uniform(rng) * jnp.array([0, 1, 1])

    def transition(self, state, action, rng):
        return state + jnp.array([1, 1 + action, 0])

    def observation(self, state, rng):
        return jnp.where((state[0] == 2) & self.spoil, jnp.nan, state[:2])

    def reward(self, state, action, next_state, rng):
        return 1.0 + action

    def terminal(self, state, rng):
        return drifting.falls(state[0], state[2])

    def transition_info(self, state, action, next_state):
        return {"success": drifting.falls(next_state[..., 0], next_state[..., 2])}  # it gets every env's


def every_transition_is_real_when_episodes_end_apart():
    def make(num_envs, **options):
        return FunctionalJaxVectorEnv(Drift(options), num_envs, drifting.LIMIT)

    gym.register("JaxDrift-v0", vector_entry_point=make)
    for backend in ("jax", "native"):
        drifting.require_the_contract(partial(EnvRecipe, "JaxDrift-v0", backend))


def a_reset_calls_off_the_resets_that_were_due():
    with Collector(PENDULUM, num_envs=2, frames_per_batch=6, seed=0) as collector:
        first = next(collector)["next"]
        collector.set_seed(0)
        assert (next(collector)["next"] == first).all()


def arrays_cross_with_no_copy():
    env = PENDULUM.make_vector([0, 1])
    env.env = inside = Watch(env.env)
    env.reset(seed=0)
    result = env.step(actions := torch.ones(2, 1))
    assert inside.actions.unsafe_buffer_pointer() == actions.data_ptr()
    assert [x.data_ptr() for x in result[:4]] == [x.unsafe_buffer_pointer() for x in inside.result[:4]]


def a_batch_holds_what_the_env_gives_by_itself():
    with Collector(PENDULUM, num_envs=2, frames_per_batch=12, seed=0) as collector:
        batch = next(collector)
    plain = gym.make_vec(PENDULUM.id, 2, "vector_entry_point", max_episode_steps=3)
    plain.reset(seed=env_seed(0, 0))
    for t in range(6):
        observation, reward, _, truncated, _ = plain.step(batch["action"][:, t].numpy())
        after = batch["next"][:, t]
        assert after["observation"].flatten().tolist() == pytest.approx(observation.ravel().tolist())
        assert after["reward"][:, 0].tolist() == pytest.approx(reward.tolist())
        assert after["truncated"][:, 0].tolist() == truncated.tolist() == [t == 2] * 2
    assert batch["collector", "mask"][0].tolist() == [t != 3 for t in range(6)]


def a_run_with_discrete_actions_trains_and_is_scored(folder):
    env = "env=gym", "env.id=phys2d/CartPole-v1", "env.backend=jax", "+env.kwargs.max_episode_steps=3"
    sizes = "collector.num_envs=2", "collector.frames_per_batch=16", "total_frames=32", "eval.episodes=2"
    result = runner.train(*env, *sizes, "device=cpu", "logger=none", folder=folder)
    assert result.summary["eval/return_mean"] == result.metrics[-1]["train/return_mean"] == 3


def an_env_of_other_arrays_is_refused():
    with pytest.raises(SetupError, match="gave no JAX array; use the backend native"):
        Collector(EnvRecipe("CartPole-v1", "jax"), frames_per_batch=2)


if __name__ == "__main__":
    every_transition_is_real_when_episodes_end_apart()
    a_reset_calls_off_the_resets_that_were_due()
    arrays_cross_with_no_copy()
    a_batch_holds_what_the_env_gives_by_itself()
    a_run_with_discrete_actions_trains_and_is_scored(sys.argv[1])
    an_env_of_other_arrays_is_refused()
