import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from runner.algorithms.blocks.descent import Descent
from runner.algorithms.blocks.target import Target
from runner.algorithms.interface import Setup


def descent_for(network, device, **options):
    def loss(x):
        value = network(x).square().sum()
        return value, {"loss": value}

    return Descent(loss, network.parameters(), Setup(None, None, torch.device(device), 1), 0.01, **options)


def check_against_torch(device, optimizer, max_grad_norm):
    torch.manual_seed(0)
    theirs = nn.Linear(3, 2)
    ours = copy.deepcopy(theirs).to(device)
    descend = descent_for(ours, device, optimizer=optimizer, max_grad_norm=max_grad_norm, epsilon=0.1)
    betas = (0.9, 0.999) if optimizer == "adam" else (0.0, 0.99)
    oracle = torch.optim.Adam(theirs.parameters(), 0.01, betas, eps=0.1, foreach=False)
    for step, x in enumerate(torch.randn(5, 4, 3)):
        skipped = step in (0, 3)
        descend(x.to(device), skip=torch.tensor(float(skipped)).to(device))
        if not skipped:
            oracle.zero_grad()
            theirs(x).square().sum().backward()
            nn.utils.clip_grad_norm_(theirs.parameters(), max_grad_norm or torch.inf)
            oracle.step()
    assert_close([p.cpu() for p in ours.parameters()], list(theirs.parameters()))


@pytest.mark.parametrize("max_grad_norm", [None, 0.5, 1000.0])
@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_steps_are_torchs_and_skipped_ones_leave_no_trace(optimizer, max_grad_norm):
    check_against_torch("cpu", optimizer, max_grad_norm)


def test_steps_on_another_device_are_torchs(second_device):
    check_against_torch(second_device, "adam", 0.5)


def test_betas_weight_decay_and_a_rate_set_apart_are_adamws_and_a_scalar_does_not_decay():
    torch.manual_seed(0)
    theirs = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2))
    theirs.scalar = nn.Parameter(torch.ones(()))
    theirs.register_forward_hook(lambda network, _, output: network.scalar * output)
    ours = copy.deepcopy(theirs)
    descend = descent_for(ours, "cpu", betas=(0.5, 0.9), weight_decay=2.0, max_grad_norm=0.5)
    descend.set_apart("head", ours[1].parameters(), 0.04)
    descend.scale_rate(0.5)
    groups = [
        {"params": theirs[0].parameters()},
        {"params": theirs[1].parameters(), "lr": 0.02},
        {"params": [theirs.scalar], "weight_decay": 0.0},
    ]
    oracle = torch.optim.AdamW(groups, 0.005, (0.5, 0.9), weight_decay=2.0, foreach=False)
    for x in torch.randn(4, 4, 3):
        descend(x)
        oracle.zero_grad()
        theirs(x).square().sum().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        oracle.step()
    assert_close(list(ours.parameters()), list(theirs.parameters()))
    logged = {name.removeprefix("train/"): float(value) for name, value in descend.logged().items()}
    assert logged == pytest.approx(
        {"lr": 0.005, "head_lr": 0.02, "beta1": 0.5, "beta2": 0.9, "weight_decay": 2}
    )


def test_a_target_moves_part_of_the_way_and_copies_statistics():
    network = nn.BatchNorm1d(1)
    target = Target(network)
    with torch.no_grad():
        network.weight.fill_(5.0)
        network.running_mean.fill_(3.0)
    target.follow(0.25)
    assert (target.copy.weight, target.copy.running_mean) == (2.0, 3.0)


class Sum(nn.Module):
    """Autograd gives both parameters one and the same gradient tensor."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(3, 4, 4)), nn.Parameter(torch.randn(3, 4, 4))

    def forward(self, x):
        return (self.a + self.b) * x


@pytest.mark.parametrize("layout", ["shared gradient", "channels_last", "channels_last later"])
def test_steps_are_torchs_whatever_the_layout_of_the_gradients(layout):
    torch.manual_seed(0)
    theirs = Sum() if layout == "shared gradient" else nn.Conv2d(3, 5, 2)
    ours = copy.deepcopy(theirs)
    if layout == "channels_last":
        ours.to(memory_format=torch.channels_last)
    descend = descent_for(ours, "cpu", max_grad_norm=0.5, epsilon=0.1)
    oracle = torch.optim.Adam(theirs.parameters(), 0.01, eps=0.1, foreach=False)
    for step, x in enumerate(torch.randn(4, 2, 3, 4, 4)):
        if layout == "channels_last later" and step == 2:
            ours.to(memory_format=torch.channels_last)
        descend(x)
        oracle.zero_grad()
        theirs(x).square().sum().backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        oracle.step()
    assert_close(list(ours.parameters()), list(theirs.parameters()))


@pytest.mark.cuda
def test_tf32_applies_to_the_step_alone():
    seen, network = [], nn.Linear(3, 2).cuda()
    network.register_forward_hook(lambda *_: seen.append(torch.get_float32_matmul_precision()))
    setup = Setup(None, None, torch.device("cuda"), 1, precision="tf32")
    Descent(lambda x: (network(x).sum(), {}), network.parameters(), setup, 0.01)(torch.ones(1, 3).cuda())
    assert (seen, torch.get_float32_matmul_precision()) == (["high"], "highest")


def test_setting_the_rate_and_zeroing_the_state_take_effect():
    network = nn.Linear(1, 1, bias=False)
    nn.init.ones_(network.weight)
    descend = descent_for(network, "cpu")
    descend(torch.ones(1, 1))
    descend.lr = 0.5
    for tensor in (descend.steps, *descend.means, *descend.squares):
        tensor.zero_()
    descend(torch.ones(1, 1))  # a first step of Adam is as long as the rate
    assert network.weight.item() == pytest.approx(1 - 0.01 - 0.5)
