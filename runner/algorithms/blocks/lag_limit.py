"""The bound on how stale a step may be and still be learned from."""

from __future__ import annotations

import torch
from torch import Tensor

from runner.learners import current_learners

REMEMBERED_VERSIONS = 4096


class LagLimit:
    """Counts lag in updates that changed the weights.

    A batch that is dropped whole still gets a new version published. If that counted as lag, the batches of
    many workers would keep each other stale, and nothing would ever be learned.
    """

    def __init__(self, max_lag: int, device: torch.device) -> None:
        self.max_lag = min(max_lag, torch.iinfo(torch.int64).max)
        self.updates = torch.zeros(1, dtype=torch.int64, device=device)
        self.updates_at_version = torch.zeros(REMEMBERED_VERSIONS, dtype=torch.int64, device=device)

    def fresh(self, versions: Tensor, current_version: int | Tensor) -> Tensor:
        """Which steps of a batch to learn from, given their policy versions. Call it once for each batch."""
        slot = (torch.zeros_like(self.updates) + current_version) % REMEMBERED_VERSIONS
        self.updates_at_version.scatter_(0, slot, self.updates)
        then = self.updates_at_version.index_select(0, versions.flatten() % REMEMBERED_VERSIONS)
        fresh = self.updates - then <= self.max_lag
        self.updates += current_learners().sum(fresh.any()).long()
        return fresh.reshape(versions.shape)
