"""An env that breaks its spaces is named, with the step and the value, under every backend."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from collectors import Collector, EnvRecipe, MultiSyncCollector
from collectors.errors import EnvError, SetupError, WorkerError
from tests.collectors.checks import values

BOX = spaces.Box(-1, 1, (4,))
PIXELS = spaces.Box(0, 255, (2,), np.uint8)
NESTED = spaces.Dict(place=BOX, pair=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]))
ZEROS = np.zeros(4, np.float32)


class Breaking(gym.Env):
    """Sound until step 5, which has the entries of `at_five`. Later resets give `at_reset`, if it is set."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=BOX, at_reset=None, **at_five):
        self.observation_space, self.at_reset, self.at_five, self.steps = space, at_reset, at_five, 0

    def reset(self, *, seed=None, options=None):
        return self.at_reset if self.steps and self.at_reset else (self.observation_space.sample(), {})

    def step(self, action):
        self.steps += 1
        sound = {"observation": self.observation_space.sample(), "reward": 1.0, "terminated": False}
        result = {**sound, "truncated": False, "info": {}, **(self.at_five if self.steps == 5 else {})}
        return tuple(result.values())


def recipe(backend, **kwargs):
    return EnvRecipe("Breaking-v0", backend, kwargs, spec=EnvSpec("Breaking-v0", Breaking))


def collect(env, **options):
    with Collector(env, **{"frames_per_batch": 16, "num_envs": 2, "seed": 0, **options}) as collector:
        return next(collector)


FAULTS = [
    ({"observation": 0.5}, r"observation 0\.5, which does not fit Box"),
    ({"observation": np.ones(1, np.float32)}, r"observation \[1\.0\] \(float32, shape \(1,\)\)"),
    ({"observation": np.ones(5, np.float32)}, r"shape \(5,\)\), which does not fit Box"),
    ({"observation": None, "terminated": True}, "observation None"),
    ({"observation": np.array([0, None, 0, 0])}, r"observation \[0, None, 0, 0\]"),
    ({"observation": ["1"] * 4}, r"observation \['1', "),
    ({"space": PIXELS, "observation": np.array([0.5, 1])}, r"observation \[0\.5, 1\.0\]"),
    ({"space": PIXELS, "observation": np.array([256, 1])}, r"observation \[256, 1\]"),
    ({"space": spaces.Discrete(3), "observation": 3}, r"observation 3, which does not fit Discrete\(3\)"),
    ({"space": spaces.Discrete(3), "observation": 1.5}, r"observation 1\.5"),
    ({"space": spaces.MultiDiscrete([2, 5]), "observation": np.array([2, 2])}, r"observation \[2, 2\]"),
    ({"space": NESTED, "observation": {"place": ZEROS}}, "does not fit Dict"),
    ({"space": NESTED, "observation": {"place": 0.0, "pair": (1, [0, 1])}}, r"observation\['place'\] 0\.0"),
    ({"space": NESTED, "observation": {"place": ZEROS, "pair": (0, [0, 1])}}, r"\['pair'\]\[0\] 0,"),
    ({"space": NESTED, "observation": {"place": ZEROS, "pair": (1, [0, 2])}}, r"\['pair'\]\[1\] \[0, 2\]"),
    ({"reward": None}, "reward None"),
    ({"reward": "1"}, "reward '1'"),
    ({"reward": np.ones(2)}, r"reward \[1\.0, 1\.0\]"),
    ({"terminated": np.nan}, "terminated flag nan"),
    ({"terminated": "False"}, "terminated flag 'False'"),
    ({"truncated": 0.99}, r"truncated flag 0\.99"),
    ({"truncated": np.zeros(2, bool)}, r"truncated flag \[False, False\]"),
    ({"more": 1}, r"return \(observation, reward, terminated, truncated, info\)"),
    ({"terminated": True, "at_reset": (0.5, {})}, r"reset\(\) gave the observation 0\.5"),
]


@pytest.mark.parametrize("backend", ["separate", "sync"])
@pytest.mark.parametrize(("fault", "message"), FAULTS)
def test_a_late_fault_is_named_with_its_env_step_and_value(backend, fault, message):
    with pytest.raises(EnvError, match=rf"^Breaking-v0 \(env 0\) at step 5: .*{message}"):
        collect(recipe(backend, **fault))


