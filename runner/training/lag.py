"""How far a run's collector works ahead of its learner: never so far that frames would be skipped."""

import logging
from typing import Any

import torch

from collectors.errors import InputError
from runner.algorithms.interface import Algorithm
from runner.config.schema import CollectorConfig

log = logging.getLogger(__name__)


def lag_options(
    collector: CollectorConfig, algorithm: Algorithm, device: torch.device, agents: int
) -> dict[str, Any]:
    """The collector's arguments that decide the policy's lag."""
    max_lag = getattr(getattr(algorithm, "lag_limit", None), "max_lag", None)
    if collector.asynchronous:
        return _asynchronous(collector, algorithm.replay is None, max_lag, agents)
    if collector.overlap and max_lag == 0:
        raise InputError(
            "collector.overlap=true acts from weights that are one update old, and algo.max_policy_lag=0 "
            "would skip those steps; use algo.max_policy_lag=1 or more"
        )
    if collector.overlap and collector.kind == "single" and device.type == "cpu":
        log.warning(
            "With collector=single on the CPU, collector.overlap=true has its lag but saves no time; "
            "use collector=multisync."
        )
    return {"overlap": collector.overlap}


def _asynchronous(
    collector: CollectorConfig, on_policy: bool, max_lag: int | None, agents: int
) -> dict[str, Any]:
    if collector.batch_from == "one_worker" or (collector.batch_from == "auto" and not on_policy):
        return {"batch_from": "one_worker"}
    if collector.batch_from == "auto" and collector.frames_per_batch % (collector.total_envs * agents):
        log.warning(
            "Each batch comes from one worker, so the lag grows with their number; make "
            "collector.frames_per_batch=%d a multiple of the %d envs%s.",
            collector.frames_per_batch,
            collector.total_envs,
            f" * {agents} agents" * (agents > 1),
        )
        return {"batch_from": "one_worker"}
    backlog = collector.max_backlog
    if max_lag is not None and max_lag < backlog:
        log.warning(
            "Workers wait at algo.max_policy_lag=%d, short of collector.max_backlog=%d.", max_lag, backlog
        )
        backlog = max_lag
    return {"batch_from": "all_workers", "max_backlog": backlog}
