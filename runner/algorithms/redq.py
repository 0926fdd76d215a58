"""Randomised ensembled double Q-learning (Chen et al., 2021): SAC with many critics and many updates."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from collectors.errors import InputError
from runner.algorithms.blocks import settings as rules
from runner.algorithms.blocks.descent import Metrics
from runner.algorithms.blocks.observations import ObservationSettings
from runner.algorithms.blocks.off_policy import OffPolicy, OffPolicySettings, Pace, Transitions
from runner.algorithms.blocks.target import Target
from runner.algorithms.blocks.temperature import Temperature, TemperatureSettings
from runner.networks.replay_policies import ActionScale, SquashedGaussianPolicy
from runner.networks.towers import Architecture, Critics


@dataclass(frozen=True)
class REDQSettings(OffPolicySettings, Pace, TemperatureSettings, ObservationSettings):
    critics: int = rules.at_least(1)
    target_critics: int = rules.at_least(1)
    policy_delay: int = rules.at_least(1)

    def __post_init__(self) -> None:
        rules.check(self)
        if self.target_critics > self.critics:
            raise InputError(
                f"algo.target_critics={self.target_critics} is more than algo.critics={self.critics}; "
                "lower the one or raise the other"
            )


class REDQ(OffPolicy):
    Settings = REDQSettings
    capturable = True

    def build(self, plan: Architecture) -> None:
        settings, device = self.settings, self.setup.device
        scale = ActionScale(self.setup.action_space, "REDQ")
        self.policy = SquashedGaussianPolicy(plan, scale, settings.normalize_observations).to(device)
        self.critics = Critics(plan, scale.size, settings.critics).to(device)
        self.target, self.alpha = Target(self.critics), Temperature(settings, scale.size).to(device)
        self.train_critics = self.descent(self.critic_loss, self.critics.parameters())
        self.train_actor = self.descent(self.actor_loss, [*self.policy.parameters(), self.alpha.log_alpha])

    def critic_loss(self, batch: Transitions, subset: Tensor) -> tuple[Tensor, Metrics]:
        with torch.no_grad():
            next_action, log_prob = self.policy.sample(batch.next_observation)
            next_q = self.target(batch.next_observation, next_action, subset).amin(0)
        q = self.critics(batch.observation, batch.action)
        return batch.bellman_loss(q, next_q - self.alpha() * log_prob)

    def actor_loss(self, batch: Transitions) -> tuple[Tensor, Metrics]:
        action, log_prob = self.policy.sample(batch.observation)
        return self.alpha.actor_loss(log_prob, self.critics.frozen(batch.observation, action).mean(0))

    def learn(self, batch: Transitions) -> Metrics:
        settings = self.settings
        subset = torch.rand(settings.critics, device=self.setup.device).argsort()[: settings.target_critics]
        metrics = self.train_critics(batch, subset)
        self.target.follow(settings.tau)
        if self.is_due(settings.policy_delay):
            metrics |= self.train_actor(batch)
        return metrics
