"""The env and the algorithm that a config describes, for training and for loading alike."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from collectors import EnvRecipe
from collectors.envs.recipe import backend_named
from collectors.errors import InputError, InputTypeError
from collectors.runtime.devices import canonical, resolve_device
from runner.algorithms.interface import Algorithm, Setup
from runner.config.saved import ORIGINAL_VALUES
from runner.config.schema import Config
from runner.config.typed import convert
from runner.envs.env import Env, EnvFactory, evaluation_env
from runner.envs.simulator import Simulator
from runner.envs.wrapper_statistics import OBSERVATIONS, WrapperStatistics
from runner.networks.encoders import without_image_stacks
from runner.storage.checkpoints import portable, restored
from runner.storage.spaces import restored_space, stored_space

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Agent:
    config: Config
    env: Env
    evaluation_env: Env
    setup: Setup
    algorithm: Algorithm
    simulator: Simulator | None

    def close(self) -> None:
        if self.simulator:
            self.simulator.close()

    def env_state(self) -> dict[str, Any]:
        """What a checkpoint holds of the env."""
        return {
            "wrapper_statistics": portable(self.env.statistics.values),
            "wrapper_epsilon": self.env.statistics.epsilon,
            "spaces": [stored_space(self.env.observation_space), stored_space(self.env.action_space)],
            "simulator": self.simulator and self.simulator.state_dict(),
        }

    def load_statistics(self, checkpoint: Mapping[str, Any]) -> None:
        """Those of the env's wrappers. Envs that are built from here on get them."""
        statistics = self.env.statistics
        statistics.load(restored(checkpoint.get("wrapper_statistics", {})))
        if OBSERVATIONS in statistics.names and OBSERVATIONS not in statistics.values:
            log.warning(
                "This checkpoint lacks the statistics of the env's NormalizeObservation, so the policy does "
                "not see observations as it did in training."
            )


def build_agent(
    config: Config,
    factory: EnvFactory | None = None,
    scratch_dir: Path | None = None,
    checkpoint: Mapping[str, Any] | None = None,
) -> Agent:
    """`checkpoint` is for loading, and spares opening a simulator. The caller closes the result."""
    device = learner_device(config.device)
    _require_masking(config)
    if not backend_named(config.env.backend).one_instance:
        env = Env.inspected(config.env, factory)
        scored = evaluation_env(config, env, factory)
        return Agent(config, env, scored, *_learner(config, env, device, scratch_dir), None)
    simulator = Simulator(config, factory, checkpoint and checkpoint.get("simulator"))
    try:
        learner = _learner(config, simulator.env, device, scratch_dir)
    except BaseException:
        simulator.close()
        raise
    return Agent(config, simulator.env, simulator.evaluation_env, *learner, simulator)


def build_agent_without_env(
    config: Config, factory: EnvFactory | None, checkpoint: Mapping[str, Any]
) -> Agent:
    """One that is never to step an env. An older checkpoint lacks the spaces, and its env is looked at."""
    if "spaces" not in checkpoint:
        return build_agent(config, factory, checkpoint=checkpoint)
    observations, actions = map(restored_space, checkpoint["spaces"])
    statistics = WrapperStatistics(
        tuple(checkpoint["wrapper_statistics"]), epsilon=checkpoint["wrapper_epsilon"]
    )
    env = Env(EnvRecipe(config.env.id), observations, actions, None, False, statistics)
    return Agent(config, env, env, *_learner(config, env, learner_device(config.device), None), None)


def _require_masking(config: Config) -> None:
    if config.env.action_mask is not None and not getattr(config.algo.locate(), "masks_actions", False):
        raise InputError(
            f"{config.algo.name} does not obey env.action_mask={config.env.action_mask}; use algo=ppo, a2c, "
            "reinforce or dqn. An algorithm of your own that does must say `masks_actions = True`"
        )


def _learner(
    config: Config, env: Env, device: torch.device, scratch_dir: Path | None
) -> tuple[Setup, Algorithm]:
    observation_space, action_space = env.observation_space, env.action_space
    setup = Setup(
        observation_space if config.env.image_stacks else without_image_stacks(observation_space),
        action_space,
        device,
        total_frames=config.total_frames,
        seed=config.seed,
        compile="off" if config.compile == "auto" else config.compile,  # auto needs the built algorithm
        precision=config.precision,
        scratch_dir=scratch_dir,
        graphs=config.graphs,
        num_envs=config.collector.total_envs * env.rows,
        batch_device=canonical(env.device) if env.device and config.collector.kind == "single" else None,
    )
    return setup, _build_algorithm(config, setup)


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
