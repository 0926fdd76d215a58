import os
import signal
from abc import abstractmethod
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

from collectors import Collector, EnvRecipe
from collectors.errors import InputError
from collectors.replay import HindsightReplay, ReplayBuffer
from tests.collectors.conftest import only
from tests.collectors.goal_envs import CostsEffort, EndsAtGoal, Trail


def connected(env=None, capacity=1000, info_keys=(), **settings):
    replay = HindsightReplay(capacity, **{"strategy": "future", "fraction": 1.0, "seed": 0, **settings})
    replay.connect(env or Trail(), info_keys)
    return replay


def filled(make=Trail, info_keys=(), **settings):
    replay = connected(make(), info_keys=info_keys, **settings)
    options = {"frames_per_batch": 8, "total_frames": 200, "info_keys": info_keys, "seed": 0}
    with Collector(make, None, num_envs=2, replay_buffer=replay, **options) as collector:
        list(collector)
    return replay


def draw(replay, size=(2, 2000)):
    sample = replay.sample(size).reshape(-1)
    seen, after = sample["observation"], sample["next"]
    assert seen["desired_goal"].equal(after["observation", "desired_goal"])
    (name, t), (goal_name, goal) = (
        seen[key].numpy().T.astype(int) for key in ("achieved_goal", "desired_goal")
    )
    assert (goal_name == name).all()
    flags = {key: after[key].numpy()[:, 0] for key in ("reward", "terminated", "truncated", "done")}
    length, discount = seen["observation"].numpy()[:, 0], sample["discount"].numpy()[:, 0]
    return SimpleNamespace(name=name, t=t, goal=goal, length=length, discount=discount, **flags)


def steps_of(batches):
    """(episode, steps taken before) of each real step, in the order of writing."""
    real = (b[b["collector", "mask"]] if ("collector", "mask") in b.keys(True) else b for b in batches)
    return [tuple(x) for b in real for x in b["observation", "achieved_goal"].reshape(-1, 2).int().tolist()]


def require_goals(replay, written):
    """The samples have every goal that the strategy allows the live steps, and no other."""
    reached = {name: t + 1 for name, t in written}
    expected = {
        (name, t, goal)
        for name, t in written[-replay.capacity :]
        for goal in range(t + 1 if replay.strategy == "future" else reached[name], reached[name] + 1)
    }
    got = draw(replay, (2, 4000))
    assert set(zip(got.name.tolist(), got.t.tolist(), got.goal.tolist(), strict=True)) == expected
    assert (got.reward == np.where(got.goal == got.t + 1, 5, -1)).all()


@pytest.mark.parametrize("strategy", ["future", "final"])
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ({}, {"frames_per_batch": 3}),
        ({}, {"frames_per_batch": 45}),  # more than the ring holds
        ({}, {"frames_per_batch": 12, "max_frames_per_traj": 4}),
        ({}, {"frames_per_batch": 12, "reset_at_each_iter": True}),
        ({"backend": "sync", "autoreset": "next_step"}, {"frames_per_batch": 12}),
    ],
)
def test_goals_are_the_later_steps_of_the_episode_as_the_ring_turns(strategy, recipe, options):
    replay, written = connected(capacity=29, strategy=strategy), []
    env = EnvRecipe("tests.collectors.goal_envs:Trail-v0", **recipe)
    with Collector(env, None, num_envs=3, replay_buffer=replay, seed=0, **options) as collector:
        for count in (1, 1, 1, 2, 1, 15, 1, 1):
            written += steps_of(next(collector) for _ in range(count))
            require_goals(replay, written)
            if count == 2:
                collector.reset()


@only("multisync-shared", "multiasync-snapshot")
def test_goals_stay_in_their_episode_while_workers_write_and_one_is_killed(setup):
    replay = connected(capacity=64, strategy="final")
    collector = setup(Trail, None, envs=4, steps=2, replay_buffer=replay, max_restarts=1, seed=0)
    spans_batches = False
    with pytest.warns(UserWarning, match="replacing a worker"):  # noqa: PT031
        for round_ in range(20):
            setup.rounds(collector)
            got = draw(replay, 200)
            assert ((got.t < got.goal) & (got.goal <= got.length)).all()
            assert len(set(zip(got.name, got.goal, strict=True))) == len(set(got.name))
            spans_batches |= (got.goal - got.t == 12).any()
            if round_ == 5:
                os.kill(collector.worker_pids[0], signal.SIGKILL)
    assert spans_batches
    assert collector.stats()["worker_restarts"] == 1


