"""Collectors step envs with a policy and yield TensorDict batches, copying only when they must."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from collectors.errors import WorkerError
from collectors.runtime.imports import drop_unusable_cache_folder
from collectors.workers.launch import start_worker_server

if TYPE_CHECKING:
    from collectors.batches.trajectories import split_trajectories
    from collectors.collector import Collector, MultiAsyncCollector, MultiSyncCollector, RayCollector
    from collectors.envs.recipe import EnvRecipe
    from collectors.runtime.seeding import env_seed

__all__ = [
    "Collector",
    "EnvRecipe",
    "MultiAsyncCollector",
    "MultiSyncCollector",
    "RayCollector",
    "WorkerError",
    "env_seed",
    "split_trajectories",
    "start_worker_server",
]
_HOMES = {
    "EnvRecipe": "envs.recipe",
    "env_seed": "runtime.seeding",
    "split_trajectories": "batches.trajectories",
}

drop_unusable_cache_folder()


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `start_worker_server()` can run before this process imports torch.
    if name not in __all__:
        raise AttributeError(f"module 'collectors' has no attribute {name!r}")
    return getattr(import_module(f"collectors.{_HOMES.get(name, 'collector')}"), name)
