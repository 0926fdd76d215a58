"""An encoder with an MLP on top: the actors, critics and value functions of the off-policy algorithms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import gymnasium as gym
import torch
from torch import Tensor, nn

from runner.networks.encoders import EncoderFactory, build_encoder
from runner.networks.mlp import MLP
from runner.networks.nested import Observation


@dataclass(frozen=True)
class Architecture:
    observation_space: gym.Space
    hidden: Sequence[int]
    activation: str
    network: EncoderFactory | None


class Tower(nn.Module):
    """From observations to `[batch, outputs]`."""

    def __init__(self, plan: Architecture, outputs: int) -> None:
        super().__init__()
        self.encoder, features = build_encoder(plan.observation_space, plan.network)
        self.mlp = MLP(features, plan.hidden, outputs, plan.activation)

    def forward(self, observation: Observation) -> Tensor:
        return self.mlp(self.encoder(observation))


class QValues(nn.Module):
    """The value of each discrete action, `[batch, actions]`. Dueling is that of Wang et al. (2016)."""

    def __init__(self, plan: Architecture, actions: int, dueling: bool) -> None:
        super().__init__()
        self.tower, self.dueling = Tower(plan, actions + dueling), dueling

    def forward(self, observation: Observation) -> Tensor:
        output = self.tower(observation)
        if not self.dueling:
            return output
        value, advantage = output[:, :1], output[:, 1:]
        return value + advantage - advantage.mean(1, keepdim=True)


class Critics(nn.Module):
    """An ensemble of Q(observation, action) on one encoder, which gives `[members, batch]`."""

    def __init__(self, plan: Architecture, action_size: int, members: int) -> None:
        super().__init__()
        self.encoder, features = build_encoder(plan.observation_space, plan.network)
        self.mlp = MLP(features + action_size, plan.hidden, 1, plan.activation, members=members)

    def forward(self, observation: Observation, action: Tensor, members: Tensor | None = None) -> Tensor:
        """`action` may be `[choices, batch, size]`, which gives `[members, choices, batch]`."""
        if members is None:
            return self._values(self.encoder(observation), action)
        return self._values(self.encoder(observation), action, lambda tensor: tensor.index_select(0, members))

    def frozen(self, observation: Observation, action: Tensor, first_only: bool = False) -> Tensor:
        """The same values, with a gradient for the action alone: a third less work."""
        with torch.no_grad():
            features = self.encoder(observation)
        return self._values(features, action, lambda x: x.detach()[:1] if first_only else x.detach())

    def _values(self, features: Tensor, action: Tensor, *select: Callable[[Tensor], Tensor]) -> Tensor:
        pairs = torch.cat([features.expand(*action.shape[:-1], -1), action], dim=-1).flatten(0, -2)
        return self.mlp(pairs, *select).reshape(-1, *action.shape[:-1])
