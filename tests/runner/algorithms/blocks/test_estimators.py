import pytest
import torch
from torch.testing import assert_close

from runner.algorithms.blocks.estimators import ESTIMATORS, Trajectories, vtrace

ORACLE = "torchrl.objectives.value.functional"


def random_steps(envs, time):
    generator = torch.Generator().manual_seed(envs * time)
    terminated, truncated = torch.rand(2, envs, time, generator=generator) < 0.1
    return Trajectories(*torch.randn(3, envs, time, generator=generator), terminated, terminated | truncated)


def torchrl_target(name, steps, gamma, lmbda):
    reward, value, next_value, terminated, done = (field[..., None] for field in steps)
    torchrl, flags = pytest.importorskip(ORACLE), {"done": done, "terminated": terminated}
    if name in ("gae", "vtrace"):  # on-policy, they are one
        return torchrl.generalized_advantage_estimate(gamma, lmbda, value, next_value, reward, **flags)[1]
    if name == "td_lambda":
        return torchrl.td_lambda_return_estimate(gamma, lmbda, next_value, reward, **flags)
    return getattr(torchrl, f"{name}_return_estimate")(gamma, next_value, reward, **flags)


@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (4, 3), (2, 64), (5, 77)])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators_agree_with_torchrl(name, shape):
    steps = random_steps(*shape)
    untouched = [field.clone() for field in steps]
    advantage, target = ESTIMATORS[name](steps, 0.97, 0.9)
    expected = torchrl_target(name, steps, 0.97, 0.9)[..., 0]
    assert_close(target, expected)
    assert_close(advantage, expected - steps.value)
    assert_close(list(steps), untouched)


@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (4, 3), (5, 77)])
def test_vtrace_agrees_with_torchrl_off_policy(shape):
    steps = random_steps(*shape)
    # Within an episode a step's successor is the next step, and TorchRL's advantage relies on that.
    steps.next_value[:, :-1] = steps.next_value[:, :-1].where(steps.done[:, :-1], steps.value[:, 1:])
    now, then = torch.randn(2, *shape, 1, generator=torch.Generator().manual_seed(0))
    reward, value, next_value, terminated, done = (field[..., None] for field in steps)
    torchrl = pytest.importorskip(ORACLE)
    expected = torchrl.vtrace_advantage_estimate(0.97, now, then, value, next_value, reward, done, terminated)
    importance = (now - then).exp().clamp(max=1)[..., 0]
    advantage, target = vtrace(steps, 0.97, 1.0, importance)
    assert_close([importance * advantage, target], [field[..., 0] for field in expected])


def test_lambda_shortens_the_traces_of_vtrace():
    zeros, never = torch.zeros(1, 2), torch.zeros(1, 2, dtype=torch.bool)
    steps = Trajectories(torch.tensor([[1.0, 64.0]]), zeros, zeros, never, never)
    target = vtrace(steps, 0.5, 0.25, torch.tensor([[0.5, 0.25]])).value_target
    assert target.tolist() == [[0.5 * 1 + 0.5 * (0.25 * 0.5) * (0.25 * 64), 0.25 * 64]]


@pytest.mark.parametrize(("terminated", "expected"), [(False, 5.0), (True, 1.0)])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_truncation_bootstraps_a_termination_does_not_and_nothing_leaks(name, terminated, expected):
    steps = Trajectories(
        reward=torch.tensor([[1.0, 1000.0]]),
        value=torch.tensor([[2.0, 300.0]]),
        next_value=torch.tensor([[8.0, 500.0]]),
        terminated=torch.tensor([[terminated, False]]),
        done=torch.tensor([[True, False]]),
    )
    advantage, target = ESTIMATORS[name](steps, 0.5, 0.9)
    assert (target[0, 0], advantage[0, 0]) == (expected, expected - 2)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimators_give_the_same_on_another_device(name, second_device):
    steps = random_steps(3, 11)
    there = ESTIMATORS[name](Trajectories(*[field.to(second_device) for field in steps]), 0.97, 0.9)
    assert_close([field.cpu() for field in there], list(ESTIMATORS[name](steps, 0.97, 0.9)))
