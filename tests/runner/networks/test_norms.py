import pytest
import torch
from gymnasium.spaces import Box
from torch.testing import assert_close

from runner.networks.norms import BatchRenorm
from runner.networks.towers import Architecture, Critics


def test_renormalisation_is_batch_norm_at_first_and_then_corrects_within_its_limits():
    norm, x = BatchRenorm(2, None, warmup=1), torch.tensor([[1.0, 0.0], [3.0, 20.0]])
    assert_close(norm(x), torch.tensor([[-1.0, -1.0], [1.0, 1.0]]), rtol=0, atol=1e-3)
    assert_close(norm.running_mean, torch.tensor([0.02, 0.1]))
    assert_close(norm.running_var, torch.tensor([1.0, 1.99]))
    # The first column is as the running statistics have it. The second meets the limits: 3 * (-1, 1) + 5.
    assert_close(norm(x), torch.tensor([[0.98, 2.0], [2.98, 8.0]]), rtol=0, atol=2e-3)


def test_no_gradient_flows_through_the_correction():
    torch.manual_seed(0)
    x, direction = (2 * torch.randn(6, 3)).requires_grad_(), torch.randn(6, 3)
    scale = (x.detach().var(0, correction=0) + 1e-3).sqrt() / (1 + 1e-3) ** 0.5
    plain = torch.nn.functional.batch_norm(x, None, None, training=True, eps=1e-3) * scale.clamp(max=3)
    assert_close(*(torch.autograd.grad(y, x, direction) for y in (BatchRenorm(3, None)(x), plain)))


def critics(outputs=None, **layers):
    torch.manual_seed(0)
    return Critics(Architecture(Box(-1, 1, (3,)), [8, 6], "relu", None, **layers), 2, 3, outputs)


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("norm", [None, "layer", "batch"])
def test_each_way_to_call_critics_gives_the_same_outputs_row_by_row_and_changes_nothing(norm, residual):
    network = critics(5, norm=norm, residual=residual)
    observation, action = torch.randn(4, 3), torch.randn(4, 2)
    network(observation, action)  # moves the running statistics
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    with torch.no_grad():
        values = network(observation, action)
        assert values.shape == (3, 4, 5)
        assert_close(network(observation[:1], action[:1]), values[:, :1])
        assert_close(network(observation, action, torch.tensor([2, 0])), values[[2, 0]])
    assert_close(network.frozen(observation, action, first_only=True), values[:1])
    assert not network.frozen(observation, action).requires_grad
    assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_each_residual_block_adds_to_the_stream():
    mlp, x = Architecture(None, [8, 6], "tanh", None, residual=True).mlp(3, 2), torch.randn(4, 3)
    stream = mlp.embed.linears[0](x)
    for widen, narrow in (block.linears for block in mlp.blocks):
        stream = stream + narrow(widen(stream).tanh())
    assert [block.linears[0].out_features for block in mlp.blocks] == [8, 6]
    assert_close(mlp(x), mlp.head.linears[0](stream))
