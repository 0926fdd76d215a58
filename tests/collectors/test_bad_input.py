import shutil
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn

from collectors import Collector, EnvRecipe, MultiAsyncCollector, MultiSyncCollector, RayCollector
from collectors.workers import processes
from tests.collectors.policies import Constant, echo
from tests.collectors.tiny_envs import Counter, vector_of_counters


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (
            Collector,
            {"num_envs": 16, "frames_per_batch": 100},
            "100 is not a multiple of num_envs=16; use 96 or 112",
        ),
        (MultiSyncCollector, {"num_envs": 5}, "num_envs=5 is not a multiple of num_workers=2; use 4 or 6"),
        (MultiAsyncCollector, {"num_envs": 6}, "not a multiple of envs per worker=3; use 6 or 9"),
        (MultiSyncCollector, {"num_workers": 0}, "num_workers=0 is too small"),
        (MultiSyncCollector, {"num_workers": 10**6}, "over the limit of 1,024"),
        (MultiSyncCollector, {"num_envs": 10**9}, "over the limit of 1,000,000"),
        (MultiSyncCollector, {"frames_per_batch": 10**14}, "of memory that this process may use"),
        (MultiSyncCollector, {"frames_per_batch": 8.5}, "whole number"),
        (MultiSyncCollector, {"total_frames": 0}, "total_frames=0"),
        (MultiSyncCollector, {"seed": -1}, "seed=-1"),
        (MultiSyncCollector, {"timeout": 0}, "timeout=0"),
        (MultiSyncCollector, {"start_method": "fork"}, "use one of forkserver, spawn"),
        (MultiSyncCollector, {"frames_per_bach": 8}, "frames_per_bach; did you mean frames_per_batch"),
        (MultiSyncCollector, {"exploration_type": "greedy"}, "deterministic"),
        (MultiSyncCollector, {"policy_device": ["cpu"] * 3}, "3 devices for 2 workers"),
        (MultiSyncCollector, {"device": "gpu"}, "not a torch device"),
        (MultiSyncCollector, {"device": "cuda:99"}, "device cuda:99"),
        (
            MultiSyncCollector,
            {"weights": "magic"},
            "not a strategy; use auto, shared, snapshot, central, copy",
        ),
        (Collector, {"weights": "central"}, "makes no sense for Collector; use auto, shared, snapshot, copy"),
        (MultiAsyncCollector, {"weights": "central"}, "use auto, snapshot, shared, copy"),
        (RayCollector, {"weights": "shared"}, "use auto, snapshot"),
        (MultiSyncCollector, {"env": "CartPol-v1"}, "Did you mean: `CartPole`"),
        (MultiSyncCollector, {"env": "nowhere:Env-v0"}, "No module named 'nowhere'"),
        (MultiSyncCollector, {"env": Counter()}, "a live env cannot move"),
        (MultiSyncCollector, {"env": 3}, "not a Gymnasium id"),
        (MultiSyncCollector, {"env": [Counter] * 2, "num_envs": 4}, "holds 2"),
        (MultiSyncCollector, {"policy": "best"}, "a module, a function or None"),
    ],
)
def test_a_bad_argument_is_refused_before_any_process_starts(kind, options, message, monkeypatch):
    monkeypatch.delattr(processes, "launch")
    with pytest.raises((ValueError, TypeError), match=message):
        kind(**{"env": "CartPole-v1", "frames_per_batch": 8, **options})


def with_space(space):
    return lambda: gym.wrappers.TransformObservation(Counter(), lambda _: space.sample(), space)


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": with_space(gym.spaces.Text(5))}, "Text space has no fixed size"),
        (
            {"env": with_space(gym.spaces.Box(0, 255, (500, 500), "uint8")), "frames_per_batch": 10**7},
            "limit is",
        ),
        ({"env": [Counter, with_space(gym.spaces.Discrete(2))]}, "differ"),
        ({"env": lambda: vector_of_counters([2, 2, 2], "same_step")}, "num_envs=6; use 6 or 12"),
        ({"env": lambda: vector_of_counters([2], "same_step"), "num_envs": 4}, "vector env of 1"),
        ({"env": lambda: "CartPole-v1"}, "returned a str"),
        ({"env": lambda env=Counter(): env, "num_envs": 4}, "same env twice"),  # noqa: B008
        ({"env": lambda: LOCK and Counter()}, "must be picklable"),
        ({"env": EnvRecipe("CartPole-v1", kwargs={"gravty": 1})}, "does not take the kwargs"),
        ({"env": EnvRecipe("Acrobot-v1", "native")}, "no native vector env"),
        ({"env": "CartPole-v1", "policy": nn.Linear(4, 2)}, "a discrete action is an index"),
        ({"policy": nn.LazyLinear(1)}, "call it once"),
        ({"policy": TensorDictModule(echo, ["pixels"], ["action"])}, "reads 'pixels'"),
        ({"policy": TensorDictModule(echo, ["observation"], ["logits"])}, "must output 'action'"),
        ({"policy": echo, "policy_state": {"hidden": torch.zeros(1)}}, "TensorDictModule"),
    ],
)
def test_a_misfit_that_only_the_envs_reveal_is_named_in_the_caller(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MultiSyncCollector(**{"env": Counter, "frames_per_batch": 8, **options})


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(ImportError, match=r"\[atari\]"):
        Collector("ALE/Pong-v5", frames_per_batch=8)


def test_a_small_dev_shm_is_no_obstacle_or_a_clear_message(monkeypatch):
    usage = shutil.disk_usage("/")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    with pytest.raises(ValueError, match="use weights='snapshot' or 'central'"):
        MultiSyncCollector(Counter, Constant(), frames_per_batch=8)


def test_an_endless_collector_has_no_length():
    with Collector(Counter, frames_per_batch=8) as collector, pytest.raises(TypeError, match="endless"):
        len(collector)


def test_stop_iteration_from_an_env_does_not_pass_for_the_end():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Collector(Counter, lambda observation: next(iter(())), frames_per_batch=8))


PIXELS = np.ones(3, np.uint8)


class Scripted(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (3,), np.uint8), gym.spaces.Discrete(2)

    def __init__(self, reset=(PIXELS, {}), step=(PIXELS, 1.0, False, False, {})):
        self.reset, self.step = lambda **_: reset, lambda _: step


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ({"reset": PIXELS}, r"return \(observation, info\)"),
        ({"reset": (PIXELS[:1], {})}, r"reset\(\) gave the observation .* does not fit Box"),
        ({"reset": (None, {})}, "does not fit Box"),
        ({"step": (PIXELS * 0.7, 1.0, False, False, {})}, r"step\(\) gave the observation .*0\.7"),
        ({"step": (PIXELS, 1.0, False, {})}, "terminated, truncated, info"),
        ({"step": (PIXELS, None, False, False, {})}, "the reward None"),
        ({"step": (PIXELS, np.ones(1), False, False, {})}, "return one number"),
        ({"step": (PIXELS, 1.0, False, False, {"place": np.ones(3)})}, r"info\['place'\] is not a float32"),
    ],
)
def test_a_malformed_result_of_an_env_is_named_and_never_broadcast(script, message):
    with pytest.raises(ValueError, match=message):
        next(Collector(lambda: Scripted(**script), frames_per_batch=2, info_keys=["place"]))
