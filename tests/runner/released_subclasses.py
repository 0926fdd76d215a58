"""The classes of the stored runs of format 1. Change one only by an upgrade step that CHANGELOG.md gives."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from runner.algorithms.blocks import settings as rules
from runner.algorithms.blocks.descent import Descent
from runner.algorithms.blocks.on_policy import OnPolicy, OnPolicySettings
from runner.algorithms.blocks.schedules import SCHEDULES
from runner.algorithms.blocks.target import Target
from runner.algorithms.ppo import PPO, PPOSettings
from runner.algorithms.sac import SAC
from runner.networks.mlp import MLP
from runner.networks.towers import Tower


@dataclass(frozen=True)
class PenaltySettings(PPOSettings):
    target_kl: float | None = rules.positive(optional=True)


class PenaltyPPO(PPO):
    """The adaptive KL penalty of the PPO paper, with a `target_kl` of its own and a Python coefficient."""

    Settings = PenaltySettings

    def __init__(self, setup, settings):
        super().__init__(setup, replace(settings, target_kl=None))  # PPO must not stop its epochs by it.
        self.target_kl, self.beta, self.losses = settings.target_kl, 1.0, 0

    def loss(self, batch, clip):
        self.losses += 1
        batch, log_prob, distribution, value = self.evaluate(batch)
        kl = (log_prob - batch.log_prob).square() / 2
        gain = (log_prob - batch.log_prob).exp() * batch.advantage - self.beta * kl
        loss, metrics = self.objective(batch, gain, distribution, value)
        return loss, {**metrics, "train/kl": batch.mean(kl)}

    def learn(self, batch, progress, skip):
        metrics = super().learn(batch, progress, skip)
        self.beta *= 2 if metrics["train/kl"].item() > self.target_kl else 0.5
        return {**metrics, "train/beta": self.beta, "train/losses": self.losses}

    def state_dict(self):
        return {**super().state_dict(), "beta": self.beta, "losses": self.losses}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.beta, self.losses = state["beta"], state["losses"]


class PhasicPPO(PPO):
    """Its own epochs, and after every other batch a second optimiser for a head of its own."""

    def __init__(self, setup, settings):
        super().__init__(setup, settings)
        self.head = MLP(self.policy.feature_count, [4], 1, "tanh").to(setup.device)
        with torch.no_grad():
            self.head.linears[1].weight.zero_()
        self.fit_head = Descent(self.head_loss, self.head.layers(), setup, 0.01, max_grad_norm=1.0)
        self.batches = 0

    def head_loss(self, batch):
        loss = batch.mean((self.head(batch.observation)[:, 0] - batch.value_target).square())
        return loss, {"loss/head": loss}

    def learn(self, batch, progress, skip):
        assert isinstance(progress, float)
        self.batches += 1
        clip = torch.tensor(self.settings.clip * SCHEDULES["cosine"](progress), device=self.setup.device)
        for minibatch in self.minibatches(batch):
            metrics = self.descend(minibatch, clip, skip=skip)
        if self.batches % 2 == 0:
            self.fit_head.scale_rate(1 - progress)
            metrics |= self.fit_head(batch)
        return {**metrics, "train/head_steps": self.fit_head.steps.clone()}


class CopiedPPO(OnPolicy):
    """What is left of a copy of ppo.py: its settings, and a loss."""

    @dataclass(frozen=True)
    class Settings(OnPolicySettings):
        epochs: int
        minibatch_size: int
        clip: float
        clip_schedule: str

    def loss(self, batch):
        batch, log_prob, distribution, value = self.evaluate(batch)
        return self.objective(batch, (log_prob - batch.log_prob).exp() * batch.advantage, distribution, value)


class DelayedSAC(SAC):
    """A delayed actor, a value function of its own, and a history kept in Python."""

    def build(self, plan):
        super().build(plan)
        self.value = Tower(plan, 1).to(self.setup.device)
        self.slow_value, self.history = Target(self.value), []
        self.train_value = self.descent(self.value_loss, self.value.parameters())

    def value_loss(self, batch):
        q = self.critics.frozen(batch.observation, batch.action, first_only=True)[0]
        loss = nn.functional.mse_loss(self.value(batch.observation)[:, 0], q)
        return loss, {"loss/value": loss}

    def learn(self, batch):
        metrics = self.train_critics(batch) | self.train_value(batch)
        self.history.append(float(metrics["loss/critic"]))
        if self.updates % 3 == 0:
            metrics |= self.train_actor(batch)
            self.target.follow(self.settings.tau)
            self.slow_value.follow(0.5)
        return {**metrics, "train/history": len(self.history)}