def test_future_goals_are_equally_likely_and_the_other_samples_are_as_written():
    got = draw(filled(fraction=0.75), 60_000)
    kept = got.goal == -1
    assert kept.mean() == pytest.approx(0.25, abs=0.01)
    assert (got.reward[kept] == -1).all()
    goals = got.goal[~kept & (got.length == 3) & (got.t == 0) & np.isin(got.name, got.name[got.t == 2])]
    assert np.bincount(goals) / len(goals) == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3], abs=0.05)


class LeavesItAbstract(Trail):
    @abstractmethod
    def compute_terminated(self, achieved, desired, info):
        raise NotImplementedError


@pytest.mark.parametrize("kind", [Trail, LeavesItAbstract, EndsAtGoal])
def test_a_new_goal_ends_the_episode_only_if_the_env_says_so_and_a_fall_always_does(kind):
    got = draw(filled(kind, gamma=0.5))
    last = got.t + 1 == got.length
    terminated = (last & (got.length % 2 == 1)) | ((got.goal == got.t + 1) & (kind is EndsAtGoal))
    assert (got.terminated == terminated).all()
    assert (got.done == terminated | last).all()
    assert (got.discount == np.where(terminated, 0, 0.5)).all()


def test_an_end_at_the_original_goal_bootstraps_if_it_is_no_end_under_the_new_one():
    class EndsAtFirstGoalOnly(Trail):
        def compute_terminated(self, achieved, desired, info):
            return desired[1] == -1

    got = draw(filled(EndsAtFirstGoalOnly, gamma=0.5))
    assert not got.terminated.any()
    assert (got.truncated == (got.t + 1 == got.length)).all()
    assert (got.discount == 0.5).all()


@pytest.mark.parametrize(
    "reached",
    [
        lambda a, b: np.array_equal(a, b),
        lambda a, b: np.array([a[1] == b[1]]),
        lambda a, b: np.atleast_2d(a)[:, 1] == np.atleast_2d(b)[:, 1],
        lambda a, b: np.full(a.shape[:-1], np.array_equal(a, b)),  # a batch gets the right shape, but wrongly
    ],
)
def test_a_reward_function_need_not_take_a_batch(reached):
    class Other(Trail):
        def compute_reward(self, achieved, desired, info):
            return np.where(reached(achieved, desired), 5.0, -1.0).squeeze()

    replay = filled(Other)
    for size in (2, 500):
        got = draw(replay, size)
        assert (got.reward == np.where(got.goal == got.t + 1, 5, -1)).all()


def test_the_reward_function_gets_the_steps_own_info_and_is_clipped_as_any_reward():
    got = draw(filled(CostsEffort, ["effort"]))
    assert (got.reward == np.where(got.goal == got.t + 1, 5, -1) - (got.t + 1)).all()
    assert set(draw(filled(clip_reward=True)).reward) == {-1, 1}


@pytest.mark.parametrize("sampler", ["uniform", "without_replacement", "prioritized"])
def test_a_restored_buffer_gives_the_same_samples_and_the_save_has_the_original_goals(sampler, tmp_path):
    replay, restored = (filled(capacity=90, sampler=sampler, seed=seed) for seed in (0, 1))
    for each in (replay, restored):
        each.sample(8)
    replay.save(tmp_path)
    restored.restore(tmp_path)
    assert (replay.sample(64).exclude("index") == restored.sample(64).exclude("index")).all()
    assert (ReplayBuffer.load(tmp_path).sample(64)["observation", "desired_goal"][:, 1] == -1).all()


