"""Values as distributions over evenly spaced bins (Bellemare et al., 2017)."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class Bins(nn.Module):
    """Calling it gives the mean of `[..., count]` probabilities."""

    values: Tensor

    def __init__(self, count: int, limit: float) -> None:
        super().__init__()
        self.last, self.limit = count - 1, limit
        self.register_buffer("values", torch.linspace(-limit, limit, count), persistent=False)

    def forward(self, probabilities: Tensor) -> Tensor:
        return (probabilities * self.values).sum(-1)

    def project(self, probabilities: Tensor, values: Tensor) -> Tensor:
        """Each value's probability is shared between the two bins beside it. All are `[batch, count]`."""
        position = ((values / self.limit + 1) * (self.last / 2)).clamp(0, self.last)
        if position.is_cuda:  # where `scatter_add_` adds in no fixed order, so that a seed would not repeat
            distance = (position[..., None] - torch.arange(self.last + 1, device=position.device)).abs()
            return (probabilities[..., None] * (1 - distance).clamp(min=0)).sum(1)
        below = position.long().clamp(0, self.last - 1)  # a NaN is for the loss to report, not an index
        upper_share = probabilities * (position - below)
        projected = torch.zeros_like(probabilities).scatter_add_(1, below, probabilities - upper_share)
        return projected.scatter_add_(1, below + 1, upper_share)
