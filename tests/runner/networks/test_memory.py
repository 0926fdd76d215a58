import pytest
import torch
from torch import nn
from torch.testing import assert_close

from runner.networks.memory import Memory


@pytest.mark.parametrize(
    ("kind", "cls", "order"), [("lstm", nn.LSTMCell, [0, 1, 3, 2]), ("gru", nn.GRUCell, [0, 1, 2])]
)
def test_the_cells_are_torchs(kind, cls, order):
    torch.manual_seed(0)
    ours, theirs = Memory(kind, 3, 5), cls(3, 5)
    for layer, suffix in [(ours.from_input, "ih"), (ours.from_state, "hh")]:
        gates = {
            name: getattr(theirs, f"{name}_{suffix}").unflatten(0, (-1, 5)) for name in ("weight", "bias")
        }
        layer.load_state_dict({name: tensor[order].flatten(0, 1) for name, tensor in gates.items()})
    features, state = torch.randn(4, 3), torch.randn(4, ours.state_size)
    expected = (
        torch.cat(theirs(features, state.chunk(2, 1)), 1) if kind == "lstm" else theirs(features, state)
    )
    assert_close(ours(features, state), expected)
