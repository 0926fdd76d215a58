"""What the algorithms that learn from replay share: the buffer, the pace of updates, and the minibatches."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import torch
from tensordict import TensorDict
from torch import Tensor

from collectors.capture.executor import Executor
from collectors.capture.recorder import forbid_in_graph
from collectors.replay import DeviceReplay, HindsightReplay, ReplayBuffer
from collectors.replay.hindsight import STRATEGIES
from collectors.replay.on_device import MAX_N_STEP
from collectors.runtime.checks import require
from runner.algorithms.blocks import settings as rules
from runner.algorithms.blocks.additions import Additions
from runner.algorithms.blocks.capture import executor_for
from runner.algorithms.blocks.descent import Descent, Loss, Metrics
from runner.algorithms.blocks.metrics import RunningMeans
from runner.algorithms.blocks.observations import chosen_entries
from runner.algorithms.blocks.schedules import SCHEDULES, progress
from runner.algorithms.blocks.sizes import require_fit
from runner.algorithms.blocks.state import seeded
from runner.algorithms.interface import Clock, Setup
from runner.learners import current_learners
from runner.networks.mlp import ACTIVATIONS
from runner.networks.nested import Observation, map_tensors, merge_time, split_rows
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
    on_device: bool = rules.with_default(rules.flag(), False)
    hindsight: str | None = rules.with_default(rules.one_of(STRATEGIES, optional=True), None)
    hindsight_fraction: float = rules.with_default(rules.fraction(), 0.8)

    def __init_subclass__(cls) -> None:
        rules.allow_own(cls, "hindsight")

    def __post_init__(self) -> None:
        rules.check(self, "algo.replay")


@dataclass(frozen=True)
class OffPolicySettings:
    replay: ReplaySettings = field(kw_only=True)
    lr: float = rules.positive()
    lr_schedule: str = rules.one_of(SCHEDULES)
    max_grad_norm: float | None = rules.positive(optional=True)
    gamma: float = rules.fraction()
    n_step: int = rules.repeats()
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
    updates_per_frame: float = rules.repeats()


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
        return loss, {"loss/critic": loss, "train/q_mean": q.detach().mean(), TD_ERROR: error}


def hindsight_of(settings: Any) -> str | None:
    ours = isinstance(settings.replay, ReplaySettings) and not rules.is_own(settings.replay, "hindsight")
    return settings.replay.hindsight if ours else None


def why_on_host(setup: Setup, settings: Any) -> str | None:
    """What keeps a tensor env's replay from being a ring on its device."""
    replay, envs = settings.replay, setup.num_envs or 1
    causes = {
        "algo.replay.on_device=false": not getattr(replay, "on_device", False),
        "its batches come from workers, or from another device": setup.batch_device != setup.device,
        f"algo.replay.sampler={replay.sampler} keeps its state there": replay.sampler != "uniform",
        f"algo.replay.frame_stack={replay.frame_stack} saves memory only there": replay.frame_stack > 1,
        "algo.replay.hindsight asks the env for rewards there": bool(hindsight_of(settings)),
        "algo.replay.on_disk=true": replay.on_disk,
        f"algo.n_step={settings.n_step} is over {MAX_N_STEP}": settings.n_step > MAX_N_STEP,
        f"algo.replay.capacity={replay.capacity} is less than a step of the envs": replay.capacity < envs,
    }
    return next((cause for cause, applies in causes.items() if applies), None)


def build_replay(setup: Setup, settings: Any, on_host: bool) -> ReplayBuffer:
    replay = settings.replay
    returns = {"n_step": settings.n_step, "gamma": settings.gamma, "clip_reward": settings.clip_reward}
    if not on_host:
        return DeviceReplay(replay.capacity, setup.num_envs or 1, setup.device, **returns)
    kind: Callable[..., ReplayBuffer] = ReplayBuffer
    if strategy := hindsight_of(settings):
        clash = f"cannot be combined with algo.replay.hindsight={strategy}"
        require("algo.n_step", settings.n_step, settings.n_step == 1, "1", clash)
        kind = partial(HindsightReplay, strategy=strategy, fraction=replay.hindsight_fraction)
    return kind(
        replay.capacity,
        sampler=replay.sampler,
        alpha=replay.alpha,
        beta=replay.beta,
        frame_stack=replay.frame_stack,
        folder=(setup.scratch_dir or tempfile.gettempdir()) if replay.on_disk else None,
        seed=current_learners().seed(setup.seed),
        **returns,
    )


