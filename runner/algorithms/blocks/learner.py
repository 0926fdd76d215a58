"""What the three bases share: building, the optimisers and their schedule, capturing and saving."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

from torch import Tensor

from collectors.capture.executor import Executor
from runner.algorithms.blocks import settings as rules
from runner.algorithms.blocks.capture import executor_for
from runner.algorithms.blocks.critic_warmup import CriticWarmup
from runner.algorithms.blocks.descent import Descent, Loss
from runner.algorithms.blocks.learner_settings import architecture
from runner.algorithms.blocks.schedules import SCHEDULES
from runner.algorithms.blocks.sizes import require_fit
from runner.algorithms.blocks.state import Parts, seeded
from runner.algorithms.interface import Setup
from runner.networks.towers import Architecture


class Learner:
    Settings: ClassVar[type]
    offline: ClassVar[bool] = False
    parts_kind: ClassVar[type[Parts]] = Parts
    unread_by_graphs: ClassVar[tuple[str, ...]] = ("own_parts",)
    policy: Any
    policy_state: Any = None
    warmup: CriticWarmup | None = None

    def __init__(self, setup: Setup, settings: Any, from_replay: bool) -> None:
        self.setup, self.settings = setup, settings
        require_fit(settings, setup.device, samples=from_replay)
        self.actor_lr = rules.optional(settings, "actor_lr") or settings.lr
        self.critic_lr = rules.optional(settings, "critic_lr") or settings.lr
        self.descents: list[Descent] = []
        with seeded(setup.seed):
            self.build(architecture(settings, setup.observation_space, setup.grid))

    def build(self, plan: Architecture) -> None:
        """Make `policy`, the other networks and the optimisers, as attributes and on `setup.device`."""
        raise NotImplementedError

    def descent(
        self, loss: Loss, parameters: Iterable[Tensor], kind: type[Descent] = Descent, **options: Any
    ) -> Descent:
        """An optimiser for `loss`, on the run's schedule. `options` such as `betas` override the settings.

        One for `actor_loss` has `actor_lr`. Unless it is the first, its metrics are train/actor_lr and so on.
        """
        settings, name = self.settings, getattr(loss, "__name__", "other").removesuffix("_loss")
        prefix = f"train/{name}_" if self.descents else "train/"
        configured: dict[str, Any] = {
            "lr": {"actor": self.actor_lr, "critic": self.critic_lr}.get(name, settings.lr),
            "betas": rules.optional(settings, "betas"),
            "weight_decay": rules.optional(settings, "weight_decay") or 0.0,
            "max_grad_norm": settings.max_grad_norm,
            "prefix": prefix,
            "norm_metric": f"{prefix}grad_norm",
        }
        if rules.optional(settings, "norm") == "batch":
            # It cancels some biases. Their gradient is rounding error, which Adam would scale up to the rate.
            configured["epsilon"] = 1e-5
        self.descents.append(kind(loss, parameters, self.setup, **configured | options))
        return self.descents[-1]

    def warm_up_critic(self) -> None:
        """The actor is a trained one, and the critic is to catch up with it first."""
        if self.warmup is None and hasattr(self.settings, "critic_warmup_frames"):
            self.warmup = CriticWarmup(self)

    def _scheduled_descents(self) -> Sequence[Descent]:
        return self.descents

    def _logged_by_descents(self) -> dict[str, Any]:
        logged = {name: x for descent in self._scheduled_descents() for name, x in descent.logged().items()}
        return logged | ({"train/actor_lr_factor": self.warmup.factor} if self.warmup else {})

    @contextmanager
    def _updating(self, so_far: float) -> Iterator[None]:
        """Around the optimiser steps that a batch earns, when the fraction `so_far` of the run has passed."""
        if schedule := SCHEDULES.get(self.settings.lr_schedule):  # any other is the algorithm's to follow
            for descent in self._scheduled_descents():
                descent.scale_rate(schedule(so_far))
        if self.warmup and self.warmup.advance(round(so_far * self.setup.total_frames)):
            self.warmup = None
            self.update_graphs.forget()
        with self.update_graphs.running():
            yield
        self.own_parts.after_update()

    def _updates_from_replay(self) -> int | None:
        """In the whole run."""
        return None

    def state_dict(self) -> dict[str, Any]:
        return self.own_parts.state_dict() | ({"warming_up": True} if self.warmup else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("warming_up"):
            self.warm_up_critic()
        if not self.own_parts.load_state_dict(state):
            self.update_graphs.forget()

    # These are made on first use, when a subclass has finished building.

    @cached_property
    def own_parts(self) -> Parts:
        return self.parts_kind(self)

    @cached_property
    def update_graphs(self) -> Executor:
        self.own_parts.before_update()
        return executor_for(self, self._updates_from_replay())
