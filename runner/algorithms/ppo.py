"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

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

    def loss(self, batch: Experience, clip: Tensor) -> tuple[Tensor, Metrics]:
        batch, log_prob, distribution, value = self.evaluate(batch)
        ratio = (log_prob - batch.log_prob).exp()
        # min(ratio * A, clamp(ratio, 1 - clip, 1 + clip) * A), of which only this ceiling can ever bind
        ceiling = torch.addcmul(batch.advantage, batch.advantage.abs(), clip)
        surrogate = (ratio * batch.advantage).clamp(max=ceiling)
        return self.objective(batch, surrogate, distribution, value)

    def learn(self, batch: Experience, progress: float, skip: Tensor) -> Metrics:
        factor = SCHEDULES[self.settings.clip_schedule](progress)
        # A tensor, since a compiled loss would be compiled again for each new number.
        clip = torch.full((), self.settings.clip * factor, device=self.setup.device)
        for _ in range(self.settings.epochs):
            for minibatch in self.minibatches(batch):
                metrics = self.descend(minibatch, clip, skip=skip)
        return metrics

    def minibatches(self, batch: Experience) -> Sequence[Experience]:
        """Even, shuffled parts of about `minibatch_size` steps. A recurrent policy gets whole rows."""
        rows = len(batch.weight)
        count = min(rows, round(batch.weight.numel() / self.settings.minibatch_size))
        if count <= 1:
            return [batch]
        return split_rows(pick(batch, torch.randperm(rows, device=self.setup.device)), count)
