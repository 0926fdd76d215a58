"""A NaN or an infinity from an env is named, or its step is left out. Backends are in test_contract.py."""

import warnings
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from collectors import Collector, WorkerError
from collectors.errors import EnvError
from collectors.replay import DeviceReplay, ReplayBuffer
from tests.collectors.checks import values
from tests.collectors.conftest import CAPTURED, each_scheduler
from tests.collectors.tensor_envs import Glitches
from tests.runner.counting import Waits


class Glitch(gym.Env):
    """Observes its age and earns it, for four steps. The `part` of its step number `at` is `value`."""

    observation_space = gym.spaces.Dict(arm=gym.spaces.Box(-np.inf, np.inf, (2,)))
    action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, part=None, at=0, value=np.nan):
        self.part, self.at, self.value, self.steps = part, at, value, 0

    def given(self, part, usual):
        return self.value if (part, self.steps) == (self.part, self.at) else usual

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return {"arm": np.float32([0, self.given("reset", 0)])}, {}

    def step(self, action):
        assert np.isfinite(action).all()
        self.steps, self.age = self.steps + 1, self.age + 1
        observation = {"arm": np.float32([self.age, self.given("observation", 0)])}
        return observation, self.given("reward", self.age), self.age == 4, False, {}


def sum_of_arm(td):
    return td.set("action", td["observation", "arm"].sum(-1, keepdim=True))


def pair(*fault):
    return [Glitch, lambda: Glitch(*fault)]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (("reward", 7, np.nan), r"step 7: step\(\) gave nan in the reward\."),
        (("observation", 5, -np.inf), r"step 5: step\(\) gave -inf in the observation\['arm'\]\[1\]"),
        (("observation", 8, np.inf), r"step 8: step\(\) gave inf in the observation"),  # a final one
        (("reset", 4, np.nan), r"step 4: reset\(\) gave nan in the observation"),
    ],
)
def test_it_is_named_before_replay_and_even_if_the_action_for_it_breaks_the_env(fault, message):
    replay = ReplayBuffer(99)
    with Collector(
        pair(*fault), sum_of_arm, frames_per_batch=8, replay_buffer=replay, trust_policy=True
    ) as c:
        next(c)
        with pytest.raises(EnvError, match=rf"Glitch \(env 1\) at {message}"):
            next(c)
    assert len(replay) == 8


@each_scheduler
def test_every_collector_names_it_or_drops_it(setup):
    policy = Remembering(2)
    policy.in_keys = [("observation", "arm"), "hidden"]
    options = {"policy_state": {"hidden": torch.zeros(1)}, "steps": 8}
    with pytest.raises((EnvError, WorkerError), match=r"\(env 1\) at step 6: step\(\) gave nan in the obs"):
        setup.rounds(setup(pair("observation", 6), policy, **options))
    with warnings.catch_warnings(action="ignore"):
        batches = setup.rounds(setup(pair("observation", 6), policy, non_finite="drop", **options))
    assert sum(batch["collector", "dropped"].sum() for batch in batches) == 2
    assert all(leaf.isfinite().all() for batch in batches for leaf in batch.values(True, True))


@pytest.mark.parametrize(
    ("fault", "dropped", "cut"),
    [(("reward", 3), [2], [1]), (("observation", 2), [1, 2], [0]), (("observation", 4), [3], [2])],
)
def test_a_dropped_step_is_masked_and_the_step_before_is_cut(fault, dropped, cut):
    options = {"frames_per_batch": 16, "trust_policy": True}
    with Collector(pair(*fault), sum_of_arm, non_finite="drop", **options) as collector:
        with pytest.warns(UserWarning, match=rf"\(env 1\) at step {fault[1]}: .* left out"):
            sound, row = next(collector)
        assert next(collector)["collector", "mask"].all()
    assert sound["collector", "mask"].all()
    assert values(row, "collector", "dropped") == [t in dropped for t in range(8)]
    assert values(row, "collector", "mask") == [t not in dropped for t in range(8)]
    assert values(row, "next", "truncated") == [t in cut for t in range(8)]
    assert values(row, "next", "reward") == [(t % 4 + 1) * (t not in dropped) for t in range(8)]


