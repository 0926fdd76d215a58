"""Keeps a trained actor from following a critic that has not learned yet."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from runner.algorithms.blocks.target import Target
from runner.algorithms.blocks.temperature import Temperature
from runner.networks.replay_policies import BoundedPolicy
from runner.networks.towers import Tower

AUTO_STEPS, AUTO_SHARE = 3000, 0.2  # The default wait, in optimiser steps and at most as a share of the run.
RELEASE, FADE = 3, 12  # How many waits the learning rate takes to rise, and the anchor to fade.
LAST_HOLD = 1e-3  # The anchor's last weight, as a fraction of its first.


class Anchor(nn.Module):
    """Penalises actions that differ from those at the start, in proportion to Q, as TD3+BC does."""

    weight: Tensor

    def __init__(self, policy: Any, weight: Tensor) -> None:
        super().__init__()
        self.start, self.size = Target(policy.actor), policy.scale.size
        self.register_buffer("weight", weight, persistent=False)  # The warm-up fills it for each batch.
        self.actor = policy.actor.forward  # The module itself would be saved a second time.

    def forward(self, batch: Any, *_: Any) -> Tensor:
        now, then = (actor(batch.observation)[:, : self.size].tanh() for actor in (self.actor, self.start))
        # Not from the critic, whose mean passes through 0 just as it begins to overestimate.
        size_of_q = batch.reward.abs().mean() / (1 - batch.discount.mean()).clamp(min=1e-3)
        return self.weight * size_of_q * (now - then).square().mean()


class CriticWarmup:
    """For `critic_warmup_frames` the actor stands still, and over three times as many it is let go.

    Its rate rises, slowly at first. So does a temperature's, which would run away while the policy's entropy
    cannot answer it. An actor that climbs Q would exploit the critic's errors, so it also has an `Anchor`,
    which fades by a constant factor: a weight that fell in a line would hold fast and then snap.
    """

    def __init__(self, algorithm: Any) -> None:
        self._algorithm, policy = algorithm, algorithm.policy
        self.factor, self._hold = (torch.zeros((), device=algorithm.setup.device) for _ in range(2))
        temperatures = [part.log_alpha for part in vars(algorithm).values() if isinstance(part, Temperature)]
        for descent in algorithm.descents:
            descent.restrain([*policy.parameters(), *temperatures], self.factor)
        is_tower = isinstance(policy, BoundedPolicy) and isinstance(policy.actor, Tower)
        self._fade = RELEASE
        if is_tower and getattr(algorithm, "train_actor", None) in algorithm.descents:
            algorithm.train_actor.penalty, self._fade = Anchor(policy, self._hold), FADE

    @property
    def frames(self) -> int:
        algorithm = self._algorithm
        if algorithm.settings.critic_warmup_frames is not None:
            return int(algorithm.settings.critic_warmup_frames)
        steps = max(1, algorithm.update_graphs.workload.optimiser_steps)
        learning = max(0, algorithm.setup.total_frames - algorithm.init_random_frames)
        return round(learning * min(AUTO_SHARE, AUTO_STEPS / steps))

    def advance(self, frames: int) -> bool:
        """To the run's frames that have had their updates. Returns whether the warm-up is over."""
        learned, wait = max(0, frames - self._algorithm.init_random_frames), self.frames
        since = max(0.0, learned / wait - 1) if wait else FADE
        released, faded = min(since / RELEASE, 1.0), min(since / self._fade, 1.0)
        self.factor.fill_(released**3)
        self._hold.fill_(LAST_HOLD**faded)
        for descent in self._algorithm.descents if faded == 1 else ():
            descent.penalty = None
        return faded == 1
