"""What every collector promises about policies and their weights, under every strategy."""

import threading

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from tests.collectors.conftest import each_scheduler, each_strategy, each_transport, only
from tests.collectors.policies import Buffered, Constant, Uncopyable, Unpicklable, echo
from tests.collectors.tiny_envs import Counter


def assert_acts(setup, collector, value):
    assert all((batch["action"] == value).all() for batch in setup.fresh(collector))


def test_an_update_reaches_every_worker_with_its_version(setup):
    policy = Constant(1)
    collector = setup(Counter, policy)
    assert_acts(setup, collector, 1)
    for version, value in enumerate((7, 8, 9, 10), start=1):
        policy.set(value)
        collector.update_policy_weights_()
        assert collector.stats()["policy_version"] == version
        assert_acts(setup, collector, value)


def test_the_counters_say_what_an_update_moved(setup):
    collector = setup(Counter, Constant())
    for _ in range(3):
        collector.update_policy_weights_()
    copies = {"shared": 0, "central": 0, "snapshot": 1, "copy": setup.workers}[setup.weights]
    assert collector.stats()["weight_bytes_copied"] == 3 * 4 * copies
    assert collector.stats()["policy_copies"] == 0


def test_only_published_weights_act_unless_the_storage_is_the_learners(setup):
    policy = Constant(1)
    collector = setup(Counter, policy)
    policy.set(7)
    assert_acts(setup, collector, 7 if setup.weights in ("shared", "central") else 1)


@each_strategy
def test_buffers_reach_the_workers_with_their_dtypes(setup):
    policy = Buffered()
    collector = setup(Counter, policy)
    policy.norm.running_mean.fill_(100)
    policy.rate = torch.tensor(0.1 + 1e-12, dtype=torch.float64)  # assigned anew, not written in place
    policy.steps += 2**40 + 1
    policy.frozen.fill_(True)
    collector.update_policy_weights_()
    for batch in setup.fresh(collector):
        assert torch.equal(batch["action"], batch["observation"] - 100)
        assert [batch[key].unique().tolist() for key in ("rate", "steps", "frozen")] == [
            [0.1 + 1e-12],
            [2**40 + 1],
            [True],
        ]


@each_strategy
def test_weights_may_be_a_module_a_tensordict_or_a_state_dict(setup):
    collector = setup(Counter, Constant(1))
    for value, form in enumerate((lambda m: m, TensorDict.from_module, nn.Module.state_dict), start=2):
        collector.update_policy_weights_(form(Constant(value)))
        assert_acts(setup, collector, value)
    with pytest.raises(ValueError, match=r"'value' has shape \[2\]"):
        collector.update_policy_weights_({"value": torch.zeros(2)})
    assert_acts(setup, collector, 4)


@each_strategy
def test_parameters_that_view_one_flat_buffer_stay_views_of_it(setup):
    flat, policy = torch.tensor([5.0, 1.0, 5.0]), Constant()
    policy.value.data = flat[1:2]
    collector = setup(Counter, policy)
    flat += 6
    collector.update_policy_weights_()
    assert policy.value.item() == 7
    assert_acts(setup, collector, 7)


@each_scheduler
def test_update_at_each_batch_needs_no_call(setup):
    policy = Constant(1)
    collector = setup(Counter, policy, update_at_each_batch=True)
    policy.set(7)
    assert (next(collector)["action"] == 7).all()


@each_strategy
def test_a_policy_that_cannot_be_deep_copied_works(setup):
    policy = Uncopyable(3)
    assert_acts(setup, setup(Counter, policy, policy_device="cpu"), 3)


@each_strategy
def test_a_policy_that_cannot_be_pickled_acts_itself_or_names_policy_factory(setup):
    policy = Unpicklable(3)
    if (setup.kind, setup.weights) in (("single", "shared"), ("multisync", "central")):
        collector = setup(Counter, policy)
        assert collector.policy is policy
        assert_acts(setup, collector, 3)
    else:
        with pytest.raises(TypeError, match="policy_factory"):
            setup(Counter, policy)


def test_policies_built_by_a_factory_all_advance(setup):
    def factory():
        policy = Constant(1)
        policy.lock = threading.Lock()
        return policy

    if setup.kind != "single" and setup.weights == "shared":
        with pytest.raises(ValueError, match="with policy_factory; use auto, snapshot"):
            setup(Counter, policy_factory=factory)
        return
    collector = setup(Counter, policy_factory=factory)
    assert_acts(setup, collector, 1)
    with pytest.raises(ValueError, match=r"update_policy_weights_\(weights\)"):
        collector.update_policy_weights_()
    for value in (7, 8):
        collector.update_policy_weights_(Constant(value).state_dict())
        assert_acts(setup, collector, value)


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (nn.Linear(3, 1), "does not fit the env"),
        (nn.Linear(1, 5), r"shape \[\d, 5\]"),
        (lambda a, b: a, "one batch of observations"),
        (lambda observation: observation[:, 0], r"need float32 of shape \[\d, 1\]"),
    ],
)
@each_transport
def test_an_incompatible_policy_is_a_type_error_in_the_caller(setup, policy, cause):
    with pytest.raises(TypeError, match=cause):
        next(setup(Counter, policy))


@each_transport
def test_a_function_warns_once_that_there_is_nothing_to_send(setup):
    collector = setup(Counter, echo)
    with pytest.warns(UserWarning, match="nothing to send") as caught:
        _ = [collector.update_policy_weights_() for _ in range(3)]
    assert len(caught) == 1


@each_strategy
def test_a_policy_on_another_device_is_copied_once_and_follows_updates(setup, second_device):
    policy = Constant(1).to(second_device)
    collector = setup(Counter, policy, policy_device="cpu")
    assert_acts(setup, collector, 1)
    policy.set(7)
    collector.update_policy_weights_()
    assert_acts(setup, collector, 7)
    assert collector.stats()["policy_copies"] == 1
    assert collector.stats()["weight_bytes_copied"] >= 4
    assert policy.value.device.type == second_device.type


class Mixable(nn.Module):
    """Acts with the first and last element of each of many tensors: they differ if versions are mixed."""

    in_keys = ("observation",)
    out_keys = ("action", "seen")

    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(50_000) for _ in range(6))

    def forward(self, observation):
        seen = torch.stack([part[end] for part in self.parts for end in (0, -1)])
        return observation, seen.expand(len(observation), -1)


@only("multiasync-snapshot", "multiasync-copy", "rayasync")
def test_no_step_sees_a_mix_of_versions_while_the_learner_updates_flat_out(setup):
    policy, versions = Mixable(), set()
    collector = setup(Counter, policy, steps=50)
    version = 0
    while len(versions) < 25:
        batch = next(collector)
        assert (batch["seen"] == batch["collector", "policy_version"][..., None]).all()
        versions.add(int(batch["collector", "policy_version"][0, 0]))
        for _ in range(10):
            version += 1
            for part in policy.parts:
                part.data.fill_(version)
            collector.update_policy_weights_()
