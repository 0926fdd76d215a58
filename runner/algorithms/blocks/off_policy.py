"""What the algorithms that learn from replay share: the buffer, the pace of updates, and the minibatches."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import torch
from tensordict import TensorDict
from torch import Tensor

from collectors.replay import ReplayBuffer
from runner.algorithms.blocks import settings as rules
from runner.algorithms.blocks.descent import Descent, Loss, Metrics
from runner.algorithms.blocks.schedules import SCHEDULES, progress
from runner.algorithms.blocks.state import load_modules, save_modules, seeded
from runner.algorithms.interface import Clock, Setup
from runner.networks.nested import Observation, map_tensors, merge_time, split_rows
from runner.networks.products import ACTIVATIONS
from runner.networks.towers import Architecture

TD_ERROR = "td_error"  # among a step's metrics, the `[members, batch]` errors that become priorities
MAX_SAMPLED_NUMBERS = 2**22  # in one draw's observations
MAX_PRIORITIZED_MINIBATCHES = 8  # in one draw, which uses priorities that its updates then change


@dataclass(frozen=True)
class ReplaySettings:
    capacity: int = rules.at_least(1)
    sampler: str = rules.one_of(("uniform", "without_replacement", "prioritized"))
    alpha: float = rules.fraction()
    beta: float = rules.fraction()
    frame_stack: int = rules.at_least(1)
    on_disk: bool = rules.flag()

    def __post_init__(self) -> None:
        rules.check(self, "algo.replay")


@dataclass(frozen=True)
class OffPolicySettings:
    replay: ReplaySettings = field(kw_only=True)
    lr: float = rules.positive()
    lr_schedule: str = rules.one_of(SCHEDULES)
    max_grad_norm: float | None = rules.positive(optional=True)
    gamma: float = rules.fraction()
    n_step: int = rules.at_least(1)
    tau: float = rules.rule("a number above 0, up to 1", lambda tau: 0 < tau <= 1)
    minibatch_size: int = rules.at_least(1)
    normalize_observations: bool = rules.flag()
    reward_scale: float = rules.positive()
    clip_reward: bool = rules.flag()
    hidden: list[int] = rules.layer_sizes()  # noqa: RUF009
    activation: str = rules.one_of(ACTIVATIONS)
    network: Any = rules.factory()  # noqa: RUF009

    def __post_init__(self) -> None:
        rules.check(self)


@dataclass(frozen=True)
class Pace:
    """The further settings of an algorithm that collects its own data."""

    init_random_frames: int = rules.at_least(0)
    updates_per_frame: float = rules.positive()


class Transitions(NamedTuple):
    """A minibatch. Observations are normalised, and actions are in the networks' terms."""

    observation: Observation
    action: Tensor
    reward: Tensor  # summed over n steps
    discount: Tensor  # for the value of `next_observation`; 0 after a termination
    next_observation: Observation
    weight: Tensor | None = None  # corrects for prioritised sampling

    def mean(self, values: Tensor) -> Tensor:
        return (values if self.weight is None else values * self.weight).mean()

    def bellman_loss(self, q: Tensor, next_value: Tensor) -> tuple[Tensor, Metrics]:
        """The mean squared TD error of `[members, batch]` values, summed over the members."""
        error = q - torch.addcmul(self.reward, self.discount, next_value)
        loss = self.mean(error.square()) * len(q)
        return loss, {"loss/critic": loss, TD_ERROR: error}


