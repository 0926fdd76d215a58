"""One eager update of each algorithm, versus TorchRL's loss, backward pass, optimiser step and target update.

Both sides have the networks and minibatch size of conf/algo, and the same weights and batch. TorchRL's losses
train the actor and move the targets at every update, so ours do too.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from gymnasium.spaces import Box, Discrete

from benchmarks.harness import Result, compare, interleave, rate
from runner.networks.nested import map_tensors
from tests.runner.algorithms.building import ALL, ON_POLICY, build, minibatch
from tests.runner.algorithms.torchrl_twins import as_tensordict, twin

ON_POLICY_STEPS = 256
OBSERVATIONS, ACTIONS = Box(-10.0, 10.0, (17,)), Box(-1.0, 1.0, (6,))  # HalfCheetah's sizes
Update = Callable[[], int]


def prepare(name: str, mode: str, device: str = "cpu") -> tuple[Any, Any]:
    torch.manual_seed(0)
    # A tiny rate, so that thousands of updates on one batch do not drive the weights somewhere odd.
    settings = {"lr": 1e-7} | ({"policy_delay": 1} if name in ("td3", "redq") else {})
    settings |= {"target_update_interval": 1} if name == "dqn" else {}
    arguments = name, settings, OBSERVATIONS, Discrete(6) if name == "dqn" else ACTIONS
    algorithm = build(*arguments, device, compile=mode)
    size = ON_POLICY_STEPS if name in ON_POLICY else algorithm.settings.minibatch_size
    return algorithm, map_tensors(lambda tensor: tensor.to(device), minibatch(build(*arguments), size))


def our_update(name: str, mode: str = "off", device: str = "cpu") -> Update:
    algorithm, batch = prepare(name, mode, device)
    clip = [torch.tensor(algorithm.settings.clip, device=device)] if name == "ppo" else []

    def update() -> int:
        if name in ON_POLICY:
            algorithm.descend(batch, *clip)
        else:
            algorithm.updates += 1
            algorithm.learn(batch)
        return 1

    return update


def torchrl_update(name: str, mode: str = "off") -> Update:
    warnings.filterwarnings("ignore", "Found an eps value")  # DQN's target is meant to be copied whole
    algorithm, batch = prepare(name, "off")
    module, td, limit = twin(name, algorithm), as_tensordict(batch), algorithm.settings.max_grad_norm
    parameters = list(module.parameters())
    optimizer = torch.optim.Adam(parameters, algorithm.settings.lr, fused=True)

    def total(td: Any) -> torch.Tensor:
        return sum(value for key, value in module(td).items() if key.startswith("loss"))

    loss = total if mode == "off" else torch.compile(total, mode=mode)

    def update() -> int:
        optimizer.zero_grad()
        loss(td.copy()).backward()
        if limit is not None:
            torch.nn.utils.clip_grad_norm_(parameters, limit, foreach=True)
        optimizer.step()
        if name not in ON_POLICY:
            module.updater.step()
        return 1

    return update


def run() -> Iterator[Result]:
    for name in ALL:
        contenders = {"ours": rate(our_update(name), 0.2), "TorchRL": rate(torchrl_update(name), 0.2)}
        figures = interleave(contenders, rounds=5)
        yield compare(
            f"One {name.upper()} update, eager", figures, "ours", "TorchRL", "updates/s", target=1.5
        )
