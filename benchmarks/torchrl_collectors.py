"""TorchRL's collectors in their fastest set-ups."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import collectors
from torchrl.envs import GymWrapper

from benchmarks.tasks import make_env


def wrapped_env(env_id: str, count: int, kwargs: dict[str, Any]) -> GymWrapper:
    """One env as it is; several in a SyncVectorEnv, which TorchRL steps faster than its own SerialEnv."""
    warnings.simplefilter("ignore")
    make = partial(make_env, env_id, **kwargs)
    if count == 1:
        return GymWrapper(make(), categorical_action_encoding=True)
    vector = gym.vector.SyncVectorEnv([make] * count, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    return GymWrapper(vector, categorical_action_encoding=True)


@contextmanager
def torchrl_collector(
    kind: str, env_id: str, policy: nn.Module | None, envs: int, frames: int, workers: int = 2, **kwargs: Any
) -> Iterator[Any]:
    """`kind` is the class's name, which is ours too. `envs` is the number in all; `kwargs` go to each."""
    options = {"frames_per_batch": frames}
    if policy is not None:
        options |= {"policy": TensorDictModule(policy, ["observation"], ["action"]), "trust_policy": True}
    if kind == "Collector":
        # It then overwrites the batch that it last handed out, instead of cloning each.
        collector = collectors.Collector(wrapped_env(env_id, envs, kwargs), return_same_td=True, **options)
    else:
        makers = [partial(wrapped_env, env_id, envs // workers, kwargs)] * workers
        collector = getattr(collectors, kind)(makers, num_threads=1, **options)
    try:
        yield collector
    finally:
        collector.shutdown()
