"""Reward normalisation: division by the running spread of the discounted return."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from runner.estimators import discounted_sum
from runner.networks.normalizers import LIMIT, RunningMoments

SLOTS = 65_521  # a prime, so that episode ids in steps of the env count spread over all of them


class RewardScaler(nn.Module):
    so_far: Tensor

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma, self.moments = gamma, RunningMoments()
        # Returns of unfinished episodes, by id: a row of an asynchronous batch is not always the same env.
        # They are not saved, because a resumed run starts new episodes.
        self.register_buffer("so_far", torch.zeros(SLOTS), persistent=False)

    def forward(self, reward: Tensor, is_init: Tensor, traj_ids: Tensor, mask: Tensor | None) -> Tensor:
        """Take in a batch and scale its rewards. Every argument is `[envs, time]`."""
        carried = (~is_init).float() * self.gamma
        terms = reward.clone()
        terms[:, 0] += carried[:, 0] * self.so_far.index_select(0, traj_ids[:, 0] % SLOTS)
        returns = discounted_sum(terms.flip(1), carried.flip(1)).flip(1)
        self.so_far.scatter_(0, traj_ids[:, -1] % SLOTS, returns[:, -1])
        self.moments.observe(returns.flatten(), None if mask is None else mask.flatten())
        return (reward * self.moments.inverse_std).clamp(-LIMIT, LIMIT)
