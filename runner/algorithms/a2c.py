"""Advantage actor-critic (Mnih et al., 2016), in its synchronous form: one step on each short batch."""

from __future__ import annotations

from torch import Tensor

from runner.algorithms.blocks.descent import Metrics
from runner.algorithms.blocks.on_policy import Experience, OnPolicy


class A2C(OnPolicy):
    capturable = True

    def loss(self, batch: Experience) -> tuple[Tensor, Metrics]:
        batch, log_prob, distribution, value = self.evaluate(batch)
        return self.objective(batch, log_prob * batch.advantage, distribution, value)
