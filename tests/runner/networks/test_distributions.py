import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import distributions as oracle
from torch.testing import assert_close

from runner.networks.distributions import build_distribution

# Each space's independent parts, from the network's output.
CASES = {
    "discrete": (Discrete(3, start=4), lambda output: [oracle.Categorical(logits=output)]),
    "multi_discrete": (
        MultiDiscrete([2, 3], start=[-1, 7]),
        lambda output: [oracle.Categorical(logits=output[:, :2]), oracle.Categorical(logits=output[:, 3:])],
    ),
    "multi_binary": (MultiBinary([1, 2]), lambda output: [oracle.Bernoulli(logits=x) for x in output.T]),
    "box": (
        Box(np.float32([[-0.1], [0]]), np.float32([[0.1], [np.inf]])),
        lambda output: [oracle.Normal(mean, 0.5) for mean in output.T],
    ),
}


def draw(name, rows):
    torch.manual_seed(0)
    space, parts = CASES[name]
    distribution = build_distribution(space, initial_std=0.5)
    output = torch.randn(1, distribution.size).expand(rows, -1)
    parameters = distribution.parameterize(output).detach()
    return space, parts(output), distribution, parameters, distribution.sample(parameters, explore=True)


@pytest.mark.parametrize("name", CASES)
def test_log_probabilities_and_entropies_are_torchs(name):
    _, parts, distribution, parameters, sample = draw(name, 20)
    log_prob, entropy = distribution.log_prob(parameters, sample), distribution.entropy(parameters)
    assert_close(log_prob, sum(p.log_prob(x) for p, x in zip(parts, sample.reshape(20, -1).T, strict=True)))
    assert_close(entropy, sum(part.entropy() for part in parts))


@pytest.mark.parametrize("name", CASES)
def test_samples_follow_the_distribution_and_the_deterministic_one_is_its_mode(name):
    _, parts, distribution, parameters, sample = draw(name, 4000)
    mode = distribution.sample(parameters, explore=False).reshape(4000, -1)
    for part, ours, our_mode in zip(parts, sample.reshape(4000, -1).T.float(), mode.T, strict=True):
        theirs = part.sample().float()
        assert_close((ours.mean(), ours.std()), (theirs.mean(), theirs.std()), rtol=0, atol=0.06)
        assert torch.equal(our_mode, part.mode)


@pytest.mark.parametrize("name", CASES)
def test_actions_lie_in_the_space(name):
    space, _, distribution, _, sample = draw(name, 50)
    assert all(space.contains(action) for action in distribution.action(sample).numpy())
