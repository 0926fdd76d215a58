"""On a GPU: the tensor env, the weight strategies, and each algorithm's update in each compile mode."""

from collections.abc import Iterator
from contextlib import ExitStack

import torch

from benchmarks import tensor_env
from benchmarks.harness import Result, compare, interleave
from benchmarks.tasks import CHEETAH, STEPS, Plain, batches_of
from benchmarks.tensor_env import finishing
from benchmarks.updates import our_update
from collectors import MultiSyncCollector
from tests.runner.algorithms.building import ALL

ENVS = 64


def strategies(device: str) -> Iterator[Result]:
    policy, on_cpu = Plain(CHEETAH).to(device), "a copy acting on the CPU"
    setups = {on_cpu: {"policy_device": "cpu"}} | {name: {"weights": name} for name in ("central", "shared")}
    sizes = {"num_workers": 4, "num_envs": ENVS, "frames_per_batch": ENVS * STEPS, "storing_device": device}
    with ExitStack() as stack:
        opened = {
            name: stack.enter_context(MultiSyncCollector(CHEETAH, policy, **sizes, **options))
            for name, options in setups.items()
        }
        figures = interleave({name: finishing(batches_of(one), device) for name, one in opened.items()})
    for name in list(setups)[1:]:
        yield compare(
            f"{CHEETAH}, {ENVS} envs, 4 workers, {name} on {device}", figures, name, on_cpu, "frames/s"
        )


def updates(name: str, device: str) -> Iterator[Result]:
    torch.compiler.reset()
    modes = {"eager": "off", "default": "default", "reduce-overhead": "reduce-overhead"}
    figures = interleave(
        {key: finishing(our_update(name, mode, device), device) for key, mode in modes.items()}
    )
    for mode in list(modes)[1:]:
        yield compare(
            f"One {name.upper()} update on {device}, compile={mode}", figures, mode, "eager", "updates/s"
        )


def run(device: str = "cuda") -> Iterator[Result]:
    yield from tensor_env.run(device)
    yield from strategies(device)
    for name in ALL:
        yield from updates(name, device)