@pytest.mark.filterwarnings("ignore:.*left out")
@pytest.mark.parametrize("steps", [1, 2, 4])
@pytest.mark.parametrize("on_device", [False, True])
def test_no_n_step_return_reaches_a_dropped_step_or_crosses_it(steps, on_device):
    settings = {"n_step": 4, "gamma": 0.5}
    replay = DeviceReplay(99, 1, "cpu", **settings) if on_device else ReplayBuffer(99, **settings)
    options = {"frames_per_batch": steps, "total_frames": 4, "non_finite": "drop"}
    with Collector(Glitch("reward", 3), **options) as collector:
        for batch in collector:
            replay.extend(batch)
    sample = replay.sample(200)
    keys = ("observation", "arm"), ("next", "reward"), ("next", "observation", "arm"), "discount"
    found = set(zip(*(sample[key][:, 0].tolist() for key in keys), strict=True))
    assert found == {(0, 1 + 2 / 2, 2, 0.25), (1, 2, 2, 0.5), (3, 4, 4, 0)}


def test_with_warn_it_is_kept_and_reported_once():
    with Collector(Glitches(2, every=4), frames_per_batch=8, non_finite="warn") as collector:
        with pytest.warns(UserWarning, match=r"\(env 1\) at step 4: step\(\) gave inf .* as they are"):
            next(collector)
        with warnings.catch_warnings(action="error"):
            assert next(collector)["next", "observation"][1, 3].isinf()


class Remembering(nn.Module):
    capturable, in_keys, out_keys = True, ("observation", "hidden"), ("action", ("next", "hidden"))

    def __init__(self, inputs=1):
        super().__init__()
        self.layer = nn.Linear(inputs, 1)

    def forward(self, observation, hidden):
        hidden = (hidden + self.layer(observation)).sin()
        return hidden, hidden


def on_tensors(device, **options):
    torch.manual_seed(0)
    env, policy = Glitches(2, device, every=20), Remembering().to(device)
    return Collector(env, policy, frames_per_batch=6, policy_state={"hidden": torch.zeros(1)}, **options)


@CAPTURED
@pytest.mark.filterwarnings("ignore:.*left out")
def test_a_captured_rollout_names_and_drops_what_an_eager_one_does(device, mode):
    options = {"total_frames": 48, "non_finite": "drop"}
    with (
        on_tensors(device, **options) as eager,
        on_tensors(device, cudagraph_policy=mode, **options) as graphs,
    ):
        expected, found = (torch.cat(list(collector), 1) for collector in (eager, graphs))
        assert graphs.graphs.endswith("each a whole rollout")
    assert (found == expected).all()
    assert found["collector", "dropped"].nonzero().tolist() == [[1, 19], [1, 20]]
    with pytest.raises(EnvError, match=r"\(env 1\) at step 20: step\(\) gave inf"):
        list(on_tensors(device, total_frames=48, cudagraph_policy=mode))


@pytest.mark.parametrize("mode", ["error", "drop"])
def test_on_a_device_it_reaches_no_batch_and_nothing_waits(second_device, mode):
    with on_tensors(second_device, non_finite=mode) as collector:
        with Waits() as watch:
            watch.counts = Counter()
            batch = torch.cat([next(collector) for _ in range(8)], 1)
        assert watch.counts["waits"] == 0
        assert all(leaf.cpu().isfinite().all() for leaf in batch.values(True, True))
        if mode == "drop":
            assert batch["collector", "dropped"].cpu().nonzero().tolist() == [[1, 19], [1, 20]]
        else:
            with pytest.raises(EnvError, match=r"\(env 1\) at step 20: step\(\) gave inf in the observation"):
                collector.take_env_log()


def test_a_device_reports_it_at_the_latest_when_the_collector_is_left(second_device):
    with pytest.raises(EnvError, match="at step 20"), on_tensors(second_device) as collector:  # noqa: PT012
        for _ in range(7):
            next(collector)
