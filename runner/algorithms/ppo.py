"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runner.algorithms.blocks import settings as rules
from runner.algorithms.blocks.descent import Metrics
from runner.algorithms.blocks.on_policy import Experience, OnPolicy, OnPolicySettings
from runner.algorithms.blocks.schedules import SCHEDULES
from runner.networks.nested import pick, split_rows


@dataclass(frozen=True)
class PPOSettings(OnPolicySettings):
    epochs: int = rules.at_least(1)
    minibatch_size: int = rules.at_least(1)
    clip: float = rules.positive()
    clip_schedule: str = rules.one_of(SCHEDULES)


class PPO(OnPolicy):
    Settings = PPOSettings

    def loss(self, batch: Experience, *ratio_bounds: Any) -> tuple[Tensor, Metrics]:
        batch, log_prob, entropy, value = self.evaluate(batch)
        ratio = (log_prob - batch.log_prob).exp()
        surrogate = torch.minimum(ratio * batch.advantage, ratio.clamp(*ratio_bounds) * batch.advantage)
        return self.objective(batch, surrogate, entropy, value)

    def learn(self, batch: Experience, progress: float, skip: Tensor) -> Metrics:
        clip = self.settings.clip * SCHEDULES[self.settings.clip_schedule](progress)
        # Tensors, since a compiled loss would be compiled again for each new number.
        bounds = [torch.full((), bound, device=self.setup.device) for bound in (1 - clip, 1 + clip)]
        for _ in range(self.settings.epochs):
            for minibatch in self.minibatches(batch):
                metrics = self.descend(minibatch, *bounds, skip=skip)
        return metrics

    def minibatches(self, batch: Experience) -> Sequence[Experience]:
        """Even, shuffled parts of about `minibatch_size` steps. A recurrent policy gets whole rows."""
        rows = len(batch.weight)
        count = min(rows, round(batch.weight.numel() / self.settings.minibatch_size))
        if count <= 1:
            return [batch]
        return split_rows(pick(batch, torch.randperm(rows, device=self.setup.device)), count)
