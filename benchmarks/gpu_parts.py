"""On a GPU: the tensor env, the weight strategies, and acting and each update, captured and eager."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from gymnasium.spaces import Box, Discrete

from benchmarks import tensor_env
from benchmarks.harness import Result, compare, interleave
from benchmarks.tasks import CHEETAH, PONG, STEPS, Plain, batches_of
from benchmarks.tensor_env import finishing
from collectors import Collector, EnvRecipe, MultiSyncCollector
from collectors.capture.graph import EAGER_CALLS
from runner.algorithms.interface import Clock
from tests.runner.algorithms.building import ALL, OFF_POLICY, ON_POLICY, build, rollout

ENVS = 64
OBSERVATIONS, ACTIONS = Box(-10.0, 10.0, (17,)), Box(-1.0, 1.0, (6,))  # HalfCheetah's sizes
ACTING: list[tuple[str, Callable[..., Any], dict[str, Any]]] = [
    ("one process", Collector, {"num_envs": 8}),
    ("one process", Collector, {"num_envs": 128}),
    ("2 workers, central", MultiSyncCollector, {"num_envs": 128, "weights": "central"}),
    ("2 workers on the GPU", MultiSyncCollector, {"num_envs": 128, "weights": "shared"}),
]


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


def acting(name: str, kind: Callable[..., Any], options: dict[str, Any], device: str, graphs: str) -> Result:
    """Collection alone, with PPO's policy for Atari, and each batch ending on the device."""
    recipe = EnvRecipe(PONG, "ale")
    policy = build("ppo", {"hidden": []}, *recipe.spaces(), device).policy
    options = options | {"frames_per_batch": options["num_envs"] * 32, "device": device}
    with ExitStack() as stack:
        contenders = {
            label: finishing(
                batches_of(stack.enter_context(kind(recipe, policy, cudagraph_policy=mode, **options))),
                device,
            )
            for label, mode in (("captured", graphs), ("eager", "off"))
        }
        figures = interleave(contenders, rounds=3)
    return compare(f"Pong, {options['num_envs']} envs, {name}", figures, "captured", "eager", "frames/s")


def updates(name: str, device: str, graphs: str) -> Result:
    """A batch's updates with the networks and minibatches of conf/algo, at HalfCheetah's sizes."""

    def contender(mode: str) -> Callable[[], float]:
        settings = {"lr": 1e-7} | (
            {"init_random_frames": 0, "updates_per_frame": 1.0} if name in OFF_POLICY else {}
        )
        actions = Discrete(6) if name == "dqn" else ACTIONS
        algorithm = build(name, settings, OBSERVATIONS, actions, device, graphs=mode)
        batch, turns = rollout(algorithm, *((8, 32) if name in ON_POLICY else (1, 64))), itertools.count(1)
        batch = batch if algorithm.replay else batch.to(device)

        def update() -> int:
            algorithm.update(batch, Clock(next(turns) * batch.numel(), 0))
            return 1

        for _ in range(EAGER_CALLS + 1):
            update()
        return finishing(update, device)

    figures = interleave({"captured": contender(graphs), "graphs=off": contender("off")}, rounds=3)
    return compare(f"{name.upper()}'s update on {device}", figures, "captured", "graphs=off", "batches/s")


def run(device: str = "cuda", graphs: str = "on") -> Iterator[Result]:
    yield from tensor_env.run(device)
    yield from strategies(device)
    for setup in ACTING:
        yield acting(*setup, device, graphs)
    for name in ALL:
        yield updates(name, device, graphs)
