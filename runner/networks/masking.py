"""What an action mask does to logits and to action values. None gives a NaN, even if it allows nothing."""

from __future__ import annotations

import gymnasium as gym
import torch
from torch import Tensor, nn

from collectors.envs.action_masks import ActionMask, mask_in
from runner.networks.nested import Observation

ILLEGAL_LOGIT = -1e9  # its probability is exactly 0. With -inf, the entropy would be 0 * inf


class LegalActions(nn.Module):
    """From observations to `[batch, size]` flags, with each choice padded to the widest, as logits are."""

    index: Tensor
    unpadded: Tensor

    def __init__(self, mask: ActionMask) -> None:
        super().__init__()
        self.entry, self.padded = mask.entry, len(set(mask.counts)) > 1
        if self.padded:
            place, counts = torch.arange(max(mask.counts)), torch.tensor(mask.counts)[:, None]
            index = torch.tensor(mask.offsets)[:, None] + place % counts
            self.register_buffer("index", index.flatten(), persistent=False)
            self.register_buffer("unpadded", (place < counts).flatten(), persistent=False)

    def forward(self, observation: Observation) -> Tensor:
        legal = observation[self.entry].bool()
        return legal.index_select(1, self.index) & self.unpadded if self.padded else legal


def build_legal_actions(space: gym.Space) -> LegalActions | None:
    return None if (mask := mask_in(space)) is None else LegalActions(mask)


def legal_scores(scores: Tensor, legal: Tensor) -> Tensor:
    """For an argmax. A legal action wins even with a score of -inf, which Gumbel noise gives now and then."""
    return torch.where(legal, scores.clamp(min=-1e30), -torch.inf)


def legal_values(values: Tensor, legal: Tensor) -> Tensor:
    """For a maximum. An episode's last state may mark no action, and then every action counts."""
    return torch.where(legal | ~legal.any(1, keepdim=True), values, -torch.inf)
