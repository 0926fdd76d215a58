"""Keeps a trained actor from following a critic that has not learned yet."""

from __future__ import annotations

from typing import Any

import torch

from runner.algorithms.blocks.temperature import Temperature

AUTO_STEPS, AUTO_SHARE = 3000, 0.2  # by default, so many optimiser steps, or at most that share of the run
RAMP = 3  # in lengths of the wait


class CriticWarmup:
    """For `critic_warmup_frames` the actor stands still. Then its rate rises to the full one.

    That is slow at first, as the critic knows little of actions that the actor has not tried. A temperature's
    rate is the same, or it would run away while the policy's entropy cannot answer it. The policy's normaliser
    stays as it is throughout.
    """

    def __init__(self, algorithm: Any) -> None:
        self._algorithm = algorithm
        self.factor = torch.zeros((), device=algorithm.setup.device)
        temperatures = [part.log_alpha for part in vars(algorithm).values() if isinstance(part, Temperature)]
        for descent in algorithm.descents:
            descent.restrain([*algorithm.policy.parameters(), *temperatures], self.factor)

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
        over = learned >= (1 + RAMP) * wait
        self.factor.fill_(1.0 if over else (max(0.0, learned / wait - 1) / RAMP) ** 3)
        return over
