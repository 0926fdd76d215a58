"""A trained policy, loaded from its run folder for use in other code."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, TensorDictModuleBase, set_interaction_type
from tensordict.nn.probabilistic import interaction_type

from collectors import EnvRecipe
from runner.algorithms.interface import Algorithm, Setup
from runner.config import agent as parts
from runner.config.saved import read_config
from runner.config.schema import Config, check_config
from runner.storage.checkpoints import BEST, Checkpoints, read_state


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    config: Config
    recipe: EnvRecipe
    setup: Setup
    algorithm: Algorithm
    checkpoint: Path
    frames: int


def load_run(run_dir: str | os.PathLike[str], checkpoint: str | os.PathLike[str], device: str) -> TrainedRun:
    folder = Path(run_dir).expanduser()
    config = check_config(read_config(folder) | {"device": device, "compile": "off", "graphs": "off"})
    path, state = _choose(Checkpoints(folder), os.fspath(checkpoint))
    recipe = parts.build_recipe(config)
    setup = parts.build_setup(config, recipe)
    with torch.random.fork_rng(devices=[]):  # leave the caller's random numbers as they were
        algorithm = parts.build_algorithm(config, setup)
    algorithm.load_state_dict(state["algorithm"])
    return TrainedRun(config, recipe, setup, algorithm, path, state["frames"])


def _choose(checkpoints: Checkpoints, choice: str) -> tuple[Path, dict[str, Any]]:
    if choice == "last" and (newest := checkpoints.load_newest(with_replay=False)):
        return newest
    for path in (checkpoints.folder / (BEST if choice == "best" else choice), Path(choice)):
        if path.exists():
            return path, read_state(path)
    names = [path.name for path in checkpoints.newest_first()]
    names = ["last"] * bool(names) + ["best"] * (checkpoints.folder / BEST).exists() + names
    remedy = f"use one of {', '.join(names)}" if names else "the run has saved none yet"
    raise ValueError(f"there is no checkpoint {choice!r} in {checkpoints.folder}; {remedy}")


class TrainedPolicy:
    """Maps one env's raw observation to an action for `env.step`. `module` is the batched torch module."""

    def __init__(self, run: TrainedRun, deterministic: bool = True) -> None:
        self.module = run.algorithm.policy
        self._setup, self._initial_state = run.setup, run.algorithm.policy_state or {}
        self._interaction = InteractionType.DETERMINISTIC if deterministic else InteractionType.RANDOM
        forward = functools.partial(_by_default, self._interaction, self.module.forward)
        self.module.eval().forward = functools.update_wrapper(forward, self.module.forward)
        self.reset()

    def reset(self) -> None:
        """Start a new episode, which clears a recurrent policy's memory."""
        self._carried = {key: value[None].clone() for key, value in self._initial_state.items()}
        self._carried["is_init"] = torch.ones(1, 1, dtype=torch.bool)

    def __call__(self, observation: Any) -> Any:
        inputs = {"observation": to_tensors(observation, self._setup.observation_space), **self._carried}
        step = TensorDict(inputs, batch_size=[1]).to(self._setup.device)
        with torch.no_grad(), set_interaction_type(self._interaction):
            self._act(step)
        self._carried = {key: step["next", key] for key in self._initial_state}
        self._carried["is_init"] = torch.zeros(1, 1, dtype=torch.bool)
        return from_tensors(step["action"], self._setup.action_space)

    def _act(self, step: TensorDictBase) -> None:
        module: Any = self.module
        if isinstance(module, TensorDictModuleBase):
            step.update(module(step))
            return
        outputs = module(*(step[key] for key in getattr(module, "in_keys", ["observation"])))
        keys = getattr(module, "out_keys", ["action"])
        for key, output in zip(keys, outputs if isinstance(outputs, tuple) else [outputs], strict=True):
            step[key] = output


def _by_default(interaction: InteractionType, forward: Any, *args: Any, **kwargs: Any) -> Any:
    """An interaction type that the caller has set, as a collector does, still decides."""
    with set_interaction_type(interaction_type() or interaction):
        return forward(*args, **kwargs)


def load_policy(
    run_dir: str | os.PathLike[str],
    checkpoint: str | os.PathLike[str] = "last",
    *,
    device: str = "cpu",
    deterministic: bool = True,
) -> TrainedPolicy:
    """The policy of a run, observation normalisation included: `action = policy(observation)`.

    `checkpoint` is "last", "best", or the name or path of one in the run's checkpoints/.
    """
    return TrainedPolicy(load_run(run_dir, checkpoint, device), deterministic)


def to_tensors(observation: Any, space: gym.Space) -> Any:
    """A batch of one, laid out as collectors lay out observations."""
    if entries := _entries(space):
        return {str(key): to_tensors(observation[key], part) for key, part in entries.items()}
    array = np.array(
        observation, dtype=np.float32 if np.issubdtype(space.dtype, np.floating) else space.dtype
    )
    if array.shape != space.shape:
        raise ValueError(
            f"the observation has shape {array.shape}, but the policy takes one of shape {space.shape}; "
            "for a batch, call policy.module"
        )
    tensor = torch.from_numpy(array[None])
    return tensor.long() if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete) else tensor


def from_tensors(action: Any, space: gym.Space) -> Any:
    if entries := _entries(space):
        values = {key: from_tensors(action[str(key)], part) for key, part in entries.items()}
        return values if isinstance(space, gym.spaces.Dict) else tuple(values.values())
    array = action[0].numpy(force=True).astype(space.dtype)
    return array.item() if isinstance(space, gym.spaces.Discrete) else array


def _entries(space: gym.Space) -> dict[Any, gym.Space]:
    if isinstance(space, gym.spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, gym.spaces.Tuple) else {}
