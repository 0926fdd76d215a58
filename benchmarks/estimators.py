"""GAE versus the faster of TorchRL's two functions for it."""

from collections.abc import Iterator

import torch
from torchrl.objectives.value import functional as torchrl

from benchmarks.harness import Result, best, compare, interleave, rate
from runner.algorithms.blocks.estimators import Trajectories, gae

GAMMA, LAMBDA = 0.99, 0.95


def measure(envs: int, time: int) -> Result:
    torch.manual_seed(0)
    terminated, truncated = torch.rand(2, envs, time) < 0.005
    steps = Trajectories(*torch.randn(3, envs, time), terminated, terminated | truncated)
    reward, value, next_value, terminated, done = (field[..., None] for field in steps)
    arguments = torch.tensor(GAMMA), torch.tensor(LAMBDA), value, next_value, reward, done, terminated
    estimates = {
        "ours": lambda: gae(steps, GAMMA, LAMBDA),
        "TorchRL, looped": lambda: torchrl.generalized_advantage_estimate(*arguments),
        "TorchRL, vectorised": lambda: torchrl.vec_generalized_advantage_estimate(*arguments),
    }
    for estimate in estimates.values():
        torch.testing.assert_close(estimate()[0].view(envs, time), estimates["ours"]()[0], rtol=0, atol=1e-3)
    figures = interleave({name: rate(lambda f=f: bool(f()), 0.15) for name, f in estimates.items()}, rounds=5)
    return compare(f"GAE, {envs} x {time}", figures, "ours", best(figures, "TorchRL"), "batches/s", target=2)


def run() -> Iterator[Result]:
    yield measure(1, 512)
    yield measure(32, 512)