def test_rewards_that_a_wrapper_changes_are_refused_unless_it_computes_them_too():
    class Doubled(gym.RewardWrapper):
        def reward(self, reward):
            return 2 * reward

    class DoubledInHindsight(Doubled):
        def compute_reward(self, *arguments):
            return 2 * self.env.compute_reward(*arguments)

    with pytest.raises(InputError, match=r"differ in (\d) of \1 samples, such as -2 versus -1"):
        filled(lambda: Doubled(Trail())).sample(8)
    assert set(draw(filled(lambda: DoubledInHindsight(Trail()))).reward) == {-2, 10}


def test_a_wrapper_that_changes_only_a_rare_success_is_refused_before_there_is_a_real_one():
    class Sparse(Trail):
        def compute_reward(self, achieved, desired, info):
            return (achieved == desired).all(-1) * 1.0

    with pytest.raises(InputError, match="TransformReward turns the reward 1 into 100"):
        filled(lambda: gym.wrappers.TransformReward(Sparse(), lambda reward: 100 * reward)).sample(64)
    assert set(draw(filled(lambda: gym.wrappers.ClipReward(Sparse(), -1, 1))).reward) == {0, 1}


class Crashes(Trail):
    def step(self, action):
        seen, reward, fell, *rest = super().step(action)
        return seen, reward - 7 * fell, fell, *rest


@pytest.mark.parametrize("limit", [1, np.inf])
def test_a_penalty_that_step_adds_stays_under_a_new_goal(limit):
    with pytest.warns(UserWarning, match="gave the reward -8 where compute_reward gives -1"):
        got = draw(filled(Crashes, clip_reward=limit == 1))
    fell = (got.t + 1 == got.length) & (got.length % 2 == 1)
    assert (got.reward == (np.where(got.goal == got.t + 1, 5, -1) - 7 * fell).clip(-limit, limit)).all()
    assert (got.terminated == fell).all()


def test_rewards_that_differ_only_after_the_first_samples_are_noticed_then():
    draw(replay := filled())
    with Collector(Crashes, frames_per_batch=50, replay_buffer=replay, seed=0) as collector:
        next(collector)
    with pytest.warns(UserWarning, match="If it depends on the goal, remove any wrapper"):
        draw(replay)


def test_a_function_that_is_wrong_only_for_later_batches_gets_no_more_of_them():
    class Fickle(Trail):
        spoiled = False

        def compute_reward(self, achieved, desired, info):
            rewards = super().compute_reward(achieved, desired, info)
            return np.minimum(rewards, 0) if self.spoiled and achieved.ndim == 2 else rewards

    replay = filled(Fickle)
    draw(replay)
    Fickle.spoiled = True
    with pytest.warns(UserWarning, match="compute_reward gave other answers for a batch"):
        got = draw(replay)
    assert (got.reward == np.where(got.goal == got.t + 1, 5, -1)).all()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda achieved, desired, info: info["effort"], r"looks up 'effort'.*env\.info_keys"),
        (lambda achieved, desired, info: None, "compute_reward gave None; return one finite number"),
        (lambda achieved, desired, info: achieved - desired, r"compute_reward gave array\("),
    ],
)
def test_a_reward_function_that_gives_no_reward_is_named(function, message):
    replay, env = filled(), Trail()
    env.compute_reward = function
    replay.connect(env)
    with pytest.raises(InputError, match=message):
        replay.sample(8)


def test_an_env_that_breaks_the_convention_is_refused():
    lacking, mismatched, wrapped = Trail(), Trail(), gym.Wrapper(Trail())
    lacking.compute_reward = None
    goal = gym.spaces.Box(0, 1, (3,))
    mismatched.observation_space = gym.spaces.Dict({**Trail.observation_space.spaces, "desired_goal": goal})
    wrapped.observation_space = gym.spaces.Dict(achieved_goal=goal, desired_goal=goal)
    for env, message in [
        (lacking, "needs compute_reward.*which Trail lacks"),
        (mismatched, "arrays of one shape and type"),
        (wrapped, "a wrapper turns achieved_goal from"),
    ]:
        with pytest.raises(InputError, match=message):
            connected(env)