class OffPolicy:
    """A subclass gives `build`, which makes `policy` and its other parts, and `learn`: one update.

    `learn` is captured if the class says `capturable = True`.
    """

    Settings: ClassVar[type]
    offline: ClassVar[bool] = False
    policy: Any
    policy_state = None
    unread_by_graphs = ("_OffPolicy__frames", "_OffPolicy__updates")

    def __init__(self, setup: Setup, settings: Any) -> None:
        self.setup, self.settings = setup, settings
        require_fit(settings, setup.device, samples=True)
        self.init_random_frames = 0 if self.offline else settings.init_random_frames
        self.updates_per_frame = 1 if self.offline else settings.updates_per_frame
        self.frames = self.updates = 0
        self.descents: list[Descent] = []
        space, layers = setup.observation_space, (settings.hidden, settings.activation, settings.network)
        with seeded(setup.seed):
            self.build(Architecture(space, *layers, *chosen_entries(settings, space)))
        self.why_host_replay = "it holds a dataset" if self.offline else why_on_host(setup, settings)
        self.replay = build_replay(setup, settings, on_host=bool(self.why_host_replay))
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
        # The first has train/grad_norm, and one for `actor_loss` after it train/actor_grad_norm.
        name = getattr(loss, "__name__", "other").removesuffix("_loss") + "_" if self.descents else ""
        options: dict[str, Any] = {
            "max_grad_norm": settings.max_grad_norm,
            "norm_metric": f"train/{name}grad_norm",
        }
        descent = Descent(loss, parameters, self.setup, settings.lr, **options)
        self.descents.append(descent)
        return descent

    def is_due(self, interval: int) -> bool:
        """Whether this update is a multiple of `interval`. Each answer gets a graph of its own."""
        if interval not in self.__intervals:
            self.__intervals.add(interval)
            self.update_graphs.forget()  # they were told apart without it
        return self.__updates % interval == 0

    @property
    def updates(self) -> int:
        """So far, and inside `learn` counting the one under way."""
        forbid_in_graph("it reads self.updates, which a graph would keep as it was; use self.is_due(n)")
        return self.__updates

    @updates.setter
    def updates(self, count: int) -> None:
        self.__updates = count

    @property
    def frames(self) -> int:
        """Those that have had their updates."""
        forbid_in_graph("it reads self.frames, which a graph would keep as it was; fill a tensor in `update`")
        return self.__frames

    @frames.setter
    def frames(self, count: int) -> None:
        self.__frames = count

    def _updates_earned(self, frames: int) -> int:
        # The nudge keeps a product such as 0.29 * 100 from falling just short of a whole number.
        return math.floor(max(frames - self.init_random_frames, 0) * self.updates_per_frame + 1e-6)

    def update(self, batch: TensorDict | None, clock: Clock) -> Metrics:
        if batch is not None:
            self.replay.extend(batch)
        owed = self._updates_earned(clock.frames) - self._updates_earned(self.frames)
        if owed <= 0 or current_learners().any(len(self.replay) == 0)[0]:
            return {}
        so_far = progress(self.frames, self.setup.total_frames)
        for descent in self.descents:
            descent.scale_rate(SCHEDULES[self.settings.lr_schedule](so_far))
        self.replay.beta = self.settings.replay.beta + so_far * (1 - self.settings.replay.beta)
        with self.update_graphs.running():
            for done in range(0, owed, self.minibatches_per_draw):
                self._learn_from_draw(min(owed - done, self.minibatches_per_draw))
        self.__additions.check_first_update()
        self.frames = clock.frames
        metrics: dict[str, Any] = self.__means.take()
        if self.descents:
            metrics.setdefault("train/lr", self.descents[0].rate.clone())
        return metrics

    def _learn_from_draw(self, count: int) -> None:
        sample = self.replay.sample((count, self.settings.minibatch_size))
        captured = self.update_graphs.capture(self.__update)
        for update in captured.on_parts(self.transitions(sample), count, split_rows):
            self.__updates += 1
            self.__means.count(*update(frozenset(n for n in self.__intervals if self.__updates % n == 0)))
        if self.prioritized:
            # The one wait for the device. A run that has diverged is stopped by its loss, not here.
            self.replay.update_priority(sample["index"], self.__errors[-count:].cpu().nan_to_num(0.0, 0.0))

    def __update(self, minibatch: Transitions) -> Any:
        metrics = dict(self.learn(minibatch))
        errors = metrics.pop(TD_ERROR).detach().abs()
        if self.prioritized:
            self.__errors.copy_(torch.cat([self.__errors[1:], errors.mean(0).reshape(1, -1)]))
        return self.__means.add({"train/td_error": errors.mean(), **metrics})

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
        if device.type == "cuda" and batch.reward.is_cpu:
            batch = map_tensors(lambda tensor: tensor.pin_memory().to(device, non_blocking=True), batch)
        elif device.type != "cpu":
            batch = map_tensors(lambda tensor: tensor.to(device), batch)
        return self.update_graphs.capture(self.__prepare)(batch)

    def __prepare(self, batch: Transitions) -> Transitions:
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
        return {**self.__additions.state_dict(), "frames": self.frames, "updates": self.updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self.__additions.load_state_dict(state):
            self.update_graphs.forget()
        self.frames, self.updates = state["frames"], state["updates"]

    # These are made on first use, when a subclass has finished building. Two underscores keep a name apart
    # from those of a subclass.

    @cached_property
    def update_graphs(self) -> Executor:
        self.__additions.connect()  # here, for a subclass with an `update` of its own
        return executor_for(self, self._updates_earned(self.setup.total_frames), self.settings.minibatch_size)

    @cached_property
    def __additions(self) -> Additions:
        return Additions(self)

    @cached_property
    def __means(self) -> RunningMeans:
        return RunningMeans(self.setup.device)

    @cached_property
    def __intervals(self) -> set[int]:
        return set()

    @cached_property
    def __errors(self) -> Tensor:
        """The absolute TD errors of the newest minibatches, oldest first."""
        return torch.zeros(self.minibatches_per_draw, self.settings.minibatch_size, device=self.setup.device)
