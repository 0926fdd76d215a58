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
        self.copy: Any = copy.deepcopy(network).requires_grad_(False)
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


class TargetRange(nn.Module):
    """Clips values to the range of the targets that it had seen when it last followed, at first to 0."""

    seen: Tensor
    bounds: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("seen", torch.tensor([torch.inf, -torch.inf]))
        self.register_buffer("bounds", torch.zeros(2))

    def forward(self, values: Tensor) -> Tensor:
        return values.clamp(self.bounds[0], self.bounds[1])

    def widen(self, low: Tensor, high: Tensor) -> None:
        self.seen.copy_(torch.stack([self.seen[0].minimum(low), self.seen[1].maximum(high)]))

    def follow(self) -> None:
        self.bounds.copy_(self.seen)
