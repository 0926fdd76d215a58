"""The algorithm that a config describes, with the envs that it is built for: for training and loading."""

import dataclasses
from pathlib import Path

import torch

from collectors.errors import InputError, InputTypeError
from collectors.runtime.devices import canonical, resolve_device
from runner.algorithms.interface import Algorithm, Setup
from runner.config.saved import ORIGINAL_VALUES
from runner.config.schema import Config
from runner.config.typed import convert
from runner.envs.env import Env
from runner.envs.run_envs import RunEnvs
from runner.networks.grids import without_image_stacks


@dataclasses.dataclass(frozen=True)
class Agent:
    config: Config
    envs: RunEnvs
    setup: Setup
    algorithm: Algorithm

    @property
    def env(self) -> Env:
        return self.envs.training


def check_learner(config: Config) -> None:
    """What can be refused before an env is opened, which may take minutes."""
    learner_device(config.device)
    if config.env.action_mask is not None and not getattr(config.algo.locate(), "masks_actions", False):
        raise InputError(
            f"{config.algo.name} does not obey env.action_mask={config.env.action_mask}; use algo=ppo, a2c, "
            "reinforce, dqn or pqn. An algorithm of your own that does must say `masks_actions = True`"
        )


def build_agent(config: Config, envs: RunEnvs, scratch_dir: Path | None = None) -> Agent:
    env, device = envs.training, learner_device(config.device)
    observation_space, action_space = env.observation_space, env.action_space
    setup = Setup(
        observation_space if config.env.image_stacks else without_image_stacks(observation_space),
        action_space,
        device,
        total_frames=config.total_frames,
        seed=config.seed,
        compile=config.compile,
        precision=config.precision,
        scratch_dir=scratch_dir,
        grid=config.env.grid,
        graphs=config.graphs,
        frames_per_batch=config.collector.frames_per_batch,
        num_envs=config.collector.total_envs * env.rows,
        batch_device=canonical(env.device) if env.device and config.collector.kind == "single" else None,
    )
    return Agent(config, envs, setup, _build_algorithm(config, setup))


def learner_device(name: str) -> torch.device:
    return resolve_device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)


def _build_algorithm(config: Config, setup: Setup) -> Algorithm:
    cls = config.algo.locate()
    if not hasattr(cls, "Settings"):
        raise InputTypeError(
            f"algo._target_={config.algo.name} is not an algorithm, as it has no Settings dataclass; "
            "follow runner.algorithms.interface.Algorithm"
        )
    # A class that was written for an earlier release may be run with today's built-in file.
    known, arguments = {field.name for field in dataclasses.fields(cls.Settings)}, dict(config.algo.arguments)
    for name in arguments.keys() - known:
        if (f"algo.{name}", arguments[name]) in ORIGINAL_VALUES.items():
            del arguments[name]
    return cls(setup, convert(cls.Settings, arguments, "algo"))
