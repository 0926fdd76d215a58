"""The four collectors. All take the keyword arguments of `collectors.options.Options`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from collectors.assembly import Kind
from collectors.base import BaseCollector
from collectors.options import MAX_BACKLOG, MAX_WORKERS, Options, require_count
from collectors.workers.processes import ProcessTeam
from collectors.workers.team import LocalTeam

_TIMEOUT = 300.0


class Collector(BaseCollector):
    """Steps the envs in this process."""

    def __init__(self, env: Any, policy: Any = None, **options: Any) -> None:
        kind = Kind("Collector", ("shared", "snapshot", "copy"))
        super().__init__(env, policy, Options.of(options), kind, LocalTeam())


class MultiSyncCollector(BaseCollector):
    """Worker processes fill each batch together, while the caller waits."""

    def __init__(
        self,
        env: Any,
        policy: Any = None,
        *,
        num_workers: int | None = None,
        timeout: float | None = _TIMEOUT,
        max_restarts: int = 0,
        start_method: str = "forkserver",
        **options: Any,
    ) -> None:
        kind = Kind("MultiSyncCollector", ("shared", "snapshot", "central", "copy"))
        team = ProcessTeam(_team_size(env, num_workers, timeout, max_restarts), timeout, start_method)
        super().__init__(env, policy, Options.of(options), kind, team, max_restarts)


class MultiAsyncCollector(BaseCollector):
    """Worker processes keep collecting while the caller trains. Each batch holds one worker's envs."""

    def __init__(
        self,
        env: Any,
        policy: Any = None,
        *,
        num_workers: int | None = None,
        max_backlog: int = 2,
        timeout: float | None = _TIMEOUT,
        max_restarts: int = 0,
        start_method: str = "forkserver",
        **options: Any,
    ) -> None:
        require_count("max_backlog", max_backlog, most=MAX_BACKLOG)
        kind = Kind("MultiAsyncCollector", ("snapshot", "shared", "copy"), max_backlog)
        team = ProcessTeam(_team_size(env, num_workers, timeout, max_restarts), timeout, start_method)
        super().__init__(env, policy, Options.of(options), kind, team, max_restarts)


class RayCollector(BaseCollector):
    """Ray actors collect, together if `sync` and otherwise each at its own pace.

    With no `address` it uses the Ray that this process is connected to, or starts one on loopback.
    `resources` is what each actor needs, such as `{"CPU": 1, "GPU": 0.25}`.
    """

    def __init__(
        self,
        env: Any,
        policy: Any = None,
        *,
        num_workers: int | None = None,
        sync: bool = True,
        address: str | None = None,
        resources: Mapping[str, float] | None = None,
        max_backlog: int = 2,
        timeout: float | None = _TIMEOUT,
        max_restarts: int = 0,
        **options: Any,
    ) -> None:
        require_count("max_backlog", max_backlog, most=MAX_BACKLOG)
        from collectors.ray import ObjectStoreSnapshots, RayTeam

        kind = Kind(
            "RayCollector", ("snapshot",), None if sync else max_backlog, {"snapshot": ObjectStoreSnapshots}
        )
        team = RayTeam(_team_size(env, num_workers, timeout, max_restarts), timeout, address, resources)
        super().__init__(env, policy, Options.of(options), kind, team, max_restarts)


def _team_size(env: Any, num_workers: int | None, timeout: float | None, max_restarts: int) -> int:
    """Check the arguments that every collector with workers has. A list of envs gets a worker for each."""
    require_count("max_restarts", max_restarts, least=0)
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout={timeout} must be above 0 seconds, or None for no limit")
    if num_workers is None:
        num_workers = len(env) if isinstance(env, list | tuple) and env else 2
    require_count("num_workers", num_workers, most=MAX_WORKERS)
    return num_workers
