import pytest
import torch
from torch.testing import assert_close

from runner.networks.mlp import MLP
from tests.runner.algorithms.torchrl_twins import plain


@pytest.mark.parametrize("members", [None, 3])
@pytest.mark.parametrize("activation", ["relu", "tanh", "elu", "gelu", "silu"])
@pytest.mark.parametrize(("rows", "hidden"), [(1, []), (5, [7]), (128, [160, 144])])
def test_outputs_and_gradients_are_those_of_plain_layers(rows, hidden, activation, members):
    torch.manual_seed(0)
    mlp = MLP(4, hidden, 2, activation, members=members)
    twins = [plain(mlp)] if members is None else [plain(mlp, member) for member in range(members)]
    x = torch.randn(rows, 4, requires_grad=True)
    output = mlp(x)
    expected = torch.stack([twin(x) for twin in twins]).reshape(output.shape)
    assert_close(output, expected)
    with torch.no_grad():
        assert_close(mlp(x), expected)

    direction = torch.randn_like(output)
    output.backward(direction)
    input_gradient, x.grad = x.grad, None
    expected.backward(direction)
    assert_close(input_gradient, x.grad)
    for ours, *theirs in zip(mlp.parameters(), *[twin.parameters() for twin in twins], strict=True):
        assert_close(ours.grad, torch.stack([p.grad for p in theirs]).view_as(ours), rtol=1e-4, atol=1e-4)


def test_bfloat16_is_close_to_float32_but_not_it():
    torch.manual_seed(0)
    mlp, x = MLP(4, [256, 256], 1, "relu", members=2), torch.randn(128, 4)
    with torch.autocast("cpu", torch.bfloat16):
        coarse = mlp(x)
    fine = mlp(x)
    assert not torch.equal(coarse, fine)
    assert_close(coarse, fine, rtol=0, atol=0.01)
    (coarse_gradient,), (fine_gradient,) = (
        torch.autograd.grad(y.sum(), mlp.linears[1].weight) for y in (coarse, fine)
    )
    assert (coarse_gradient - fine_gradient).norm() < 0.05 * fine_gradient.norm()


@pytest.mark.parametrize("members", [None, 2])
def test_a_gradient_penalty_has_the_gradient_of_plain_layers(members):
    torch.manual_seed(0)
    mlp, x = MLP(3, [8], 1, "tanh", members=members), torch.randn(5, 3, requires_grad=True)
    twins = [plain(mlp)] if members is None else [plain(mlp, member) for member in range(members)]
    for total in (mlp(x).sum(), sum(twin(x).sum() for twin in twins)):
        (slope,) = torch.autograd.grad(total, x, create_graph=True)
        (total + slope.square().sum()).backward()
    for ours, *theirs in zip(mlp.parameters(), *[twin.parameters() for twin in twins], strict=True):
        assert_close(ours.grad, torch.stack([p.grad for p in theirs]).view_as(ours))