@pytest.mark.filterwarnings("ignore:.*ERROR")
@pytest.mark.slow
def test_a_fault_in_an_env_process_is_named():
    with pytest.raises(EnvError, match=r"Breaking-v0 \(env 0\) at step 5: .*observation 0\.5"):
        collect(recipe("async", observation=0.5), num_envs=1)


def test_a_fault_inside_a_sync_vector_env_of_ones_own_is_named():
    with pytest.raises(EnvError, match=r"Breaking \(env 1\) at step 5: .*reward None"):
        collect(lambda: SyncVectorEnv([Breaking, lambda: Breaking(reward=None)]))


def test_a_fault_in_a_worker_has_the_collectors_index_and_may_be_outlived():
    envs = [Breaking, lambda: Breaking(observation=0.5)]
    with MultiSyncCollector(envs, frames_per_batch=6, max_restarts=1) as collector:
        next(collector)
        with pytest.warns(UserWarning, match=r"Breaking \(env 1\) at step 5"):
            next(collector)
        with pytest.raises(WorkerError, match=r"EnvError: Breaking \(env 1\) at step 5: .* 0\.5"):
            next(collector)


@pytest.mark.parametrize("backend", ["separate", "sync"])
def test_what_cannot_be_misread_is_accepted(backend):
    loose = {"observation": [1, 0, 0.5, -1], "reward": np.array(2), "terminated": 1, "truncated": np.False_}
    with warnings.catch_warnings(action="error"):
        step = collect(recipe(backend, **loose))[1, 4]["next"]
    assert step["observation"].tolist() == [1, 0, 0.5, -1]
    assert (step["reward"], step["terminated"], step["truncated"]) == (2, True, False)


@pytest.mark.parametrize(("value", "frames"), [(-1.5, 6), (1.5, 2048)])
def test_a_value_outside_its_box_is_kept_and_reported_once(value, frames):
    spec = EnvSpec(f"Straying{frames}-v0", Breaking, kwargs={"observation": np.array([0, 0, value, 0])})
    message = rf"Straying\d+-v0 \(env 1\) at step 5: step\(\) gave {value} in the observation\[2\], which is"
    envs = [lambda: gym.make(spec, observation=ZEROS), lambda: gym.make(spec, disable_env_checker=True)]
    with Collector(envs, frames_per_batch=frames) as collector, pytest.warns(UserWarning, match=message):
        batch = torch.cat([next(collector), next(collector)], 1)
    np.testing.assert_equal(batch["next", "observation"][1, 4, 2].item(), value)
    with warnings.catch_warnings(action="error"):
        collect(envs)


class Batched(VectorEnv):
    """Two envs that observe their age. Env 0's episodes last three steps, and only their ends have `info`."""

    num_envs, single_action_space = 2, spaces.Discrete(2)

    def __init__(self, make, space=None, final=lambda last: last, **at_six):
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = space or spaces.Box(0, 99, ())
        self.make, self.final, self.at_six, self.steps = make, final, at_six, 0

    def reset(self, *, seed=None, options=None):
        return self.make([0, 0]), {}

    def step(self, actions):
        self.steps += 1
        make, ended = self.make, self.steps % 3 == 0
        info = {"final_obs": self.final(make([3, self.steps])), "is_success": make([True, False])}
        result = {
            "observation": make([self.steps % 3, self.steps]),
            "reward": make([1.0, 1.0]),
            "terminated": make([ended, False]),
            "truncated": make([False, False]),
            "info": info if ended else {},
        }
        return tuple({**result, **(self.at_six if self.steps == 6 else {})}.values())


def per_env(last):
    final = np.full(2, None)
    final[0] = last[0]
    return final


@pytest.mark.parametrize("final", [lambda last: last, per_env, lambda last: [last[0], None]])
@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_final_obs_may_come_only_when_an_episode_ends(make, final):
    batch = collect(Batched(make, final=final), record_success=True)
    assert batch["observation"].tolist() == [[0, 1, 2, 0, 1, 2, 0, 1], [0, 1, 2, 3, 4, 5, 6, 7]]
    assert batch["next", "observation"].tolist() == [[1, 2, 3, 1, 2, 3, 1, 2], [1, 2, 3, 4, 5, 6, 7, 8]]
    assert values(batch[0], "next", "success")[2::3] == [1, 1]


