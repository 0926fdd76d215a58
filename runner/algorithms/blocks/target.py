"""Target networks."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class Target(nn.Module):
    """A copy of a network that takes no gradient, and moves only when told to follow."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.copy = copy.deepcopy(network).requires_grad_(False)
        self.weights = list(self.copy.parameters()), list(network.parameters())
        self.statistics = list(zip(self.copy.buffers(), network.buffers(), strict=True))

    @torch.no_grad()
    def forward(self, *inputs: Any) -> Tensor:
        return self.copy(*inputs)

    @torch.no_grad()
    def follow(self, tau: float) -> None:
        """Move the fraction `tau` of the way to the network."""
        get_ema_multi_avg_fn(decay=1 - tau)(*self.weights, None)
        for mine, theirs in self.statistics:
            mine.copy_(theirs)