class OffPolicy:
    """A subclass gives `build`, which makes `policy` and its other parts, and `learn`: one update."""

    Settings: ClassVar[type]
    offline: ClassVar[bool] = False
    policy: Any
    policy_state = None

    def __init__(self, setup: Setup, settings: Any) -> None:
        self.setup, self.settings = setup, settings
        self.init_random_frames = 0 if self.offline else settings.init_random_frames
        self.updates_per_frame = 1 if self.offline else settings.updates_per_frame
        self.frames = self.updates = 0  # the frames that have had their updates, and those updates
        self.descents: list[Descent] = []
        with seeded(setup.seed):
            self.build(
                Architecture(setup.observation_space, settings.hidden, settings.activation, settings.network)
            )
        self.replay = ReplayBuffer(
            settings.replay.capacity,
            sampler=settings.replay.sampler,
            alpha=settings.replay.alpha,
            beta=settings.replay.beta,
            n_step=settings.n_step,
            gamma=settings.gamma,
            clip_reward=settings.clip_reward,
            frame_stack=settings.replay.frame_stack,
            folder=(setup.scratch_dir or tempfile.gettempdir()) if settings.replay.on_disk else None,
            seed=setup.seed,
        )
        self.prioritized = settings.replay.sampler == "prioritized"
        fitting = MAX_SAMPLED_NUMBERS // (
            settings.minibatch_size * gym.spaces.flatdim(setup.observation_space)
        )
        self.minibatches_per_draw = max(
            1, min(fitting, MAX_PRIORITIZED_MINIBATCHES if self.prioritized else 256)
        )

    def build(self, plan: Architecture) -> None:
        raise NotImplementedError

    def learn(self, batch: Transitions) -> Metrics:
        raise NotImplementedError

    def descent(self, loss: Loss, parameters: Iterable[Tensor]) -> Descent:
        """An optimiser for `loss` that follows the configured rate and schedule."""
        settings = self.settings
        descent = Descent(loss, parameters, self.setup, settings.lr, max_grad_norm=settings.max_grad_norm)
        self.descents.append(descent)
        return descent

    def _updates_earned(self, frames: int) -> int:
        # The nudge keeps a product such as 0.29 * 100 from falling just short of a whole number.
        return math.floor(max(frames - self.init_random_frames, 0) * self.updates_per_frame + 1e-6)

    def update(self, batch: TensorDict | None, clock: Clock) -> Metrics:
        if batch is not None:
            self.replay.extend(batch.cpu())
        owed = self._updates_earned(clock.frames) - self._updates_earned(self.frames)
        if owed <= 0 or len(self.replay) == 0:
            return {}
        so_far = progress(self.frames, self.setup.total_frames)
        for descent in self.descents:
            descent.scale_rate(SCHEDULES[self.settings.lr_schedule](so_far))
        self.replay.beta = self.settings.replay.beta + so_far * (1 - self.settings.replay.beta)
        metrics: Metrics = {}
        for done in range(0, owed, self.minibatches_per_draw):
            metrics |= self._learn_from_draw(min(owed - done, self.minibatches_per_draw))
        self.frames = clock.frames
        return metrics

    def _learn_from_draw(self, count: int) -> Metrics:
        sample = self.replay.sample((count, self.settings.minibatch_size))
        metrics: Metrics = {}
        errors = []
        for minibatch in split_rows(self.transitions(sample), count):
            self.updates += 1
            metrics |= self.learn(minibatch)
            errors.append(metrics.pop(TD_ERROR))
        if self.prioritized:
            # The one wait for the device. A run that has diverged is stopped by its loss, not here.
            priorities = torch.stack(errors).abs().mean(1).cpu().nan_to_num(0.0, 0.0)
            self.replay.update_priority(sample["index"], priorities)
        return metrics

    def transitions(self, sample: TensorDict) -> Transitions:
        """A `[minibatches, size]` sample as one long minibatch on the device."""
        after, device = sample["next"], self.setup.device
        parts = (
            sample["observation"],
            sample["action"],
            after["reward"],
            sample["discount"],
            after["observation"],
        )
        batch = merge_time(Transitions(*parts, sample["weight"] if self.prioritized else None))
        if device.type == "cuda":
            batch = map_tensors(lambda tensor: tensor.pin_memory().to(device, non_blocking=True), batch)
        elif device.type != "cpu":
            batch = map_tensors(lambda tensor: tensor.to(device), batch)
        normalizer = self.policy.normalizer
        normalizer.observe(batch.observation)
        return Transitions(
            normalizer(batch.observation),
            self.policy.from_env(batch.action),
            batch.reward.flatten() * self.settings.reward_scale,
            batch.discount.flatten(),
            normalizer(batch.next_observation),
            None if batch.weight is None else batch.weight.flatten(),
        )

    def state_dict(self) -> dict[str, Any]:
        return {"tensors": save_modules(self), "frames": self.frames, "updates": self.updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_modules(self, state["tensors"])
        self.frames, self.updates = state["frames"], state["updates"]
