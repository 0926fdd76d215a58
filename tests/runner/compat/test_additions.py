"""What a subclass adds is trained and saved."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from runner.algorithms.iql import IQL
from runner.algorithms.ppo import PPO
from runner.algorithms.sac import SAC
from tests.runner.algorithms.building import feed, rollout, small

HOLDERS = {
    "bare": (lambda p: p, lambda held: held),
    "layer": (lambda p: nn.ParameterList([p]), lambda held: held[0]),
    "list": (lambda p: [nn.ParameterList([p])], lambda held: held[0][0]),
    "helper": (lambda p: SimpleNamespace(parts={"a.b": p}), lambda held: held.parts["a.b"]),
}


def with_added(base, loss_name, holder):
    """Its loss has a slope of 1 in the added parameter, so each of Adam's steps takes away the rate."""
    hold, get = HOLDERS[holder]

    def __init__(self, setup, settings):
        base.__init__(self, setup, settings)
        self.added = hold(nn.Parameter(torch.full((2,), 5.0)))

    def loss(self, *inputs):
        total, metrics = getattr(base, loss_name)(self, *inputs)
        return total + get(self.added).sum(), metrics

    return type("Mine", (base,), {"__init__": __init__, loss_name: loss}), get


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_resumes_exactly(name, settings, cls):
    first, resumed = (small(name, settings, cls=cls, seed=seed) for seed in (0, 1))
    torch.manual_seed(0)
    feed(first, batch := rollout(first))
    resumed.load_state_dict(through_a_file(first.state_dict()))
    if first.replay is not None:
        resumed.replay, first.replay = (small(name, settings).replay for _ in range(2))
    for algorithm in (first, resumed):
        torch.manual_seed(1)
        feed(algorithm, batch, 32)
    numbers = [{**one.state_dict(), "optimizers": {}} for one in (resumed, first)]
    assert_close(*numbers, rtol=0, atol=0)
    return resumed


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(("name", "base", "loss"), [("ppo", PPO, "loss"), ("sac", SAC, "actor_loss")])
def test_an_added_parameter_is_trained_and_saved_with_its_moments(name, base, loss, holder):
    cls, get = with_added(base, loss, holder)
    resumed = assert_resumes_exactly(name, {"lr": 0.1, "lr_schedule": "constant", "max_grad_norm": None}, cls)
    assert_close(get(resumed.added).detach(), torch.full((2,), 5.0 - 4 * 0.1), rtol=0, atol=1e-4)


class Curious(nn.Linear):
    """A module that has its own optimiser and scheduler, as intrinsic rewards often do."""

    def __init__(self):
        super().__init__(1, 1, bias=False)
        nn.init.zeros_(self.weight)
        self.optimizer = torch.optim.SGD(self.parameters(), np.float64(1.0), momentum=0.5)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.1)

    def fit(self):
        self.optimizer.zero_grad()
        self.weight.sum().backward()
        self.optimizer.step()
        self.scheduler.step()


class OwnOptimizer(PPO):
    def __init__(self, setup, settings):
        super().__init__(setup, settings)
        self.curious = Curious()

    def loss(self, batch, clip):
        loss, metrics = super().loss(batch, clip)
        return loss + self.curious.weight.sum(), metrics

    def learn(self, batch, progress, skip):
        self.curious.fit()
        return super().learn(batch, progress, skip)


def test_an_added_optimiser_is_saved_and_keeps_its_parameters_to_itself():
    resumed = assert_resumes_exactly("ppo", {}, OwnOptimizer)
    assert resumed.curious.weight.item() == pytest.approx(-1.0 - 0.1 * 1.5)


def test_a_parameter_that_no_loss_reaches_at_first_is_trained_once_one_does():
    class Late(PPO):
        def loss(self, batch, clip):
            loss, metrics = super().loss(batch, clip)
            return loss + self.late if self.started else loss, metrics

    algorithm = small("ppo", {"lr": 0.1, "lr_schedule": "constant", "max_grad_norm": None}, cls=Late)
    algorithm.late = nn.Parameter(torch.zeros(()))
    for algorithm.started in (False, True):
        feed(algorithm, rollout(algorithm))
    assert algorithm.late.item() == pytest.approx(-0.2, abs=1e-4)


def test_a_parameter_out_of_the_algorithms_reach_is_an_error():
    elsewhere = nn.Parameter(torch.zeros(7))

    class Forgetful(PPO):
        def loss(self, batch, clip):
            return super().loss(batch, clip)[0] + elsewhere.sum(), {}

    algorithm = small("ppo", cls=Forgetful)
    with pytest.raises(
        ValueError, match=r"shape \[7\] gets a gradient from .*Forgetful.loss, but belongs to no"
    ):
        feed(algorithm, rollout(algorithm))


def test_a_parameter_that_only_the_subclasss_own_backward_reaches_is_an_error():
    class Forgetful(SAC):
        def learn(self, batch):
            self.head(batch.observation).sum().backward()
            return super().learn(batch)

    algorithm = small("sac", cls=Forgetful)
    algorithm.head = nn.Linear(3, 1)
    with pytest.raises(
        ValueError, match=r"Forgetful\.head\.weight gets a gradient, but belongs to no optimiser"
    ):
        feed(algorithm, rollout(algorithm))


def test_a_state_from_before_an_addition_was_saved_leaves_it_as_it_was_built():
    cls, get = with_added(PPO, "loss", "bare")
    algorithm = small("ppo", cls=cls)
    algorithm.load_state_dict({"tensors": small("ppo").state_dict()["tensors"]})
    assert get(algorithm.added).tolist() == [5, 5]


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_subclasss_private_names_are_its_own(name):
    plain, crowded = small(name), small(name)
    names = "steps progress updates update epoch errors means prepare additions intervals rate_factor"
    vars(crowded).update({f"_{word}": 0 for word in names.split()})
    batch = rollout(plain)
    for algorithm in (plain, crowded):
        torch.manual_seed(0)
        feed(algorithm, batch)
    assert_close(crowded.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("name", "base"), [("sac", SAC), ("iql", IQL)])
def test_a_subclass_that_makes_the_optimisers_keeps_its_signature_and_its_rate(name, base):
    class Slow(base):
        def descent(self, loss, parameters):
            made = super().descent(loss, parameters)
            made.lr = 1e-6
            return made

    algorithm = small(name, cls=Slow)
    metrics = feed(algorithm, rollout(algorithm))
    assert all(value == pytest.approx(1e-6) for key, value in metrics.items() if key.endswith("lr"))
    assert "train/lr" in metrics
