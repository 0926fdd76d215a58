import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import distributions as oracle
from torch.testing import assert_close
from torch.utils._pytree import tree_map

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
    "integer_box": (Box(-2, 1, (2,), np.int8), lambda output: [oracle.Normal(x, 0.5) for x in output.T]),
    "nested": (
        Tuple(
            [
                Box(-1, 1, ()),
                Dict(a=MultiDiscrete([[2], [3]], start=[[5], [-5]]), b=Tuple([MultiBinary(1)])),
                Discrete(2, start=-1),
                Box(0, np.inf, (1, 1), np.int64),
            ]
        ),
        lambda output: [
            oracle.Normal(output[:, 0], 0.5),
            oracle.Categorical(logits=output[:, 1:3]),
            oracle.Categorical(logits=output[:, 4:7]),
            oracle.Bernoulli(logits=output[:, 7]),
            oracle.Categorical(logits=output[:, 8:10]),
            oracle.Normal(output[:, 10], 0.5),
        ],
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
def test_the_kl_divergence_is_torchs(name):
    space, parts = CASES[name]
    ours, wider = build_distribution(space, initial_std=0.5), build_distribution(space, initial_std=2.0)
    output, other = torch.randn(2, 20, ours.size, generator=torch.Generator().manual_seed(0))
    theirs = [oracle.Normal(q.loc, 2.0) if isinstance(q, oracle.Normal) else q for q in parts(other)]
    expected = sum(map(oracle.kl_divergence, parts(output), theirs))
    assert_close(ours.kl(ours.parameterize(output), wider.parameterize(other)), expected)


@pytest.mark.parametrize("name", CASES)
def test_samples_follow_the_distribution_and_the_deterministic_one_is_its_mode(name):
    _, parts, distribution, parameters, sample = draw(name, 4000)
    mode = distribution.sample(parameters, explore=False).reshape(4000, -1)
    for part, ours, our_mode in zip(parts, sample.reshape(4000, -1).T.float(), mode.T, strict=True):
        theirs = part.sample().float()
        assert_close((ours.mean(), ours.std()), (theirs.mean(), theirs.std()), rtol=0, atol=0.06)
        assert torch.equal(our_mode.float(), part.mode.float())


@pytest.mark.parametrize("name", CASES)
def test_actions_lie_in_the_space(name):
    space, _, distribution, _, sample = draw(name, 50)
    actions = distribution.action(sample)
    assert all(space.contains(tree_map(lambda x, row=row: x[row].numpy(), actions)) for row in range(50))


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (Box(-2, 1, (), np.int8), [-2, -2, -1, 0, 1, 1]),
        (Box(0, 1, (), bool), [False, False, False, True, True, True]),
        (Box(3, np.inf, (), np.int32), [3, 3, 3, 3, 4, 303]),
        (Box(-np.inf, np.inf, (), np.int64), [-300, -1, 0, 0, 1, 300]),
    ],
)
def test_the_integers_of_a_box_share_the_span_equally_or_are_a_unit_apart_if_it_is_open(space, expected):
    actions = build_distribution(space, 1.0).action(
        torch.tensor([-300, -0.51, -0.49, 0.49, 0.51, 300])[:, None]
    )
    assert (actions.tolist(), actions.numpy().dtype) == (expected, space.dtype)
