"""An encoder with an MLP on top: the actors, critics and value functions of the off-policy algorithms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import gymnasium as gym
import torch
from torch import Tensor, nn

from runner.networks.encoders import EncoderFactory, build_encoder
from runner.networks.mlp import MLP
from runner.networks.nested import Observation
from runner.networks.products import perceptron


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
        return self.mlp.forward(self.encoder.forward(observation))


class QValues(nn.Module):
    """The value of each discrete action, `[batch, actions]`. Dueling is that of Wang et al. (2016)."""

    def __init__(self, plan: Architecture, actions: int, dueling: bool) -> None:
        super().__init__()
        self.tower, self.dueling = Tower(plan, actions + dueling), dueling

    def forward(self, observation: Observation) -> Tensor:
        output = self.tower.forward(observation)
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
        layers = self.mlp.layers()
        if members is not None:
            layers = [layer.index_select(0, members) for layer in layers]
        return self._values(self.encoder.forward(observation), action, layers)

    def frozen(self, observation: Observation, action: Tensor, first_only: bool = False) -> Tensor:
        """The same values, with a gradient for the action alone: a third less work."""
        with torch.no_grad():
            features = self.encoder.forward(observation)
        layers = [layer.detach()[0] if first_only else layer.detach() for layer in self.mlp.layers()]
        return self._values(features, action, layers)

    def _values(self, features: Tensor, action: Tensor, layers: list[Tensor]) -> Tensor:
        pairs = torch.cat([features.expand(*action.shape[:-1], -1), action], dim=-1).flatten(0, -2)
        return perceptron(pairs, layers, self.mlp.activation).reshape(-1, *action.shape[:-1])
