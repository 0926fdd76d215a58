"""What PPO, A2C and REINFORCE share: an actor and a critic, and the path from a batch to advantages."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import mse_loss

from collectors.capture.executor import Executor, piece
from collectors.capture.python_state import opts_in
from runner.algorithms.blocks import settings as rules
from runner.algorithms.blocks.additions import Additions
from runner.algorithms.blocks.capture import executor_for
from runner.algorithms.blocks.chunks import ChunkedDescent, in_chunks
from runner.algorithms.blocks.descent import OPTIMIZERS, Descent, Loss, Metrics
from runner.algorithms.blocks.estimators import ESTIMATORS, Estimate, Trajectories, vtrace
from runner.algorithms.blocks.lag_limit import LagLimit
from runner.algorithms.blocks.metrics import copied
from runner.algorithms.blocks.observations import ObservationSettings, chosen_entries
from runner.algorithms.blocks.reward_scaler import RewardScaler
from runner.algorithms.blocks.schedules import SCHEDULES, progress
from runner.algorithms.blocks.sizes import require_fit
from runner.algorithms.blocks.state import seeded
from runner.algorithms.interface import Clock, Setup
from runner.learners import current_learners
from runner.networks.distributions import Gaussian, build_distribution
from runner.networks.mlp import ACTIVATIONS, MLP
from runner.networks.nested import Entries, Observation, map_tensors, merge_time
from runner.networks.stochastic_policy import StochasticPolicy
from runner.networks.towers import Architecture, SeparateCritic

MAX_IMPORTANCE = 2.0


@dataclass(frozen=True)
class OnPolicySettings(ObservationSettings):
    lr: float = rules.positive()
    lr_schedule: str = rules.one_of(SCHEDULES)
    optimizer: str = rules.one_of(OPTIMIZERS)
    max_grad_norm: float | None = rules.positive(optional=True)
    gamma: float = rules.fraction()
    estimator: str = rules.one_of(ESTIMATORS)
    lmbda: float = rules.fraction()
    value_coef: float = rules.at_least(0)
    entropy_coef: float = rules.at_least(0)
    max_policy_lag: int = rules.at_least(0)
    normalize_advantages: bool = rules.flag()
    normalize_observations: bool = rules.flag()
    normalize_rewards: bool = rules.flag()
    clip_reward: bool = rules.flag()
    hidden: list[int] = rules.layer_sizes()  # noqa: RUF009
    activation: str = rules.one_of(ACTIVATIONS)
    initial_std: float = rules.positive()
    recurrent: str | None = rules.one_of(("lstm", "gru"), optional=True)
    recurrent_size: int = rules.at_least(1)
    network: Any = rules.factory()  # noqa: RUF009

    def __post_init__(self) -> None:
        rules.check(self)


class Experience(NamedTuple):
    """Steps to learn from. Fields are `[steps, ...]`, or `[envs, time, ...]` for a recurrent policy."""

    observation: Observation  # normalised
    sample: Tensor
    log_prob: Tensor  # under the policy as it was when the batch arrived
    advantage: Tensor
    value_target: Tensor
    weight: Tensor  # 0 at steps that must be skipped, and 1 on average
    hidden: Tensor | None = None
    is_init: Tensor | None = None

    def mean(self, values: Tensor, times: float = 1.0) -> Tensor:
        """The mean of `[steps]` values over the steps that count, times a factor."""
        return values.dot(self.weight) * (times / len(values))


class OnPolicy:
    """A subclass gives `loss`, and `learn` if it takes more than one step on each batch.

    All that `update` calls, from `experience` to `learn`, is captured if the class says `capturable = True`.
    """

    Settings: ClassVar[type] = OnPolicySettings
    offline: ClassVar[bool] = False
    masks_actions: ClassVar[bool] = True
    init_random_frames = 0
    replay = None
    loss: Loss

    def __init__(self, setup: Setup, settings: Any) -> None:
        self.setup, self.settings = setup, settings
        require_fit(settings, setup.device, samples=False)
        actor_entries, critic_entries = chosen_entries(settings, setup.observation_space)
        with seeded(setup.seed):
            self.policy = StochasticPolicy(
                setup.observation_space,
                build_distribution(setup.action_space, settings.initial_std),
                hidden=settings.hidden,
                activation=settings.activation,
                network=settings.network,
                normalize=settings.normalize_observations,
                recurrent=settings.recurrent,
                recurrent_size=settings.recurrent_size,
                entries=actor_entries,
            ).to(setup.device)
            self.critic: Any = self.__build_critic(actor_entries, critic_entries).to(setup.device)
        memory = self.policy.memory
        self.policy_state = None if memory is None else {"hidden": torch.zeros(memory.state_size)}
        self.scale_reward = (
            RewardScaler(settings.gamma, setup.num_envs).to(setup.device)
            if settings.normalize_rewards
            else None
        )
        self.lag_limit = LagLimit(settings.max_policy_lag, setup.device)
        # A subclass's loss, or a network of the user's, may depend on the whole minibatch.
        by_rows = vars(type(self)).get("loss_is_mean") and memory is None and settings.network is None
        self.descend = (ChunkedDescent if by_rows and setup.device.type == "cpu" else Descent)(
            self.loss,
            [*self.policy.parameters(), *self.critic.parameters()],
            setup,
            settings.lr,
            max_grad_norm=settings.max_grad_norm,
            optimizer=settings.optimizer,
            epsilon=1e-5,
            norm_metric="train/grad_norm",
        )

    def __build_critic(self, actor_entries: Entries, critic_entries: Entries) -> MLP | SeparateCritic:
        settings, features = self.settings, self.policy.feature_count
        if actor_entries == critic_entries:
            return MLP(features, settings.hidden, 1, settings.activation, output_gain=1.0)
        layers = settings.hidden, settings.activation, settings.network
        plan = Architecture(self.setup.observation_space, *layers, actor_entries, critic_entries)
        return SeparateCritic(plan, 0 if self.policy.memory is None else features)

    def __value(self, observation: Observation, features: Tensor) -> Tensor:
        if isinstance(self.critic, SeparateCritic):
            return self.critic(observation, features)
        return self.critic(features)

    def learn(self, batch: Experience, progress: Any, skip: Tensor) -> Metrics:
        """`progress` goes from 0 to 1. It is a float, or for a capturable class a tensor."""
        metrics = self.descend(batch, skip=skip)
        with torch.no_grad():
            batch, log_prob, *_ = self.evaluate(batch)
        return {"train/approx_kl": approx_kl(batch, log_prob), **metrics}

    def update(self, batch: TensorDict, clock: Clock) -> Metrics:
        self.__additions.connect()
        so_far = progress(clock.frames - batch.numel() * current_learners().count, self.setup.total_frames)
        if self.settings.lr_schedule in SCHEDULES:
            self.descend.scale_rate(SCHEDULES[self.settings.lr_schedule](so_far))
        # A graph would keep the numbers that it was captured with.
        self.__policy_version.fill_(clock.policy_version)
        self.__progress.fill_(so_far)
        work = self.update_graphs.capture(self.__update)
        metrics = copied(work(batch, self.__progress if opts_in(self) else so_far))
        self.__additions.check_first_update()
        return metrics

    @piece
    def __prepare(self, batch: TensorDict) -> tuple[Experience, Tensor]:
        fresh = self.lag_limit.fresh(batch["collector", "policy_version"], self.__policy_version)
        return self.experience(batch, fresh), fresh

    def __update(self, batch: TensorDict, so_far: float | Tensor) -> Metrics:
        experience, fresh = self.__prepare(batch)
        skip = (current_learners().sum(experience.weight.sum()) == 0).float()
        metrics = self.learn(experience, so_far, skip=skip)

        distribution, acted = self.policy.distribution, merge_time(batch["distribution"])
        weight = experience.weight.flatten()
        diagnostics = {"train/explained_variance": self.__explained_variance, "train/lr": self.descend.rate}
        if isinstance(distribution, Gaussian):
            diagnostics["train/action_std"] = distribution.log_std.detach().exp().mean()
        entropy, stale = (distribution.entropy(acted) * weight).mean(), 1 - fresh.float().mean()
        if (real := batch.get(("collector", "mask"), None)) is not None:
            stale = (real & ~fresh).sum() / real.sum().clamp(min=1)
        return {**diagnostics, **metrics, "train/entropy": entropy, "train/stale_fraction": stale}

    def steps_on(self, frames: int) -> tuple[int, int]:
        """About how many optimiser steps `learn` takes on a batch of `frames`, and on how many at a time."""
        return 1, frames

    def evaluate(self, batch: Experience) -> tuple[Experience, Tensor, Tensor, Tensor]:
        """The batch as `[steps]`, and each step's log-probability, distribution and value as of now."""
        memory = self.policy.memory
        if memory is None:
            features = self.policy.encoder(batch.observation)
        else:
            assert batch.hidden is not None
            assert batch.is_init is not None
            state, is_init, batch = batch.hidden[:, 0], batch.is_init, merge_time(batch)
            features = memory.output(memory.unroll(self.policy.encoder(batch.observation), state, is_init))
        parameters = self.policy.masked(self.policy.distribution_for(features), batch.observation)
        log_prob = self.policy.distribution.log_prob(parameters, batch.sample)
        return batch, log_prob, parameters, self.__value(batch.observation, features).squeeze(1)

    def objective(
        self, batch: Experience, gain: Tensor, parameters: Tensor, value: Tensor
    ) -> tuple[Tensor, Metrics]:
        """The loss that raises each step's `gain` and entropy, and fits its value to the target."""
        settings = self.settings
        if settings.entropy_coef:
            gain = gain.add(self.policy.distribution.entropy(parameters), alpha=settings.entropy_coef)
        policy_loss = batch.mean(gain, times=-1)
        value_loss = batch.mean(mse_loss(value, batch.value_target, reduction="none"), settings.value_coef)
        return policy_loss + value_loss, {"loss/policy": policy_loss, "loss/value": value_loss}

    @torch.no_grad()
    def experience(self, batch: TensorDict, fresh: Tensor) -> Experience:
        """Update the normalisers with an `[envs, time]` batch, and estimate its advantages."""
        policy, settings, shape, after = self.policy, self.settings, batch.batch_size, batch["next"]
        mask, is_init = batch.get(("collector", "mask"), None), batch["is_init"].reshape(shape)
        mask = None if mask is None else mask.reshape(shape)

        raw = merge_time(batch["observation"])
        observation = policy.normalizer(raw)
        next_observation = policy.normalizer(merge_time(after["observation"]))
        features, next_features = policy.encoder(observation), policy.encoder(next_observation)
        # Only now, so that the batch is learned from as the policy saw it.
        policy.normalizer.observe(raw, None if mask is None else mask.flatten())
        if policy.memory is not None:
            states = policy.memory.unroll(features, batch["hidden"][:, 0], is_init)
            features = policy.memory.output(states)
            next_features = policy.memory.output(policy.memory(next_features, states))

        reward = after["reward"].reshape(shape)
        if settings.clip_reward:
            reward = reward.clamp(-1.0, 1.0)
        if self.scale_reward is not None:
            reward = self.scale_reward(reward, is_init, batch["collector", "traj_ids"], mask)
        done = after["done"].reshape(shape)
        # A restarted worker's episodes end with no flag: only the next step's `is_init` tells.
        done = done | torch.cat([is_init[:, 1:], done[:, -1:]], dim=1)
        rows = shape.numel() if isinstance(self.descend, ChunkedDescent) else 0
        value = in_chunks(self.__value, rows, observation, features).reshape(shape)
        next_value = in_chunks(self.__value, rows, next_observation, next_features).reshape(shape)
        steps = Trajectories(reward, value, next_value, after["terminated"].reshape(shape), done)

        # The importance weight is 1 unless older weights chose the action (Hilton et al., 2022).
        sample = merge_time(batch["sample"])
        parameters = policy.masked(in_chunks(policy.distribution_for, rows, features), observation)
        log_prob = policy.distribution.log_prob(parameters, sample)
        estimate, importance = self.__estimate(
            steps, importance_weights(policy, batch, log_prob).reshape(shape)
        )
        advantage, target = merge_time(estimate)

        weight = (fresh if mask is None else fresh & mask).float().flatten()
        weight = weight / current_learners().mean(weight.mean()).clamp(min=1e-8)
        mean, variance = _moments(advantage, weight)  # an advantage is what the value leaves unexplained
        self.__explained_variance.copy_(1 - variance / _moments(target, weight)[1].clamp(min=1e-8))
        if settings.normalize_advantages:
            advantage = (advantage - mean) / (variance.sqrt() + 1e-8)
        advantage = advantage * importance.flatten()

        experience = Experience(observation, sample, log_prob, advantage, target, weight)
        if policy.memory is None:
            return experience
        experience = map_tensors(lambda tensor: tensor.reshape(*shape, *tensor.shape[1:]), experience)
        return experience._replace(hidden=batch["hidden"][:, :1], is_init=is_init)

    def __estimate(self, steps: Trajectories, importance: Tensor) -> tuple[Estimate, Tensor]:
        """Also gives the importance weights that go with it: V-trace caps them at 1, and uses them itself."""
        settings, estimator = self.settings, ESTIMATORS[self.settings.estimator]
        if estimator is not vtrace:
            return estimator(steps, settings.gamma, settings.lmbda), importance
        importance = importance.clamp(max=1.0)
        return vtrace(steps, settings.gamma, settings.lmbda, importance), importance

    def state_dict(self) -> dict[str, Any]:
        return self.__additions.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self.__additions.load_state_dict(state):
            self.update_graphs.forget()

    # These are made on first use, when a subclass has finished building. Two underscores keep a name apart
    # from those of a subclass.

    @cached_property
    def update_graphs(self) -> Executor:
        self.__additions.connect()  # here, for a subclass with an `update` of its own
        steps, rows = self.steps_on(self.setup.frames_per_batch)
        return executor_for(self, steps * self.setup.total_frames / self.setup.frames_per_batch, rows)

    @cached_property
    def __additions(self) -> Additions:
        return Additions(self)

    @cached_property
    def __progress(self) -> Tensor:
        return torch.zeros((), device=self.setup.device)

    @cached_property
    def __policy_version(self) -> Tensor:
        return torch.zeros((), dtype=torch.int64, device=self.setup.device)

    @cached_property
    def __explained_variance(self) -> Tensor:
        return torch.full((), torch.nan, device=self.setup.device)


def importance_weights(policy: StochasticPolicy, batch: TensorDict, log_prob: Tensor) -> Tensor:
    """`[steps]` probabilities of the batch's actions now, over those when they were chosen; capped."""
    behaviour = policy.distribution.log_prob(merge_time(batch["distribution"]), merge_time(batch["sample"]))
    return (log_prob - behaviour).exp().clamp(max=MAX_IMPORTANCE)


@torch.no_grad()
def approx_kl(batch: Experience, log_prob: Tensor) -> Tensor:
    """Schulman's estimate of how far the policy has moved since the batch arrived."""
    log_ratio = log_prob - batch.log_prob
    return batch.mean(log_ratio.expm1() - log_ratio)


def _moments(values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    learners = current_learners()
    mean = learners.mean((weight * values).mean())
    return mean, learners.mean((weight * (values - mean).square()).mean())
