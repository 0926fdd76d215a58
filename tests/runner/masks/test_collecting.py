from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from collectors import Collector, EnvRecipe
from collectors.envs.action_masks import masked_space
from collectors.envs.mask_wrappers import with_action_mask
from collectors.errors import InputError

ENVS = "tests.runner.masks.envs:"
BACKENDS = [
    ("separate", None),
    ("sync", "same_step"),
    ("sync", "next_step"),
    ("native", "SAME_STEP"),
    ("native", "NEXT_STEP"),
    ("native", "DISABLED"),
]


def recipe(backend="separate", mode=None, name="Doors-v0", key="legal", **kwargs):
    kwargs |= {"mode": mode} if backend == "native" and mode else {}
    autoreset = mode if backend == "sync" else "same_step"
    return EnvRecipe(ENVS + name, backend, kwargs, [partial(with_action_mask, key=key)], autoreset)


def collect(env, policy=None, frames=48, **options):
    with Collector(env, policy, num_envs=2, frames_per_batch=frames, seed=0, **options) as collector:
        batch = next(collector).clone()
    return batch[batch.get(("collector", "mask"), torch.ones(batch.shape, dtype=torch.bool))]


@pytest.mark.parametrize("where", ["info", "observation"])
@pytest.mark.parametrize(("backend", "mode"), BACKENDS)
def test_a_truncated_episode_keeps_the_mask_of_its_true_final_observation(backend, mode, where):
    steps = collect(recipe(backend, mode, where=where, multi=True, truncates=True))
    entry = "action_mask" if where == "info" else "legal"
    last = steps["next", "observation", entry][steps["next", "truncated"][:, 0]]
    assert last.int().unique(dim=0).tolist() == [[1, 0, 1, 1, 0, 0, 1, 0]]
    first = steps["observation", entry][steps["is_init"][:, 0]]
    assert first.int().unique(dim=0).tolist() == [[1, 0, 1, 1, 0, 1, 0, 0]]


@pytest.mark.parametrize(("backend", "mode"), BACKENDS)
def test_no_legal_action_is_an_error_only_if_the_episode_goes_on(backend, mode):
    assert collect(recipe(backend, mode))["next", "terminated"].any()
    with pytest.raises(
        InputError, match=r"\(env 0\) at step 2: there is no legal action, as info\['legal'\]"
    ):
        collect(recipe(backend, mode, stuck_at=2))


def test_an_episode_that_the_collector_cuts_needs_no_legal_action():
    assert collect(recipe(stuck_at=2), max_frames_per_traj=2)["next", "truncated"].sum() == 24


def test_a_tensor_env_with_no_legal_action_is_named_with_the_step():
    assert collect(recipe("native", name="TensorDoors-v0"))["next", "reward"].eq(1).all()
    with pytest.raises(InputError, match=r"TensorDoors-v0 \(env 0\) at step 2: there is no legal action"):
        collect(recipe("native", name="TensorDoors-v0", stuck_at=2))


def test_random_actions_are_uniform_over_the_legal_ones():
    steps = collect(recipe(), frames=1800)
    doors, counts = steps["action"][steps["is_init"][:, 0]].unique(return_counts=True)
    assert doors.tolist() == [2, 4]
    assert abs(counts[0] - 300) < 5 * 150**0.5


@pytest.mark.parametrize("action", [3, 7, -3])
def test_a_policy_that_ignores_the_mask_is_stopped_before_the_env_sees_its_action(action):
    with pytest.raises(InputError, match=rf"Doors-v0 \(env 0\) at step 0: the policy chose {action}, which"):
        collect(recipe(), lambda observation: torch.full((2,), action))


@pytest.mark.parametrize(
    "given", [[1, 0, 0, 1], [[1, 0], [0, 1]], (np.array([1.0, 0]), [False, True]), torch.eye(2)]
)
def test_a_mask_may_be_flat_or_have_a_part_for_each_choice(given):
    mask, _ = masked_space("Env", "legal", gym.spaces.Discrete(2), gym.spaces.MultiDiscrete([2, 2]))
    assert mask.flags(given).tolist() == [True, False, False, True]


@pytest.mark.parametrize("given", [[1, 0], [0, 1, 2], [0, -np.inf, 0], [1, np.nan, 0], "abc", {0, 2}, True])
def test_what_is_no_mask_is_refused(given):
    mask, _ = masked_space("Env", "legal", gym.spaces.Discrete(2), gym.spaces.Discrete(3))
    with pytest.raises(InputError, match=r"Env gave .* as info\['legal'\]; .* shape \(3,\)"):
        mask.flags(given)