@pytest.mark.parametrize("make", [np.array, torch.tensor])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda make: {"observation": make([7])}, r"observation \[7\] .* need numbers of shape \(2,\)"),
        (lambda make: {"observation": None}, "observation None"),
        (lambda make: {"space": spaces.Discrete(9), "observation": make([0, 9])}, "observation 9, which"),
        (lambda make: {"space": spaces.Discrete(9), "observation": make([0, 0.5])}, r"observation 0\.5, "),
        (lambda make: {"reward": 1.0}, r"reward 1\.0, where its 2 envs"),
        (lambda make: {"reward": make([[1.0], [1.0]])}, r"reward \[\[1\.0\], \[1\.0\]\]"),
        (lambda make: {"terminated": make(False)}, "terminated flag False"),
        (lambda make: {"truncated": make([0, 0.5])}, r"truncated flag 0\.5"),
        (lambda make: {"info": {}}, r"ended an episode, but info\['final_obs'\] is None or missing"),
        (lambda make: {"info": {"final_obs": make([3])}}, r"final_obs.* \[3\]"),
        (lambda make: {"info": {"final_obs": [make([3, 3]), None]}}, r"final_obs.* \[3, 3\]"),
        (lambda make: {"info": {"final_obs": [None, make(3)]}}, "final_obs.* None"),
        (lambda make: {"info": [{}, {}]}, "with info a dict"),
    ],
)
def test_a_late_fault_of_a_vector_env_is_named(make, fault, message):
    with pytest.raises(EnvError, match=rf"^Batched (\(env \d\) )?at step 6: .*{message}"):
        collect(Batched(make, **fault(make)))


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_a_vector_envs_flag_may_be_a_count(make):
    batch = collect(Batched(make, terminated=make([2, 0])))
    assert values(batch[0], "next", "terminated") == [False, False, True] * 2 + [False, False]


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_final_obs_of_an_env_that_goes_on_may_hold_anything(make):
    env = Batched(make, spaces.Discrete(9), final=lambda last: make([3, -1]))
    assert values(collect(env)[1], "next", "observation") == [1, 2, 3, 4, 5, 6, 7, 8]


def test_checks_of_a_tensors_values_read_from_the_device_once_per_rollout(second_device):
    reads = []

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("item", "tolist", "numpy", "nonzero", "cpu", "__bool__", "__int__"):
                reads.extend(func for arg in args if isinstance(arg, torch.Tensor) and not arg.is_cpu)
            return func(*args, **(kwargs or {}))

    env = Batched(lambda rows: torch.tensor(rows).to(second_device), spaces.Discrete(9))
    with Collector(env, frames_per_batch=16) as collector, Reads():
        batch = next(collector)
    assert len(reads) == 1
    assert batch["next", "observation"][0].cpu().tolist() == [1, 2, 3, 1, 2, 3, 1, 2]


def test_a_vector_env_of_the_wrong_size_is_refused():
    spec = EnvSpec("Two-v0", vector_entry_point=lambda num_envs: Batched(np.array))
    with pytest.raises(SetupError, match="asked for num_envs=4, but has 2"):
        collect(EnvRecipe("Two-v0", "native", spec=spec), num_envs=4)
    assert EnvRecipe("Two-v0", "native", spec=spec).spaces()[1] == spaces.Discrete(2)
    with pytest.raises(SetupError, match="must take num_envs"):
        collect(EnvRecipe("Two-v0", "native", spec=EnvSpec("Two-v0", vector_entry_point=lambda: None)))


@pytest.mark.parametrize("backend", ["separate", "sync"])
def test_an_info_entry_is_not_broadcast(backend):
    with pytest.raises(SetupError, match=r"info\['place'\] is not a float32 of shape \(2,\)"):
        collect(recipe(backend, info={"place": 1.0}), info_keys={"place": np.zeros(2)})
