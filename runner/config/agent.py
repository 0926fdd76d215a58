"""Builds the env, the algorithm and the collector that a config describes."""

import dataclasses
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

import collectors
from collectors import EnvRecipe
from collectors.envs.spaces import walk
from collectors.errors import InputTypeError
from collectors.runtime.devices import resolve_device
from runner.algorithms.interface import Algorithm, Setup
from runner.config.saved import ORIGINAL_VALUES
from runner.config.schema import Config
from runner.config.typed import convert
from runner.networks.encoders import is_image, without_image_stacks

WORKER_OPTIONS = ("num_workers", "timeout", "max_restarts")
# Each kind's class, and the options that it takes besides those that all do.
COLLECTORS = {
    "single": ("Collector", ()),
    "multisync": ("MultiSyncCollector", (*WORKER_OPTIONS, "start_method")),
    "multiasync": ("MultiAsyncCollector", (*WORKER_OPTIONS, "start_method", "max_backlog")),
    "ray": ("RayCollector", (*WORKER_OPTIONS, "sync", "address", "resources", "max_backlog")),
}
SHARED_OPTIONS = (
    "frames_per_batch",
    "max_frames_per_traj",
    "reset_at_each_iter",
    "compile_policy",
    "cudagraph_policy",
)


def learner_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    return resolve_device(name)


def has_images(space: gym.Space) -> bool:
    return any(is_image(leaf) for _, leaf in walk(space))


def policy_devices(config: Config, setup: Setup) -> torch.device | list[torch.device] | None:
    """Where the policy acts; None is wherever the learner is."""
    if isinstance(config.policy_device, tuple):
        return [resolve_device(name) for name in config.policy_device]
    if config.policy_device is not None:
        return learner_device(config.policy_device)
    if setup.device.type == "cpu" or config.weights.strategy == "central":
        return None
    # A small network's step costs less on the CPU than its trip to the accelerator. Ray's actors have
    # no accelerator unless they reserve one.
    stays = has_images(setup.observation_space) or "device" in config.env.kwargs
    return setup.device if stays and config.collector.kind != "ray" else torch.device("cpu")


def build_recipe(config: Config) -> EnvRecipe:
    env = config.env
    wrappers = tuple(wrapper.partial(takes_one=True) for wrapper in env.wrappers)
    return EnvRecipe(env.id, env.backend, kwargs=env.kwargs, wrappers=wrappers, autoreset=env.autoreset)


def build_setup(config: Config, recipe: EnvRecipe, scratch_dir: Path | None = None) -> Setup:
    device = learner_device(config.device)
    observation_space, action_space = recipe.spaces()
    return Setup(
        observation_space if config.env.image_stacks else without_image_stacks(observation_space),
        action_space,
        device,
        total_frames=config.total_frames,
        seed=config.seed,
        compile=config.compile,
        precision=config.precision,
        scratch_dir=scratch_dir,
        graphs=config.graphs,
        num_envs=count_envs(config),
    )


def build_algorithm(config: Config, setup: Setup) -> Algorithm:
    cls = config.algo.locate()
    if not hasattr(cls, "Settings"):
        raise InputTypeError(
            f"algo._target_={config.algo.name} is not an algorithm, as it has no Settings dataclass; "
            "follow runner.algorithms.interface.Algorithm"
        )
    # A class that was written for an earlier release may be run with today's built-in file.
    known = {field.name for field in dataclasses.fields(cls.Settings)}
    unused = {
        key.removeprefix("algo."): value for key, value in ORIGINAL_VALUES.items() if key[:5] == "algo."
    }
    arguments = {
        name: value
        for name, value in config.algo.arguments.items()
        if name in known or (name, value) not in unused.items()
    }
    return cls(setup, convert(cls.Settings, arguments, "algo"))


def count_envs(config: Config) -> int:
    collector = config.collector
    return collector.num_envs or (1 if collector.kind == "single" else collector.num_workers)


def build_collector(
    config: Config, setup: Setup, recipe: EnvRecipe, algorithm: Algorithm, observer: Any
) -> Any:
    name, own_options = COLLECTORS[config.collector.kind]
    options = {key: getattr(config.collector, key) for key in SHARED_OPTIONS + own_options}
    if config.collector.cudagraph_policy and config.graphs in ("on", "check"):
        options["cudagraph_policy"] = config.graphs
    return getattr(collectors, name)(
        recipe,
        algorithm.policy,
        policy_state=algorithm.policy_state,
        init_random_frames=algorithm.init_random_frames,
        replay_buffer=algorithm.replay,
        num_envs=count_envs(config),
        total_frames=config.total_frames,
        weights=config.weights.strategy,
        policy_device=policy_devices(config, setup),
        storing_device=setup.device if algorithm.replay is None else "cpu",
        info_keys=config.env.info_keys,
        observer=observer,
        seed=config.seed,
        **{key: value for key, value in options.items() if value is not None},
    )
